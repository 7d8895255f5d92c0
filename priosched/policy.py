"""Priorities, rate limits, retry policies, rules for individual tasks, and a scheduler's settings."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypedDict

from . import checks
from .errors import RetryAfter, TaskTimeout
from .keys import NO_KEY, canonical, path_of

Priority = float | Literal["critical", "high", "normal", "low"]
TIERS = {"critical": 20, "high": 10, "normal": 0, "low": -10}
TIER_NAMES: dict[float, str] = {number: name for name, number in TIERS.items()}

GRACE = 1.0  # the seconds that a signalled attempt has to return
MAX_PAUSE = 7200.0  # the default, in seconds
OnFull = Literal["block", "raise"]


@dataclass(frozen=True, kw_only=True, slots=True)
class Limit:
    """A rate limit and a concurrency cap for the tasks of one key.

    A rate limit hands out permits. An attempt spends one when it starts, unless its task has a `cost`. In any
    span of `per` seconds, a key spends at most `rate` permits, or `burst` if that is larger. Retries count as
    attempts.

    Args:
        rate: How many permits the key gets every `per` seconds. None means no rate limit.
        per: The period of `rate`, in seconds.
        burst: How many permits the key may save up while it is idle, and then spend at once. With 1, starts
            are evenly spaced.
        concurrency: How many of the key's tasks may run at once, whatever they cost. None means no cap.
        unit: What the permits stand for, such as "tokens". Each task of the key must then name this unit in
            its `cost`. With None, the permits stand for calls.
        reserve: How many of the permits, or of the places under the cap, are kept for tasks with a priority
            above 0. It must be less than `burst`, or than `concurrency`. A limit with a reserve has either a
            rate or a cap, and not both.
    """

    rate: float | None = None
    per: float = 1.0
    burst: int = 1
    concurrency: int | None = None
    unit: str | None = None
    reserve: int = 0

    def __post_init__(self) -> None:
        checks.positive("per", self.per)
        checks.count("burst", self.burst)
        if self.rate is not None:
            checks.positive("per / rate", self.per / checks.positive("rate", self.rate))
        if self.concurrency is not None:
            checks.count("concurrency", self.concurrency)
        if not isinstance(self.unit, (str, type(None))):
            raise checks.wrong_type("unit", "text", self.unit)
        if self.unit is not None and self.rate is None:
            raise ValueError("a Limit with a unit needs a rate: concurrency counts tasks, whatever they cost")
        if checks.count("reserve", self.reserve, least=0):
            if (self.rate is None) == (self.concurrency is None):
                raise ValueError("a Limit with a reserve needs a rate or a concurrency: for both, list two")
            name = "burst" if self.rate else "concurrency"
            check_reserve(self.reserve, name, getattr(self, name))

    def __str__(self) -> str:
        given = (each.name for each in fields(self) if getattr(self, each.name) != each.default)
        return f"Limit({', '.join(f'{name}={getattr(self, name)!r}' for name in given)})"


def check_reserve(reserve: int, name: str, capacity: int) -> None:
    if reserve >= capacity:
        raise ValueError(
            f"reserve={reserve} leaves nothing for other tasks: it must be below {name}={capacity}"
        )


def is_urgent(priority: float) -> bool:
    """Whether a task may use a reserve."""
    return priority > 0


LimitOrList = Limit | Sequence[Limit]  # as a user gives one key's limits
Limits = tuple[Limit, ...]  # as they are kept


@dataclass(frozen=True, slots=True)
class Retry:
    """A policy for retrying a failed task, with exponential backoff.

    Args:
        retries: How many more attempts may follow the first one. Each runs the whole function again. An
            attempt that fails because its service throttles or is down may not count, so there can be more.
        base: The wait before the first retry, in seconds. The wait doubles with each further retry.
        cap: The longest wait, in seconds, before jitter is applied.
        jitter: The fraction, from 0 to 1, by which each wait is randomly made longer or shorter.
        on: Which errors are retried: an exception type, a tuple of them, or a function that takes the error
            and returns true to retry. None means any `Exception`.
        statuses: HTTP statuses that are retried too, beside those that are by default or that `on` selects.
    """

    retries: int = 3
    _: KW_ONLY
    base: float = 0.5
    cap: float = 30.0
    jitter: float = 0.5
    on: type[BaseException] | tuple[type[BaseException], ...] | Callable[[Any], object] | None = None
    statuses: Collection[int] = frozenset()

    def __post_init__(self) -> None:
        checks.count("retries", self.retries, least=0)
        checks.non_negative("base", self.base)
        checks.non_negative("cap", self.cap)
        if checks.non_negative("jitter", self.jitter) > 1:
            raise ValueError(f"jitter must be between 0 and 1, not {self.jitter}")
        checks.collection("statuses", "a set of HTTP statuses", self.statuses)
        statuses = frozenset(checks.count("each of statuses", status) for status in self.statuses)
        if not all(200 <= status < 600 for status in statuses):
            raise ValueError("each of statuses must be an HTTP status, from 200 to 599")
        object.__setattr__(self, "statuses", statuses)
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

    def backoff(self, n: float, roll: float) -> float:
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
        is_resumable: If true, and a shutdown prevents a retry, the future is cancelled instead of getting the
            attempt's error. This is for work that will be taken up again.
    """

    timeout_error: type[TaskTimeout] = TaskTimeout
    cacheable = True
    failure_is_final = False
    earlier_attempts = 0
    abandon_on_interrupt = False
    is_resumable = False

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


