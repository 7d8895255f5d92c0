"""A priority is a number, or one of four names for a number."""

from typing import Literal

from . import checks

Priority = float | Literal["critical", "high", "normal", "low"]
TIERS = {"critical": 20, "high": 10, "normal": 0, "low": -10}
TIER_NAMES: dict[float, str] = {number: name for name, number in TIERS.items()}


def check_priority(name: str, priority: object) -> float:
    if not isinstance(priority, str):
        return checks.number(name, priority)
    if priority not in TIERS:
        raise ValueError(f"{name} must be a number or one of {', '.join(TIERS)}, not {priority!r}")
    return TIERS[priority]
