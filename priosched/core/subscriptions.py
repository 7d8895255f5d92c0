"""The callers' side of the core: their ids, time limits and outcomes, and the tasks and results they share.

It also keeps the counts for `metrics()`, and makes the hooks' events.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Container, Hashable, Mapping
from types import MappingProxyType
from typing import Any

from ..events import Event
from ..metrics import KeyMetrics, Metrics, Recorder
from ..policy import Operation, Settings
from .effects import EffectSink
from .heap import Deadlines, discard
from .task import DONE, FAILED, OPEN, Sharers, Subscriber, Task

_BATCH = 1024  # how many durations are collected before they are sorted into a histogram
_EVENT_OF_STATUS = ("", "done", "error", "cancelled")
MOST_RESULTS = 1024


class Counters:
    """What a scheduler has done since it was made."""

    def __init__(self) -> None:
        self.scheduled = self.retried = self.deduped = 0
        self.outcomes = [0, 0, 0, 0]  # by the subscriber's status
        self._recorders = queue_time, run_time, total_time = Recorder(), Recorder(), Recorder()
        self.add_queue_time = queue_time.samples.append
        self.add_run_time = run_time.samples.append
        self._run_time, self.total_times = run_time, total_time.samples

    def add_retry(self) -> None:
        self.retried += 1
        if self.retried % _BATCH == 0:
            self.flush()

    def has_run_tasks(self) -> bool:
        return self._run_time.snapshot().count > 0

    def flush(self) -> None:
        """Every attempt leads to an outcome or a retry, so flushing at those bounds all three lists."""
        for recorder in self._recorders:
            recorder.flush()

    def snapshot(self, size: int, pending: int, keys: Mapping[Hashable, KeyMetrics]) -> Metrics:
        _, completed, failed, cancelled = self.outcomes
        queue_time, run_time, total_time = map(Recorder.snapshot, self._recorders)
        counts = self.scheduled, completed, failed, cancelled, self.retried, self.deduped
        return Metrics(size, pending, *counts, queue_time, run_time, total_time, MappingProxyType(keys))


class Subscriptions:
    """Keeps track of the open subscribers, and gives each its outcome exactly once."""

    def __init__(self, sink: EffectSink, deadlines: Deadlines, hooked_events: Container[str]) -> None:
        self._sink = sink
        self._deadlines = deadlines
        self.counters = Counters()
        self._hooked_events = hooked_events
        self.by_id: dict[Hashable, Subscriber] = {}

    def open(self, subscriber: Subscriber) -> None:
        """Record a subscriber's id, and start its `total_timeout`."""
        options = subscriber._options
        if options is not None:
            if options.id is not None:
                self.by_id[options.id] = subscriber
            if options.total_timeout is not None:
                at = options.scheduled_at + options.total_timeout
                options.deadline = self._deadlines.add(subscriber, at)

    def settle(
        self, task: Task, subscriber: Subscriber, status: int, value: Any, now: float, copy: bool = False
    ) -> None:
        """Give one subscriber its outcome.

        `value` is the result, a Failure, or None for a cancel. With `copy`, the result is also somebody
        else's. Copying it is user code, so the future is then settled after the lock is released.
        """
        if self._hooked_events:
            error = value.error if status == FAILED else None
            self.emit(_EVENT_OF_STATUS[status], task, now, subscriber, error)
        if copy and status == DONE and isinstance(task.fn, Operation):
            self._sink.effects().copies.append((subscriber, task.fn, value))
        else:
            subscriber._value = value
            subscriber._status = status
            if subscriber._wakers or subscriber._listeners:
                self._announce(subscriber)
        subscriber._task = None
        if task.subscriber is subscriber:
            task.subscriber = None
        elif task.options and task.options.sharers:
            task.options.sharers.remove(subscriber)
        options = subscriber._options
        if options is None:
            scheduled_at = task.scheduled_at
        else:
            scheduled_at, subscriber._options = options.scheduled_at, None
            discard(self.by_id, options.id)
            self._deadlines.cancel(options.deadline)
            self._sink.drop_after_unlock(options)
        counters = self.counters
        counters.outcomes[status] += 1
        counters.total_times.append(now - scheduled_at)
        if len(counters.total_times) >= _BATCH:
            counters.flush()

    def _announce(self, subscriber: Subscriber) -> None:
        if subscriber._wakers:
            self._sink.to_wake.append(subscriber)
        if subscriber._listeners:
            self._sink.effects().settled.append(subscriber)

    def emit(
        self,
        name: str,
        task: Task,
        now: float,
        subscriber: Subscriber | None = None,
        error: BaseException | None = None,
        delay: float | None = None,
        worker: str | None = None,
    ) -> None:
        """Put an event into the task's outbox, if any hook wants it."""
        if name not in self._hooked_events:
            return
        options = task.ensure_options()
        id = ((subscriber and subscriber._options) or options).id
        if options.outbox is None:
            # A deque is large, so only a task that may have very many subscribers gets one.
            options.outbox = deque() if options.dedupe_key is not None else []
        of_task = task.fn, options.key, task.priority, task.attempts
        options.outbox.append(Event(name, id, *of_task, now, error, delay, task.serial, worker))
        self._sink.effects().outboxes.append(options.outbox)

    def forget_all(self) -> None:
        """Begin a recovery: `recover` is to be called next for every task."""
        self.by_id.clear()
        self.counters.scheduled = sum(self.counters.outcomes)

    def recover(self, task: Task) -> list[Subscriber]:
        """Record a task's open subscribers again, and return them. Finish settling the others."""
        still_open = []
        for subscriber in task.subscribers():
            if subscriber._status == OPEN:
                still_open.append(subscriber)
                subscriber._task = task
                self.counters.scheduled += 1
                self.open(subscriber)
            else:
                subscriber._task = None
                self._announce(subscriber)
        return still_open


class Dedupe:
    """Has the live tasks and the kept results that a new caller can share, by their `dedupe_key`."""

    def __init__(self, settings: Settings, sink: EffectSink) -> None:
        self._settings = settings
        self._sink = sink
        self.tasks: dict[Hashable, Task] = {}  # while they have a subscriber
        self.results: OrderedDict[Hashable, tuple[float, object]] = OrderedDict()  # with when each was kept
        self.next_expiry = math.inf

    def share(self, task: Task, subscribers: list[Subscriber]) -> None:
        """Let later callers join this task."""
        options = task.ensure_options()
        options.sharers, task.subscriber = Sharers(subscribers), None
        if subscribers:
            self.tasks[options.dedupe_key] = task

    def has_result(self, key: Hashable, now: float) -> bool:
        self.trim(now)
        return key in self.results

    def trim(self, now: float) -> None:
        """Drop the oldest results while they have expired, or are too many."""
        while self.results:
            kept_at, _ = next(iter(self.results.values()))
            self.next_expiry = kept_at + self._settings.dedupe_ttl
            if self.next_expiry > now and len(self.results) <= MOST_RESULTS:
                return
            self._sink.drop_after_unlock(self.results.popitem(last=False))
        self.results.clear()  # which frees the table's memory
        self.next_expiry = math.inf
