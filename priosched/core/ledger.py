"""The callers' side of the core: ids, dedupe, deadlines, outcomes, events and counts."""

from collections import deque
from collections.abc import Callable, Container, Hashable, MutableSequence
from typing import Any

from ..errors import mark_final
from ..events import Event
from ..metrics import BATCH, Recorder
from ..policy import Operation, Settings
from .heap import Heap, discard
from .task import DONE, FAILED, Alarm, Caller, Failure, Task

_OUTCOMES = ("", "done", "error", "cancelled")


class Effects:
    """What has been decided, and is to be done once the lock is released."""

    __slots__ = ("copies", "garbage", "handles", "outboxes", "settled")

    def __init__(self) -> None:
        self.settled: list[Any] = []  # callers that somebody watches
        self.handles: list[Any] = []  # of attempts to signal
        self.copies: list[tuple[Any, Operation, object]] = []  # callers who are owed their own copy
        self.outboxes: list[MutableSequence[Event]] = []
        self.garbage: list[object] = []  # perhaps the last references to users' objects


class Ledger:
    def __init__(
        self, settings: Settings, hooked: Container[str], failure: Callable[[BaseException, object], Failure]
    ) -> None:
        self.settings = settings
        self.hooked = hooked  # the events that have a hook
        self._new_failure = failure
        self.effects: Effects | None = None
        self.ids: dict[Hashable, Caller] = {}  # of open callers
        self.shared: dict[Hashable, Task] = {}  # by dedupe_key, while the task has a caller
        self.deadlines = Heap()
        self.scheduled = self.retried = self.deduped = 0
        self.outcomes = [0, 0, 0, 0]  # by status
        self.queue_time, self.run_time, self.total_time = Recorder(), Recorder(), Recorder()

    def later(self) -> Effects:
        if self.effects is None:
            self.effects = Effects()
        return self.effects

    def release(self, thing: object) -> None:
        self.later().garbage.append(thing)

    def failure(self, task: Task, error: BaseException) -> Failure:
        if isinstance(task.fn, Operation) and task.fn.failure_is_final:
            mark_final(error)
        return self._new_failure(error, None if "error" in self.hooked else task.fn)

    def arm(self, subject: Caller | Task, at: float) -> Alarm:
        alarm = Alarm(subject)
        self.deadlines.push(at, 0, alarm)
        return alarm

    def disarm(self, alarm: Alarm | None) -> None:
        if alarm is not None and alarm.subject is not None:
            alarm.subject = None
            self.deadlines.remove(alarm)

    def enrol(self, caller: Caller) -> None:
        """Record an open caller's id and deadline."""
        terms = caller._terms
        if terms is not None:
            if terms.id is not None:
                self.ids[terms.id] = caller
            if terms.timeout is not None:
                terms.alarm = self.arm(caller, terms.born + terms.timeout)

    def settle(
        self, task: Task, caller: Caller, status: int, value: Any, now: float, copy: bool = False
    ) -> None:
        """Give one caller its outcome: a result, a Failure or None. With `copy`, its own copy of a result."""
        if self.hooked:
            self.emit(_OUTCOMES[status], task, now, caller, value.error if status == FAILED else None)
        if copy and status == DONE and isinstance(task.fn, Operation):
            self.later().copies.append((caller, task.fn, value))
        else:
            caller._value = value
            caller._status = status
            if caller._watched:
                self.later().settled.append(caller)
        caller._task = None
        self.outcomes[status] += 1
        if task.caller is caller:
            task.caller = None
        else:
            del (task.more().callers or {})[caller]
        terms = caller._terms
        if terms is None:
            born = task.born
        else:
            born, caller._terms = terms.born, None
            discard(self.ids, terms.id)
            self.disarm(terms.alarm)
            self.release(terms)
        samples = self.total_time.samples
        samples.append(now - born)
        if len(samples) >= BATCH:
            self.total_time.fold()

    def emit(
        self,
        name: str,
        task: Task,
        now: float,
        caller: Caller | None = None,
        error: BaseException | None = None,
        delay: float | None = None,
        worker: str | None = None,
    ) -> None:
        if name not in self.hooked:
            return
        extra = task.more()
        id = caller._terms.id if caller is not None and caller._terms is not None else extra.id
        if extra.events is None:
            extra.events = deque() if extra.dedupe_key is not None else []  # a deque is large
        extra.events.append(
            Event(
                name,
                id,
                task.fn,
                extra.key,
                task.priority,
                task.attempt,
                now,
                error,
                delay,
                task.serial,
                worker,
            )
        )
        self.later().outboxes.append(extra.events)
