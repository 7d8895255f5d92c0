"""Numbers of bytes, as people write them."""

import re

_UNITS = ("bytes", "kB", "MB", "GB", "TB")
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,9})?) ?(?:([kmgt])(i?))?b?")


def _power(size: float) -> int:
    return next((power for power in range(len(_UNITS)) if size < 999.5 * 1000**power), len(_UNITS) - 1)


def _in_unit(size: float, power: int) -> str:
    amount = size / 1000**power
    return f"{amount:.1f}".removesuffix(".0") if amount < 10 else f"{amount:.0f}"


def format_size(size: float) -> str:
    return f"{_in_unit(size, power := _power(size))} {_UNITS[power]}"


def format_part(part: int, whole: int | None) -> str:
    """Such as "12 of 30 MB"."""
    return format_size(part) if whole is None else f"{_in_unit(part, _power(whole))} of {format_size(whole)}"


def parse_size(text: str) -> int:
    """Read a size such as "500", "10 MB" or "1.5GiB"."""
    if not (match := _SIZE.fullmatch(text.strip().lower())):
        raise ValueError("write a size such as 500k, 10MB or 1.5GiB")
    unit: int = (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
    return round(float(match[1]) * unit)
