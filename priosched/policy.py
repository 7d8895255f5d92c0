"""Rate limits, retry policies, rules for individual tasks, and a scheduler's settings."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from . import checks
from .errors import RetryAfter, TaskTimeout


@dataclass(frozen=True, kw_only=True, slots=True)
class Limit:
    """A rate limit and a concurrency cap for the tasks of one key.

    In any span of T seconds, at most `burst + T * rate / per` attempts start. Retries count as attempts.

    Args:
        rate: How many attempts may start every `per` seconds. None means no rate limit.
        per: The period of `rate`, in seconds.
        burst: How many attempts may start together after the key has been idle. With 1, starts are evenly
            spaced.
        concurrency: How many of the key's tasks may run at once. None means no cap.
    """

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
    """A policy for retrying a failed task, with exponential backoff.

    Args:
        retries: How many more attempts may follow the first one.
        base: The wait before the first retry, in seconds. The wait doubles with each further retry.
        cap: The longest wait, in seconds, before jitter is applied.
        jitter: The fraction, from 0 to 1, by which each wait is randomly made longer or shorter.
        on: Which errors are retried: an exception type, a tuple of them, or a function that takes the error
            and returns true to retry. None means any `Exception`.
    """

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
        """Whether `on` is a function to call, as opposed to exception types or None."""
        return callable(self.on) and not isinstance(self.on, type)

    def selects(self, error: BaseException) -> bool:
        """Test an error against `on`.

        Args:
            error: The exception that an attempt raised.

        Returns:
            True if this policy retries such an error. The number of retries left is not considered.
        """
        if self.on is None:
            return isinstance(error, Exception)
        if isinstance(self.on, (type, tuple)):
            return isinstance(error, self.on)
        return bool(self.on(error))

    def backoff(self, n: int, roll: float) -> float:
        """Compute how long to wait before a retry.

        Args:
            n: Which retry this is, counting from 0.
            roll: A random number from 0 to 1. With 0 the wait is the shortest that `jitter` allows, and with
                1 it is the longest.

        Returns:
            The wait in seconds: `min(cap, base * 2**n)`, adjusted by the jitter.
        """
        return min(self.cap, self.base * 2.0 ** min(n, 1000)) * (1 + self.jitter * (2 * roll - 1))


class Operation:
    """A base class for a task that has its own rules for retries, time limits and shared results.

    A subclass defines `__call__`, and overrides any of the attributes and methods here.

    Attributes:
        timeout_error: The subclass of `TaskTimeout` with which an attempt fails when `attempt_timeout`
            passes. The scheduler creates the error without calling its `__init__`.
        cacheable: Whether the result may be cached for `dedupe_ttl`. The scheduler reads this after the call,
            so the call may set it.
        failure_is_final: If true, a batch does not retry a job that fails with this operation's error.
        earlier_attempts: How many attempts were already made elsewhere. `current_task().attempt` continues
            from this number.
        abandon_on_interrupt: If true, Ctrl-C cancels the running operation and does not wait for it.
    """

    timeout_error: type[TaskTimeout] = TaskTimeout
    cacheable = True
    failure_is_final = False
    earlier_attempts = 0
    abandon_on_interrupt = False

    def retry_policy(self, retry: Retry | None, error: BaseException) -> Retry | None:
        """Choose the retry policy that applies after a failed attempt.

        By default, an error is retried if `retry` selects it. A `RetryAfter` uses no retries, so any policy,
        even `Retry(0)`, lets the task run again after one.

        Args:
            retry: The task's own policy, or the scheduler's if the task has none. It is None if neither has
                one.
            error: The exception that the attempt raised.

        Returns:
            The policy to apply, or None if the task is not to run again.
        """
        if isinstance(error, RetryAfter):
            return retry or Retry(0)
        return retry if retry is not None and retry.selects(error) else None

    def share(self, result: Any) -> Any:
        """Make one caller's copy of a result that several callers share through a `dedupe_key`.

        Args:
            result: The value that the operation returned.

        Returns:
            The value for that caller's future. By default it is `result` itself, not a copy.
        """
        return result


@dataclass(slots=True)
class Settings:
    """A scheduler's settings, after they have been checked. `Scheduler` explains each field."""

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
        """Apply changes that `check_changes` returned. `limits` is merged in, and None removes a key."""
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
    """Check values for the settings that can change while a scheduler runs, and return the values to use."""
    for name in changes:
        if name not in _CHECKS:
            raise TypeError(f"unknown setting {name!r}: choose from {', '.join(_CHECKS)}")
    return {name: _CHECKS[name](name, value) for name, value in changes.items()}
