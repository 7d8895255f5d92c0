"""The snapshot that `metrics()` returns, and the recorder behind its histograms."""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import accumulate
from math import inf, sqrt
from typing import Literal, get_args

KeyState = Literal["ready", "limited", "paused", "down"]
KEY_STATES: tuple[KeyState, ...] = get_args(KeyState)  # from the best to the worst

_GROWTH = 1.08  # the ratio of neighbouring edges; it keeps a bucket's middle within 4% of both its edges
_REPORTED_EDGES = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800, inf)
# The upper edge of each bucket, from 1 ns to 30 years.
_EDGES = sorted([*(1e-9 * _GROWTH**n for n in range(540)), *_REPORTED_EDGES])


@dataclass(frozen=True, slots=True)
class Histogram:
    """A summary of durations, in seconds, over a scheduler's whole life.

    The percentiles are accurate to within 5%. The other fields are exact.

    Attributes:
        count: How many durations were recorded.
        mean: The average duration.
        p50: The median duration.
        p95: The 95th percentile.
        p99: The 99th percentile.
        max: The longest duration.
        buckets: For each of a fixed set of durations, how many durations were no longer than it.
    """

    count: int
    mean: float
    p50: float
    p95: float
    p99: float
    max: float
    buckets: Mapping[float, int] = field(default_factory=dict, repr=False, hash=False)


@dataclass(frozen=True, slots=True)
class KeyMetrics:
    """The current state of one key.

    Attributes:
        size: How many tasks are waiting under this key, or under a key inside it.
        pending: How many such tasks are running.
        tokens: How many permits the key could spend now, by the strictest of its rates. Rates with a `unit`
            count only if the key has no others, and what other processes have spent is not counted. It is
            None if the key has no rate limit.
        state: "down" during an outage, "paused" during a pause, "limited" if a task waits for a stated or
            learned limit or for the next probe, and otherwise "ready". A key also has the state of a key that
            it is inside.
        reason: Why its tasks wait, such as "429 rate_limit_exceeded", "connection refused", or the `Limit`
            that binds, as text. It never quotes a URL, a header or a body.
        resumes_in: The seconds until its next task may start, if only the clock decides that.
        learned_rate: The calls a second to which the key has slowed down, after its service refused more.
        learned_concurrency: The same for the number of calls at once.
        gives_up_in: The seconds after which its tasks stop waiting, if the service goes on failing them.

    The last five are None where they do not apply.
    """

    size: int
    pending: int
    tokens: float | None
    state: KeyState = "ready"
    reason: str | None = None
    resumes_in: float | None = None
    learned_rate: float | None = None
    learned_concurrency: int | None = None
    gives_up_in: float | None = None
    # For each rate limit: the cost of a task, the free permits, and the seconds in which one comes back.
    _rates: tuple[tuple[float, float, float], ...] = field(default=(), repr=False, compare=False)

    def describe(self) -> str:
        """Return the state, with its reason and its times, as the log and `Progress` show it."""
        state = "waiting" if self.state == "ready" and self.reason else self.state
        parts = [f"{state} ({self.reason})" if self.reason else state]
        if self.resumes_in is not None and self.resumes_in >= 1:
            parts.append(f"next try in {format_duration(self.resumes_in)}")
        if self.learned_rate is not None:
            parts.append(f"learned {self.learned_rate:,.{2 if self.learned_rate < 10 else 0}f}/s")
        if self.learned_concurrency is not None:
            parts.append(f"learned {self.learned_concurrency:,} at once")
        if self.gives_up_in is not None:
            parts.append(f"gives up in {format_duration(self.gives_up_in)}")
        return ", ".join(parts)

    def least_time_for(self, tasks: float) -> float:
        """Return the seconds that the key's pause and rate limits need, at the least, to start some tasks.

        Args:
            tasks: How many tasks. Each is taken to cost as much as the next one.
        """
        times = ((tasks * cost - free) * interval for cost, free, interval in self._rates)
        return max((self.resumes_in or 0, *times))


def format_duration(seconds: float) -> str:
    days = seconds / 86400
    return f"{days:,.1f} days" if days >= 1 else str(timedelta(seconds=round(seconds)))


@dataclass(frozen=True, slots=True)
class Metrics:
    """A snapshot of a scheduler's counts and timings, as `Scheduler.metrics` returns it.

    A task that several callers share counts once in `size` and `pending`. It counts once for each caller in
    `scheduled`, `completed`, `failed` and `cancelled`.

    Attributes:
        size: How many tasks are waiting, including those that are delayed or in backoff.
        pending: How many tasks are running.
        scheduled: How many calls the scheduler has accepted.
        completed: How many of those calls have succeeded.
        failed: How many of those calls have failed.
        cancelled: How many of those calls were cancelled.
        retried: How many times a task was set to run again. This is the number of "retry" events.
        deduped: How many calls joined an existing task or received a cached result.
        queue_time: For each attempt, the time from when it was due until it started.
        run_time: For each attempt, the time from its start until its function returned.
        total_time: For each call, the time from `schedule` until the outcome.
        keys: The state of each key that is in use. None stands for the tasks with no key, while they have a
            rate limit or something holds them back.
    """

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


class Recorder:
    """Counts durations in buckets whose widths grow exponentially.

    The owner appends durations to `samples`, and calls `flush` from time to time. `flush` sorts the samples
    and splits them at the bucket edges, which is much faster than computing a logarithm for each sample.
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
        p50, p95, p99 = (min(top / sqrt(_GROWTH), self._max) for top in tops)
        buckets = {float(edge): ranks[bisect_left(_EDGES, edge)] for edge in _REPORTED_EDGES}
        return Histogram(ranks[-1], self._sum / max(ranks[-1], 1), p50, p95, p99, self._max, buckets)
