"""The snapshot that `metrics()` returns, and the recorder behind its histograms."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from itertools import accumulate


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


_GROWTH = 1.08  # a bucket's middle is within 4% of both its ends
_EDGES = [1e-9 * _GROWTH**n for n in range(540)] + [math.inf]  # each bucket's top, from 1 ns to 30 years


class Recorder:
    """Counts durations in buckets whose widths grow exponentially.

    Append to `samples`, and call `flush` now and then. Sorting a batch and cutting it at the buckets' edges
    costs far less than a logarithm for each sample.
    """

    __slots__ = ("_buckets", "_max", "_sum", "samples")

    def __init__(self) -> None:
        self.samples: list[float] = []
        self._buckets = [0] * len(_EDGES)
        self._sum = 0.0
        self._max = 0.0

    def flush(self) -> None:
        """Move the samples into the buckets."""
        samples = sorted(self.samples)
        self.samples.clear()
        start, count, buckets = 0, len(samples), self._buckets
        while start < count:
            bucket = bisect_left(_EDGES, samples[start])
            end = bisect_right(samples, _EDGES[bucket], start)
            buckets[bucket] += end - start
            start = end
        self._sum += sum(samples)
        self._max = max([self._max, *samples[-1:]])

    def snapshot(self) -> Histogram:
        self.flush()
        ranks = list(accumulate(self._buckets))
        tops = (_EDGES[bisect_left(ranks, ranks[-1] * percent / 100)] for percent in (50, 95, 99))
        p50, p95, p99 = (min(top / math.sqrt(_GROWTH), self._max) for top in tops)
        return Histogram(ranks[-1], self._sum / max(ranks[-1], 1), p50, p95, p99, self._max)
