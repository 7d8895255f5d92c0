"""What users choose: limits, retries, and the rules that a task may bring with it."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from . import checks
from .errors import RetryAfter, TaskTimeout


@dataclass(frozen=True, kw_only=True, slots=True)
class Limit:
    """For one key: `rate` starts every `per` seconds, `burst` at once, and `concurrency` running."""

    rate: float | None = None
    per: float = 1.0
    burst: int = 1
    concurrency: int | None = None

    def __post_init__(self) -> None:
        checks.positive("per", self.per)
        checks.count("burst", self.burst)
        if self.rate is not None:
            checks.positive("per / rate", self.per / checks.positive("rate", self.rate))
        if self.concurrency is not None:
            checks.count("concurrency", self.concurrency)


@dataclass(frozen=True, slots=True)
class Retry:
    """Up to `retries` more attempts, with exponential backoff, after the errors that `on` selects."""

    retries: int = 3
    _: KW_ONLY
    base: float = 0.5
    cap: float = 30.0
    jitter: float = 0.5
    on: type[BaseException] | tuple[type[BaseException], ...] | Callable[[Any], object] | None = None

    def __post_init__(self) -> None:
        checks.count("retries", self.retries, least=0)
        checks.non_negative("base", self.base)
        checks.non_negative("cap", self.cap)
        if checks.non_negative("jitter", self.jitter) > 1:
            raise ValueError(f"jitter must be between 0 and 1, not {self.jitter}")
        if self.on is not None and not self.has_predicate:
            for kind in self.on if isinstance(self.on, tuple) else (self.on,):
                if not (isinstance(kind, type) and issubclass(kind, BaseException)):
                    raise checks.wrong_type("on", "an exception type, a tuple of them or a predicate", kind)

    @property
    def has_predicate(self) -> bool:
        return callable(self.on) and not isinstance(self.on, type)

    def selects(self, error: BaseException) -> bool:
        """Whether `on` selects this error."""
        if self.on is None:
            return isinstance(error, Exception)
        if isinstance(self.on, (type, tuple)):
            return isinstance(error, self.on)
        return bool(self.on(error))

    def backoff(self, n: int, roll: float) -> float:
        """The wait before retry `n` (from 0), given a random `roll` from 0 to 1."""
        return min(self.cap, self.base * 2.0 ** min(n, 1000)) * (1 + self.jitter * (2 * roll - 1))


class Operation:
    """Subclass it for a callable that refines how it is retried, timed out and shared."""

    timeout_error: type[TaskTimeout] = TaskTimeout  # for `attempt_timeout`; its `__init__` is not run
    cacheable = True  # whether `dedupe_ttl` may keep the result; read after the call
    failure_is_final = False  # whether a batch job that fails with its error is left without a retry
    earlier_attempts = 0  # made elsewhere; `current_task().attempt` counts on from them
    abandon_on_interrupt = False  # whether Ctrl-C cancels it while it runs, rather than wait for it

    def retry_policy(self, retry: Retry | None, error: BaseException) -> Retry | None:
        """The policy under which to run again after `error`, or None to stop.

        `retry` is the task's own, else the scheduler's. A `RetryAfter` goes again under any policy.
        """
        if isinstance(error, RetryAfter):
            return retry or Retry(0)
        return retry if retry is not None and retry.selects(error) else None

    def share(self, result: Any) -> Any:
        """One caller's own copy of a result that dedupe gives to several."""
        return result


@dataclass(slots=True)
class Settings:
    """A scheduler's checked settings."""

    concurrency: int
    limits: dict[Hashable, Limit] = field(default_factory=dict)
    default_limit: Limit | None = None
    retry: Retry | None = None
    dedupe_ttl: float = 0
    max_size: int | None = None
    on_full: str = "block"
    aging: float = 0
    max_abandoned: int = 0

    def update(self, changes: Mapping[str, Any]) -> None:
        """Apply what `check_changes` returned."""
        for name, value in changes.items():
            if name != "limits":
                setattr(self, name, value)
        for key, limit in changes.get("limits", {}).items():
            if limit is None:
                self.limits.pop(key, None)
            else:
                self.limits[key] = limit


def check_retry(name: str, value: Retry | int | None) -> Retry | None:
    if value is None or isinstance(value, Retry):
        return value
    return Retry(checks.count(name, value, least=0))


def _check_limit(name: str, value: object) -> Limit | None:
    if value is None or isinstance(value, Limit):
        return value
    raise checks.wrong_type(name, "a Limit", value)


def _check_limits(name: str, value: object) -> dict[Hashable, Limit | None]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise checks.wrong_type(name, "a mapping from keys to Limits", value)
    if None in value:
        raise ValueError(f"{name} cannot name None: tasks with no key share default_limit")
    return {key: _check_limit(f"each value of {name}", limit) for key, limit in value.items()}


_CHECKS: dict[str, Callable[[str, Any], object]] = {
    "concurrency": checks.count,
    "limits": _check_limits,
    "default_limit": _check_limit,
    "retry": check_retry,
    "dedupe_ttl": checks.non_negative,
    "max_size": lambda name, value: None if value is None else checks.count(name, value),
}


def check_changes(**changes: object) -> dict[str, Any]:
    """Check the settings that may change while a scheduler runs."""
    for name in changes:
        if name not in _CHECKS:
            raise TypeError(f"unknown setting {name!r}: choose from {', '.join(_CHECKS)}")
    return {name: _CHECKS[name](name, value) for name, value in changes.items()}
