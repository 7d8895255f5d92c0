"""The counts and timings behind `metrics()`."""

from collections.abc import Hashable, Mapping
from types import MappingProxyType

from ..metrics import KeyMetrics, Metrics, Recorder

_BATCH = 1024


class Counters:
    """What a scheduler has done since it was made."""

    def __init__(self) -> None:
        self.scheduled = self.retried = self.deduped = 0
        self._outcomes = [0, 0, 0, 0]  # by the subscriber's status
        self._recorders = self._queue_time, self._run_time, self._total_time = (
            Recorder(),
            Recorder(),
            Recorder(),
        )
        self.add_queue_time = self._queue_time.samples.append
        self.add_run_time = self._run_time.samples.append
        self._total_times = self._total_time.samples

    def add_outcome(self, status: int, total_time: float) -> None:
        self._outcomes[status] += 1
        samples = self._total_times
        samples.append(total_time)
        if len(samples) >= _BATCH:
            self._flush()

    def add_retry(self) -> None:
        self.retried += 1
        if self.retried % _BATCH == 0:
            self._flush()

    def has_run_tasks(self) -> bool:
        return self._run_time.snapshot().count > 0

    def count_outcomes(self) -> int:
        return sum(self._outcomes)

    def _flush(self) -> None:
        """Every attempt leads to an outcome or a retry, so flushing at those bounds all three lists."""
        for recorder in self._recorders:
            recorder.flush()

    def snapshot(self, size: int, pending: int, keys: Mapping[Hashable, KeyMetrics]) -> Metrics:
        _, completed, failed, cancelled = self._outcomes
        return Metrics(
            size=size,
            pending=pending,
            scheduled=self.scheduled,
            completed=completed,
            failed=failed,
            cancelled=cancelled,
            retried=self.retried,
            deduped=self.deduped,
            queue_time=self._queue_time.snapshot(),
            run_time=self._run_time.snapshot(),
            total_time=self._total_time.snapshot(),
            keys=MappingProxyType(keys),
        )
