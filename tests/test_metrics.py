import dataclasses
import math
import random
import time

import pytest

from priosched import KeyMetrics, Limit, Retry
from priosched.metrics import Recorder

from .support import Flaky, fail


@pytest.mark.parametrize("seed", range(5))
def test_percentiles_are_within_five_percent(seed):
    rng, recorder = random.Random(seed), Recorder()
    values = [rng.lognormvariate(-4, seed) for _ in range(20_000)] + [0.0]
    for value in values:
        recorder.samples.append(value)
        if len(recorder.samples) >= 1000:
            recorder.flush()
    seen, exact = recorder.snapshot(), sorted(values)
    assert (seen.count, seen.max, seen.mean) == (
        len(values),
        exact[-1],
        pytest.approx(sum(values) / len(values)),
    )
    for got, share in ((seen.p50, 0.5), (seen.p95, 0.95), (seen.p99, 0.99)):
        assert got == pytest.approx(exact[math.ceil(len(exact) * share) - 1], rel=0.05)


def test_outcomes_count_callers_and_sizes_count_tasks(blocked, gate):
    sched = blocked(limits={"k": Limit(rate=1, per=100, burst=2)})
    shared = [sched.schedule(time.sleep, args=(0.02,), dedupe_key=1, key="k") for _ in range(3)]
    sched.schedule(Flaky(OSError()), retry=Retry(base=0))
    failed = sched.submit(fail, KeyError())
    shared[0].cancel()
    before = sched.metrics()
    assert (before.size, before.pending, before.keys) == (3, 1, {"k": KeyMetrics(1, 0, 2)})
    gate.open()
    sched.join()
    assert failed.exception()
    m = sched.metrics()
    assert (m.scheduled, m.completed, m.failed, m.cancelled, m.retried, m.deduped) == (6, 4, 1, 1, 1, 2)
    assert (m.queue_time.count, m.run_time.count, m.total_time.count) == (5, 5, 6)
    assert m.total_time.max >= m.run_time.max >= 0.02 and m.queue_time.max >= 0.02
    assert 1 <= m.keys["k"].tokens < 2 and before.size == 3
    with pytest.raises(dataclasses.FrozenInstanceError):
        m.size = 1
    with pytest.raises(TypeError):
        m.keys["other"] = None


def test_histograms_keep_a_bounded_number_of_samples(make):
    sched = make(2)
    list(sched.map(abs, range(5000)))
    assert all(len(recorder.samples) < 1100 for recorder in sched._pool._dispatcher._counters._recorders)
