"""Which kind of store a path or a URL stands for."""

import os
import re
from importlib import import_module
from typing import Any

from .. import checks
from ..errors import StoreError

Location = str | os.PathLike[str]


def backend_for(name: str, location: Location, package: str, module: str = "") -> tuple[Any, str]:
    """Import the code for a store, and return it together with the location as text.

    Args:
        name: The name of the argument that gave the location, for error messages.
        location: A path or a URL.
        package: The package that has a subpackage for each kind of store, `sqlite` and `postgres`.
        module: The module to import from that subpackage, with a dot in front.
    """
    if not isinstance(location, (str, os.PathLike)):
        raise checks.wrong_type(name, "a path or a postgresql:// URL", location)
    text = os.fspath(location)
    if is_postgres(text):
        try:
            return import_module(f"{package}.postgres{module}"), text
        except ModuleNotFoundError:
            raise StoreError(
                'a postgresql:// store needs the "postgres" extra: pip install ".[postgres]"'
            ) from None
    # A mistyped URL must not become the name of a file, and so show its password.
    if text in ("", ":memory:") or re.search(r"^\s*([\w+]{2,}://|postgres\S*:)|password\s*=", text, re.I):
        raise ValueError(f"{name} must be the path of a file, or a URL that begins with postgresql://")
    return import_module(f"{package}.sqlite{module}"), text


def is_postgres(location: str) -> bool:
    return location.startswith(("postgresql://", "postgres://"))
