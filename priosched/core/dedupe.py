"""Tasks that several callers share through a `dedupe_key`, and the results that `dedupe_ttl` keeps."""

import math
from collections import OrderedDict
from collections.abc import Hashable

from ..policy import Settings
from .effects import EffectSink
from .heap import Heap, HeapItem, discard
from .task import Subscriber, Task

MOST_RESULTS = 1024


class Dedupe:
    """Finds the live task or the kept result that a new caller can share."""

    def __init__(self, settings: Settings, sink: EffectSink) -> None:
        self._settings = settings
        self._sink = sink
        self._tasks: dict[Hashable, Task] = {}  # while they have a subscriber
        self._results: OrderedDict[Hashable, tuple[float, object]] = OrderedDict()  # with when each was kept
        self.next_expiry = math.inf

    def live_task(self, key: Hashable) -> Task | None:
        return self._tasks.get(key)

    def share(self, task: Task, subscribers: list[Subscriber]) -> None:
        """Let later callers join this task."""
        options = task.ensure_options()
        options.subscribers, options.priorities = dict.fromkeys(subscribers), None
        task.subscriber = None
        if subscribers:
            self._tasks[options.dedupe_key] = task

    def unshare(self, key: Hashable) -> None:
        discard(self._tasks, key)

    def unshare_all(self) -> None:
        self._tasks.clear()

    def keep(self, key: Hashable, result: object, now: float) -> None:
        self._results[key] = (now, result)
        self.trim(now)

    def has_result(self, key: Hashable, now: float) -> bool:
        if self.next_expiry <= now:
            self.trim(now)
        return key in self._results

    def result(self, key: Hashable) -> object:
        return self._results[key][1]

    def trim(self, now: float) -> None:
        """Drop the oldest results while they have expired, or are too many."""
        while self._results:
            kept_at, _ = next(iter(self._results.values()))
            self.next_expiry = kept_at + self._settings.dedupe_ttl
            if self.next_expiry > now and len(self._results) <= MOST_RESULTS:
                return
            self._sink.drop_after_unlock(self._results.popitem(last=False))
        self._results.clear()  # which frees the table's memory
        self.next_expiry = math.inf


# A shared task has the highest of its subscribers' priorities. The first `reprioritize` builds a heap of
# them, so that each later one finds the highest without a scan. `TaskOptions.subscribers` maps each
# subscriber to its item in that heap.


def add_subscriber(task: Task, subscriber: Subscriber) -> None:
    options = task.ensure_options()
    assert options.subscribers is not None and subscriber._options is not None
    item = None
    if options.priorities is not None:
        options.priorities.push(-subscriber._options.priority, 0, item := HeapItem())
    options.subscribers[subscriber] = item


def remove_subscriber(task: Task, subscriber: Subscriber) -> None:
    options = task.ensure_options()
    assert options.subscribers is not None
    item = options.subscribers.pop(subscriber)
    if options.priorities is not None and item is not None:
        options.priorities.remove(item)


def set_priority(task: Task, subscriber: Subscriber, priority: float) -> float:
    """Change one subscriber's priority, and return the priority that the task is then to have."""
    options = task.options
    if subscriber._options is None or options is None or options.subscribers is None:
        return priority
    subscriber._options.priority = priority
    if options.priorities is None:
        options.priorities = Heap()
        for each in list(options.subscribers):
            add_subscriber(task, each)
    else:
        old_item = options.subscribers[subscriber]
        add_subscriber(task, subscriber)
        assert old_item is not None
        options.priorities.remove(old_item)
    return -options.priorities.entries[0][0]