class Level(NamedTuple):
    """The limits of one key that a task has to pass."""

    key: Hashable
    limits: Limits


@dataclass(kw_only=True)
class LimitTable:
    """Says which limits apply to a key. `Scheduler` explains each field."""

    limits: dict[Hashable, Limits] = field(default_factory=dict)
    default_limit: Limits = ()
    default_limit_covers_inner_keys: bool = False

    def all_limits(self) -> list[Limit]:
        return [limit for limits in (self.default_limit, *self.limits.values()) for limit in limits]

    def has_rates(self) -> bool:
        return any(limit.rate for limit in self.all_limits())

    def limits_of(self, key: Hashable) -> Limits:
        if key in self.limits:
            return self.limits[key]
        is_covered = key is NO_KEY or (self.default_limit_covers_inner_keys and len(path_of(key)) > 1)
        return () if is_covered else self.default_limit

    def covers_inner_keys(self, key: Hashable) -> bool:
        """Whether the key's limits apply to the keys inside it too, and not only to its own tasks."""
        has_own_limits = key is None or key in self.limits
        return not self.default_limit or self.default_limit_covers_inner_keys or has_own_limits

    def levels(self, key: Hashable) -> list[Level]:
        """All the limits that a task with this key has to pass, those of the innermost key first."""
        own, *outer = path_of(key)
        keys = [own, *filter(self.covers_inner_keys, outer)]
        return [Level(each, limits) for each in keys if (limits := self.limits_of(each))]


@dataclass
class Settings(LimitTable):
    """A scheduler's settings, after they have been checked. `Scheduler` explains each field."""

    concurrency: int
    reserve: int = 0
    retry: Retry | None = None
    dedupe_ttl: float = 0
    max_size: int | None = None
    on_full: OnFull = "block"
    aging: float = 0
    fair: bool = False
    max_abandoned: int = 0
    max_pause: float = MAX_PAUSE
    max_outage: float | None = None
    name: str = ""  # the start of its threads' names
    initializer: Callable[[], object] | None = None
    shares_rates: bool = False  # whether there is a `limit_store`
    is_batch: bool = False  # whether its tasks are the jobs of a batch or of `fetch`
    has_had_units: bool = False  # whether any of its limits has ever had a `unit`

    def __post_init__(self) -> None:
        self.has_had_units = any(limit.unit for limit in self.all_limits())

    def has_reserves(self) -> bool:
        return self.reserve > 0 or any(limit.reserve for limit in self.all_limits())

    def check(self, changes: Mapping[str, Any]) -> None:
        """Refuse changes that do not fit the other settings."""
        after = {"reserve": self.reserve, "concurrency": self.concurrency, **changes}
        check_reserve(after["reserve"], "concurrency", after["concurrency"])

    def update(self, changes: Mapping[str, Any]) -> None:
        """Apply changes that `check_changes` returned. `limits` is merged in, and None removes a key."""
        for name, value in changes.items():
            if name != "limits":
                setattr(self, name, value)
        for key, limits in changes.get("limits", {}).items():
            if limits is None:
                self.limits.pop(key, None)
            else:
                self.limits[key] = limits
        new = (self.default_limit, *filter(None, changes.get("limits", {}).values()))
        self.has_had_units |= any(limit.unit for limits in new for limit in limits)


