"""What users give to a batch, and what they get back."""

from collections.abc import Hashable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from .. import checks

TIERS = {"critical": 20, "high": 10, "normal": 0, "low": -10}
TIER_NAMES: dict[float, str] = {number: name for name, number in TIERS.items()}

JobId = str | int


def priority_number(name: str, priority: object) -> float:
    if not isinstance(priority, str):
        number = checks.number(name, priority)
        if float(number) != number:
            raise ValueError(f"{name} {number} is too large to be stored exactly")
        return number
    if priority not in TIERS:
        raise ValueError(f"{name} must be a number or one of {', '.join(TIERS)}, not {priority!r}")
    return TIERS[priority]


def check_id(id: object) -> JobId:
    if not isinstance(id, (str, int)) or isinstance(id, bool):
        raise checks.wrong_type("id", "text or a whole number", id)
    return id


def check_key(key: object) -> None:
    """A key must come back equal from JSON."""
    if isinstance(key, tuple):
        for part in key:
            check_key(part)
    elif not isinstance(key, (str, int, type(None))):
        raise checks.wrong_type("key", "text, a whole number or a tuple of them", key)


@dataclass(frozen=True, slots=True)
class Job:
    """One unit of a batch. `id` names it for ever, and `data` is JSON."""

    id: JobId
    data: Any = None
    _: KW_ONLY
    priority: float | str = "normal"
    key: Hashable = None

    def __post_init__(self) -> None:
        check_id(self.id)
        priority_number("priority", self.priority)
        check_key(self.key)


@dataclass(frozen=True)
class BatchResult:
    """The jobs of one call, with what earlier calls did of them."""

    total: int
    completed: int
    order: list[JobId]  # as they first started
    results: dict[JobId, Any]
    errors: dict[JobId, str]
    skipped: list[JobId]  # neither completed nor failed
    started: int = 0  # by this call, in this process


@dataclass(frozen=True, slots=True)
class BatchProgress:
    total: int
    completed: int  # those of earlier calls included
    failed: int


@dataclass(frozen=True)
class TierStatus:
    priority: float
    done: int
    failed: int
    remaining: int


@dataclass(frozen=True)
class BatchStatus:
    name: str
    tiers: list[TierStatus]  # the most urgent first
    errors: dict[JobId, str]


class BatchError(Exception):
    """Some job has no result. `result` holds everything."""

    def __init__(self, message: str, result: BatchResult) -> None:
        super().__init__(message, result)
        self.result = result

    def __str__(self) -> str:
        return str(self.args[0])


class StoreError(Exception):
    """The store refused the batch, or could not be read or written."""
