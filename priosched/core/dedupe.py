"""Tasks that several callers share through a `dedupe_key`, and the results that `dedupe_ttl` keeps."""

import math
from collections import OrderedDict
from collections.abc import Hashable

from ..policy import Settings
from .effects import EffectSink
from .task import Sharers, Subscriber, Task

MOST_RESULTS = 1024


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
