import math

import pytest

from priosched import Limit
from priosched.limits.cost import ONE
from priosched.limits.limiter import Limiter


def starts(limits, costs):
    """When tasks with these costs start, each as early as it may."""
    limiter, times, now = Limiter(limits), [], 0
    for cost in costs:
        now = max(now, limiter.ready_at(cost, False))
        limiter.admit(cost, now)
        limiter.commit(cost, now, now)
        limiter.release()
        times.append(now)
    return times


@pytest.mark.parametrize(
    ("waiting_since", "started_at", "next_at"),
    [(10, 10, 11), (10, 10.0005, 11), (10, 10.5, 11.499)],
    ids=["at once", "after a wake-up", "after a long wait for a thread"],
)
def test_the_bucket_dates_a_start_at_most_a_millisecond_early(waiting_since, started_at, next_at):
    limiter = Limiter((Limit(rate=100, per=100),))
    limiter.admit(ONE, 10)
    assert limiter.ready_at(ONE, False) == math.inf
    limiter.commit(ONE, waiting_since, started_at)
    assert limiter.ready_at(ONE, False) == pytest.approx(next_at, abs=1e-9)


def test_a_task_that_does_not_start_gives_back_the_permit_and_the_place():
    limiter = Limiter((Limit(rate=1, concurrency=1),))
    limiter.admit(ONE, 10)
    limiter.withdraw(ONE)
    assert limiter.ready_at(ONE, False) <= 10


@pytest.mark.parametrize("limit", [Limit(rate=100, per=2, burst=100), Limit(rate=5000, per=3600, burst=100)])
def test_a_burst_does_not_come_on_top_of_the_rate(limit):
    times = starts((limit,), [ONE] * 3 * limit.rate)
    assert all(
        later >= earlier + limit.per for earlier, later in zip(times, times[limit.rate :], strict=False)
    )
    assert times[-1] < 3.03 * limit.per


def test_a_cost_above_the_burst_starts_at_once_and_leaves_a_debt():
    assert starts((Limit(rate=16, burst=2),), [{None: 8}, {None: 0}, ONE]) == [0, 6 / 16, 7 / 16]


def test_a_task_waits_for_the_slowest_of_its_limits():
    limits = (Limit(rate=4), Limit(rate=64, per=8, unit="tokens"))
    assert starts(limits, [{None: 1, "tokens": amount} for amount in (1, 16, 1)]) == [0, 0.25, 2.25]


def test_a_window_keeps_a_bounded_number_of_slices():
    limiter = Limiter((Limit(rate=100_000, burst=10),))
    for n in range(200_000):
        limiter.admit(ONE, n / 100_000)
        limiter.commit(ONE, 0, n / 100_000)
    assert len(limiter.rates[0].slices) <= 202
