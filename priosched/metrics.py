"""The snapshot that `metrics()` returns, and the recorder behind its histograms."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Histogram:
    """Durations in seconds. The percentiles are within 5%; the rest is exact."""

    count: int
    mean: float
    p50: float
    p95: float
    p99: float
    max: float


@dataclass(frozen=True, slots=True)
class KeyMetrics:
    size: int
    pending: int
    tokens: float | None  # None for a key with no rate


@dataclass(frozen=True, slots=True)
class Metrics:
    size: int
    pending: int
    scheduled: int
    completed: int
    failed: int
    cancelled: int
    retried: int
    deduped: int
    queue_time: Histogram
    run_time: Histogram
    total_time: Histogram
    keys: Mapping[Hashable, KeyMetrics]


BATCH = 512
_GROWTH = 1.08  # a bucket's middle is within 4% of both its ends
_SHORTEST = 1e-9


class Recorder:
    """Append durations to `samples`, and `fold` them into buckets when there are `BATCH`.

    Sorting a batch and cutting it at the buckets' edges costs far less than a logarithm a sample.
    """

    def __init__(self) -> None:
        self.samples: list[float] = []
        self._buckets: Counter[int] = Counter()
        self._sum = 0.0
        self._max = 0.0

    def fold(self) -> None:
        samples, self.samples = sorted(self.samples), []
        start = 0
        while start < len(samples):
            bucket = math.ceil(math.log(max(samples[start], _SHORTEST), _GROWTH))
            end = bisect_right(samples, _GROWTH**bucket, start + 1)
            self._buckets[bucket] += end - start
            self._max = max(self._max, samples[end - 1])
            start = end
        self._sum += sum(samples)

    def snapshot(self) -> Histogram:
        self.fold()
        count = self._buckets.total()
        p50, p95, p99 = (self._at_rank(count * percent / 100) for percent in (50, 95, 99))
        return Histogram(count, self._sum / max(count, 1), p50, p95, p99, self._max)

    def _at_rank(self, rank: float) -> float:
        for bucket in sorted(self._buckets):
            rank -= self._buckets[bucket]
            if rank <= 0:
                return min(math.pow(_GROWTH, bucket - 0.5), self._max)
        return 0.0