def hidden_key(key: Hashable, retry: Retry | None) -> Hashable:
    """The key under which a task with this key and this policy waits."""
    return NO_KEY if key is None and retry is not None and retry.retries else key


class ChangeableSettings(TypedDict, total=False):
    """The settings, apart from `concurrency`, that a scheduler takes both when it is made and later."""

    reserve: int
    limits: Mapping[Any, LimitOrList | None] | None
    default_limit: LimitOrList | None
    retry: Retry | int | None
    dedupe_ttl: float
    max_size: int | None
    max_pause: float
    max_outage: float | None


class SettingChanges(ChangeableSettings, total=False):
    """The keywords of `Scheduler.configure`."""

    concurrency: int


def check_priority(name: str, priority: object) -> float:
    if not isinstance(priority, str):
        return checks.number(name, priority)
    if priority not in TIERS:
        raise ValueError(f"{name} must be a number or one of {', '.join(TIERS)}, not {priority!r}")
    return TIERS[priority]


_retry_of = lru_cache(16)(Retry)  # making one costs as much as scheduling a task


def check_retry(name: str, value: Retry | int | None) -> Retry | None:
    if value is None or isinstance(value, Retry):
        return value
    return _retry_of(value if type(value) is int and value >= 0 else checks.count(name, value, least=0))


def check_limit_or_list(name: str, value: object) -> Limits:
    limits = tuple(value) if isinstance(value, (list, tuple)) else () if value is None else (value,)
    for limit in limits:
        if not isinstance(limit, Limit):
            raise checks.wrong_type(name, "a Limit or a list of them", limit)
    return limits


def _check_limits(name: str, value: object) -> dict[Hashable, Limits | None]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise checks.wrong_type(name, "a mapping from keys to Limits", value)
    if None in value:
        raise ValueError(f"{name} cannot name None: tasks with no key share default_limit")
    checked: dict[Hashable, Limits | None] = {}
    for key, given in value.items():
        limits = None if given is None else check_limit_or_list(f"each value of {name}", given)
        if checked.setdefault(canonical(key), limits) != limits:
            raise ValueError(f"{name} names {canonical(key)!r} twice, once as a tuple of one")
    return checked


def _check_patience(name: str, value: object) -> float:
    return checks.non_negative(name, min(checks.number(name, value), 1e12))  # infinity is allowed


_CHECKS: dict[str, Callable[[str, Any], object]] = {
    "concurrency": checks.count,
    "reserve": lambda name, value: checks.count(name, value, least=0),
    "limits": _check_limits,
    "default_limit": check_limit_or_list,
    "retry": check_retry,
    "dedupe_ttl": checks.non_negative,
    "max_pause": _check_patience,
    "max_outage": lambda name, value: None if value is None else _check_patience(name, value),
    "max_size": lambda name, value: None if value is None else checks.count(name, value),
}


def check_changes(**changes: object) -> dict[str, Any]:
    """Check values for the settings that can change while a scheduler runs, and return the values to use."""
    for name in changes:
        if name not in _CHECKS:
            raise TypeError(f"unknown setting {name!r}: choose from {', '.join(_CHECKS)}")
    return {name: _CHECKS[name](name, value) for name, value in changes.items()}
