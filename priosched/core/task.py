"""The records that the core works on: a task, and the subscribers who wait for its outcome.

Every waiting task pays for each slot of `Task` and `Subscriber`. So whatever a plain task does not need is in
separate records, which are made on first use.
"""

import math
from collections.abc import Hashable, MutableSequence, Sequence
from contextvars import Context
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from ..events import Event
from ..limits.cost import ONE, Cost
from ..policy import Retry, Settings
from ..throttle.records import NO_HISTORY, History, Start
from .heap import Deadline, Heap, HeapItem
from .key_queue import KeyQueue


class State(Enum):
    """Where a task is. From ASSIGNED on, it holds a slot and a place in its key's cap."""

    INACTIVE = auto()  # it is new or has ended; also, within one transaction, its function has just returned
    DELAYED = auto()  # it waits for its `delay`, its backoff, or an answer from the `limit_store`
    QUEUED = auto()  # it waits for a slot, or for its key's limits
    ASSIGNED = auto()  # it has a slot, and no thread has taken it yet
    RUNNING = auto()
    TIMED_OUT = auto()  # its function still runs after `attempt_timeout`, and a retry may follow
    ABANDONED = auto()  # its function still runs, and nobody wants the outcome


# Looking a member up on its enum is slow on Python 3.11, so the code uses these names.
INACTIVE, DELAYED, QUEUED, ASSIGNED, RUNNING, TIMED_OUT, ABANDONED = State
ON_A_THREAD = (RUNNING, TIMED_OUT, ABANDONED)


# A subscriber's status. Only OPEN is false.
OPEN, DONE, FAILED, CANCELLED = range(4)


class Failure:
    """An error, with its traceback as it was when the task raised it."""

    def __init__(self, error: BaseException, unlogged_fn: object) -> None:
        self.error = error
        self.traceback = error.__traceback__
        self.unlogged_fn = unlogged_fn  # the callable that raised it, until somebody has read the error


@dataclass(slots=True, eq=False)
class SubscriberOptions:
    """What one call of `schedule` asked for, and shares with no other caller of the same task."""

    id: Hashable
    priority: float
    total_timeout: float | None
    scheduled_at: float
    deadline: Deadline | None = None


class Subscriber:
    """The core's part of a future. Its fields have underscores, since users set their own on futures."""

    __slots__ = ("_listeners", "_options", "_status", "_task", "_value", "_wakers")
    _status: int  # it is written after `_value`, and read without the lock
    _value: Any  # the result, or a Failure
    _task: "Task | None"  # None once the outcome is decided
    _options: SubscriberOptions | None
    _wakers: Any  # None, or a list of the functions that wake whoever waits for it
    _listeners: Any  # None until it is given a callback, or is passed to `wait()`


class Sharers(dict[Subscriber, HeapItem]):
    """The subscribers of a task that has a `dedupe_key`, each with its item in a heap of their priorities."""

    __slots__ = ("_priorities",)

    def __init__(self, subscribers: list[Subscriber]) -> None:
        self._priorities = Heap()
        for subscriber in subscribers:
            self.add(subscriber)

    def add(self, subscriber: Subscriber) -> None:
        assert subscriber._options is not None
        self._priorities.push(-subscriber._options.priority, 0, self.setdefault(subscriber, HeapItem()))

    def remove(self, subscriber: Subscriber) -> None:
        self._priorities.remove(self.pop(subscriber))

    def set_priority(self, subscriber: Subscriber, priority: float) -> float:
        """Change one subscriber's priority, and return the highest of them all."""
        assert subscriber._options is not None
        subscriber._options.priority = priority
        self._priorities.place((-priority, 0), self[subscriber])
        return -self._priorities.entries[0][0]


class Payment(NamedTuple):
    """The permits that a `limit_store` has granted for one attempt."""

    asked_at: float
    start_by: float


@dataclass(slots=True, eq=False, repr=False)
class TaskOptions:
    """A task's options, and what it keeps from one attempt to the next."""

    id: Hashable = None
    key: Hashable = None
    dedupe_key: Hashable = None
    retry: Retry | None = None
    delay: float = 0
    attempt_timeout: float | None = None
    cost: Cost = field(default_factory=lambda: ONE)

    history: History = NO_HISTORY
    starts: Sequence[Start] = ()  # the latest attempt, as each of its keys sees it
    paid: Payment | None = None
    marks: list[Any] | None = None  # where its files were at the latest attempt: see `pool/arguments.py`
    outbox: MutableSequence[Event] | None = None  # the events that hooks have not yet been given
    sharers: Sharers | None = None  # a task with a dedupe_key has these in place of `Task.subscriber`


@dataclass(slots=True, eq=False)
class AttemptState:
    """An attempt's deadlines and its signal to stop. It is made on first need."""

    deadline: Deadline | None = None  # its `attempt_timeout`; after that, when its retry is given up
    timeout_error: BaseException | None = None
    retry_at: float = math.inf  # when a TIMED_OUT task is to run again, once that is decided
    signalled_at: float | None = None
    grace_deadline: Deadline | None = None  # when it counts as ignoring the signal
    handle: Any = None  # what `current_task()` has given out


@dataclass(slots=True, eq=False, repr=False)
class Task(HeapItem):
    """A callable with its arguments, and its place in the scheduler."""

    fn: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] | None
    context: Context | None
    priority: float
    runs_coroutine: bool  # whether a coroutine that `fn` returns is to be run
    options: TaskOptions | None

    subscriber: Subscriber | None = None
    attempts: int = 0
    attempt: AttemptState | None = None
    state: State = INACTIVE
    # These are set when the dispatcher accepts the task, and `started_at` when a thread takes it.
    serial: int = field(init=False)  # the order of arrival
    scheduled_at: float = field(init=False)
    ready_at: float = field(init=False)  # when its delay or backoff ends
    started_at: float = field(init=False)
    queue: KeyQueue = field(init=False)

    @property
    def key(self) -> Hashable:
        return None if self.options is None else self.options.key

    @property
    def cost(self) -> Cost:
        return ONE if self.options is None else self.options.cost

    @property
    def history(self) -> History:
        return NO_HISTORY if self.options is None else self.options.history

    @property
    def starts(self) -> Sequence[Start]:
        return () if self.options is None else self.options.starts

    @property
    def charged_at(self) -> float:
        """When the permits of the running attempt were spent."""
        return self.options.paid.asked_at if self.options and self.options.paid else self.started_at

    def retry_under(self, settings: Settings) -> Retry | None:
        """Its own policy, or else the scheduler's."""
        return (self.options and self.options.retry) or settings.retry

    def ensure_options(self) -> TaskOptions:
        if self.options is None:
            self.options = TaskOptions()
        return self.options

    def ensure_attempt(self) -> AttemptState:
        if self.attempt is None:
            self.attempt = AttemptState()
        return self.attempt

    def subscribers(self) -> list[Subscriber]:
        if self.subscriber is not None:
            return [self.subscriber]
        return list(self.options.sharers or ()) if self.options else []
