"""The counts and timings behind `metrics()`."""

from collections.abc import Hashable, Mapping
from types import MappingProxyType

from ..metrics import KeyMetrics, Metrics, Recorder


class Counters:
    """What a scheduler has done since it was made."""

    __slots__ = ("deduped", "outcomes", "queue_time", "retried", "run_time", "scheduled", "total_time")

    def __init__(self) -> None:
        self.scheduled = self.retried = self.deduped = 0
        self.outcomes = [0, 0, 0, 0]  # by the subscriber's status
        self.queue_time, self.run_time, self.total_time = Recorder(), Recorder(), Recorder()

    def snapshot(self, size: int, pending: int, keys: Mapping[Hashable, KeyMetrics]) -> Metrics:
        _, completed, failed, cancelled = self.outcomes
        return Metrics(
            size=size,
            pending=pending,
            scheduled=self.scheduled,
            completed=completed,
            failed=failed,
            cancelled=cancelled,
            retried=self.retried,
            deduped=self.deduped,
            queue_time=self.queue_time.snapshot(),
            run_time=self.run_time.snapshot(),
            total_time=self.total_time.snapshot(),
            keys=MappingProxyType(keys),
        )
