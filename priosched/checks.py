"""Argument checks.

Each check takes an argument's name and value. It returns the value to use, or raises a `TypeError` or
`ValueError` that names the argument.
"""

import math
import numbers
import operator
from collections.abc import Hashable, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def wrong_type(name: str, wanted: str, value: object) -> TypeError:
    """Build the error for an argument of the wrong type. The caller raises it."""
    return TypeError(f"{name} must be {wanted}, not {type(value).__name__}")


def number(name: str, value: Any) -> float:
    """Accept any real number except NaN. An int stays an int, and any other number becomes a float."""
    if not isinstance(value, (int, float, numbers.Real)):
        raise wrong_type(name, "a number", value)
    try:
        real = float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large") from None
    if real != real:
        raise ValueError(f"{name} must not be NaN")
    return value if isinstance(value, int) else real


def non_negative(name: str, value: Any) -> float:
    real = number(name, value)
    if not 0 <= real < math.inf:
        raise ValueError(f"{name} must be finite and 0 or more, not {real}")
    return real


def positive(name: str, value: Any) -> float:
    real = number(name, value)
    if not 0 < real < math.inf:
        raise ValueError(f"{name} must be finite and greater than 0, not {real}")
    return real


def time_limit(name: str, value: Any) -> float | None:
    """Accept a positive number of seconds. Return None for None or infinity, which both mean no limit."""
    return None if value is None or number(name, value) == math.inf else positive(name, value)


def count(name: str, value: Any, least: int = 1) -> int:
    """Accept a whole number that is `least` or more. A float such as 4.0 is accepted, and a bool is not."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise wrong_type(name, "a whole number", value)
    whole = operator.index(value)
    if whole < least:
        raise ValueError(f"{name} must be " + ("greater than 0" if least else "0 or more"))
    return whole


def from_numpy(value: Any) -> Any:
    """Turn a NumPy number, boolean or text into Python's own. Anything else is returned as it is."""
    is_scalar = type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0
    return value.item() if is_scalar and value.dtype.kind in "biufU" else value


def hashable(name: str, value: Hashable) -> Hashable:
    try:
        hash(value)
    except TypeError:
        raise wrong_type(name, "hashable", value) from None
    return value


def function(name: str, value: T) -> T:
    if not callable(value):
        raise not_callable(name, value)
    return value


def collection(name: str, wanted: str, value: object) -> None:
    """Accept an iterable, but not text, which would be taken for a list of its characters."""
    if isinstance(value, (str, bytes)) or not isinstance(value, Iterable):
        raise wrong_type(name, wanted, value)


def not_callable(name: str, value: object) -> TypeError:
    """Build the error for an argument that is not callable, with a hint at the likely mistake."""
    hint = "it is scheduled already" if isinstance(value, Future) else "pass the function, do not call it"
    return TypeError(f"{wrong_type(name, 'callable', value)}: {hint}")
