"""The records that the core moves: a task, and the callers who wait for it.

Every waiting task pays for each slot of `Task` and `Caller`, so what a plain task does not need is
in `Extra` and `Terms`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, MutableSequence
from contextvars import Context
from typing import TYPE_CHECKING, Any

from ..events import Event
from ..policy import Retry
from .heap import Node

if TYPE_CHECKING:
    from .lane import Lane
    from .lending import Loan

# A task's state. The diagram is in machine.py.
GONE, SLEEPING, QUEUED, STARTING, RUNNING, OVERDUE, ABANDONED = range(7)

# A caller's status. Only OPEN is false.
OPEN, DONE, FAILED, CANCELLED = range(4)


class Alarm(Node):
    """A time limit, on a caller or on a task's attempt."""

    __slots__ = ("subject",)

    def __init__(self, subject: Caller | Task) -> None:
        self.subject: Caller | Task | None = subject


class Terms:
    """What one caller asked for, and shares with no other."""

    __slots__ = ("alarm", "born", "id", "priority", "timeout")

    def __init__(self, id: Hashable, priority: float, timeout: float | None, born: float) -> None:
        self.id = id
        self.priority = priority
        self.timeout = timeout
        self.born = born
        self.alarm: Alarm | None = None


class Caller:
    """The core's half of a future. The names are underscored as users set their own on futures."""

    __slots__ = ("_status", "_task", "_terms", "_value", "_watched")
    _status: int  # written after `_value`, and read without the lock
    _value: Any  # the result, or a Failure
    _task: Task | None  # None once the outcome is decided
    _terms: Terms | None
    _watched: bool  # whether anybody has begun to wait


class Failure:
    """An error, with its traceback as it was when the task raised it."""

    def __init__(self, error: BaseException, unread_from: object) -> None:
        self.error = error
        self.traceback = error.__traceback__
        self.unread_from = unread_from  # the callable, until somebody has seen the error


class Extra:
    """A task's options, and the state that only they need."""

    __slots__ = (
        "alarm", "attempt_timeout", "callers", "dedupe_key", "delay", "error", "events", "failures", "handle",
        "id", "key", "loan", "retry", "retry_afters", "retry_at", "signalled_at",
    )  # fmt: skip

    def __init__(
        self,
        id: Hashable = None,
        key: Hashable = None,
        dedupe_key: Hashable = None,
        retry: Retry | None = None,
        delay: float = 0,
        attempt_timeout: float | None = None,
    ) -> None:
        self.id = id
        self.key = key
        self.dedupe_key = dedupe_key
        self.retry = retry
        self.delay = delay
        self.attempt_timeout = attempt_timeout
        self.callers: dict[Caller, None] | None = None  # with a dedupe_key, in place of `Task.caller`
        self.events: MutableSequence[Event] | None = None  # not yet delivered, oldest first
        self.failures = 0  # retries spent
        self.retry_afters = 0
        # The rest is about the current attempt.
        self.alarm: Alarm | None = None
        self.error: BaseException | None = None  # its time-out, until that has been ruled on and is over
        self.retry_at: float | None = None  # the ruling, while the attempt is overdue
        self.signalled_at: float | None = None
        self.handle: Any = None  # what current_task() gave out
        self.loan: Loan | None = None  # the slot that it borrowed


class Task(Node):
    __slots__ = (
        "args", "attempt", "awaits", "born", "caller", "context", "extra", "fn", "kwargs", "lane", "priority",
        "serial", "since", "state",
    )  # fmt: skip
    # These are set when the core accepts the task.
    serial: int
    born: float
    since: float  # when it may start, while it waits; when it started, while it runs
    lane: Lane

    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None,
        context: Context | None,
        priority: float,
        awaits: bool,
        extra: Extra | None,
    ) -> None:
        self.fn: Any = fn
        self.args = args
        self.kwargs = kwargs
        self.context = context
        self.priority = priority
        self.awaits = awaits  # whether to run a coroutine that `fn` returns
        self.extra = extra
        self.caller: Caller | None = None
        self.attempt = 0
        self.state = GONE

    def more(self) -> Extra:
        if self.extra is None:
            self.extra = Extra()
        return self.extra

    def callers(self) -> list[Caller]:
        if self.caller is not None:
            return [self.caller]
        return list(self.more().callers or ())
