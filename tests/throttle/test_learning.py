"""Learned rates and concurrency: the real core on a virtual clock, with the default durations.

Each rule of the controller has a test here, or in the files beside this one, that fails without it.
"""

import itertools
import math
import statistics

import pytest

from priosched import Retry

from ..services import (
    KINDS,
    bucket,
    capped,
    down,
    failing,
    fixed_window,
    flaky,
    limited,
    queueing,
    random_case,
    score,
    sliding_window,
    steady,
)
from ..simulation import Simulation

seeds = pytest.mark.parametrize("seed", range(3))


def run(service, calls, workers=16, seed=0, **options):
    return Simulation(service, workers, seed=seed).add(calls, **options).run()


def test_random_services_lose_nothing_and_take_little_longer_than_they_must():
    scores = [score(random_case(kind, seed), seed) for kind in KINDS for seed in range(3)]
    assert sum(each.lost for each in scores) == 0
    assert statistics.geometric_mean(each.time for each in scores) < 1.12
    assert statistics.mean(each.refused for each in scores) < 0.2


def test_a_healthy_service_is_never_slowed():
    assert run(steady(0.1), 1600).now < 10.4


@seeds
@pytest.mark.parametrize(
    ("limit", "how", "advice", "calls", "least", "most_refusals"),
    [
        pytest.param(lambda: bucket(20, 6), 503, None, 300, 14.7, 80, id="nginx"),
        pytest.param(lambda: bucket(20, 5), 502, None, 500, 24.8, 130, id="a proxy's 502"),
        pytest.param(lambda: bucket(20, 20), 429, float, 200, 9, 60, id="an exact wait"),
        pytest.param(lambda: bucket(1, 100), 429, math.ceil, 300, 200, 40, id="a deep bucket"),
        pytest.param(lambda: bucket(0.9, 1), 429, float, 300, 332, 60, id="no burst at all"),
        pytest.param(lambda: bucket(100, 100), 429, None, 800, 7, 50, id="no advice"),
        pytest.param(lambda: bucket(1 / 25, 2), 503, None, 80, 1950, 250, id="a very low rate"),
        *[
            pytest.param(lambda n=n: sliding_window(n, 1), 429, math.ceil, n * 50, 49, 35, id=f"{n} a second")
            for n in (1, 10, 100)
        ],
        pytest.param(lambda: sliding_window(100, 60), 429, None, 1000, 541, 350, id="a minute's window"),
        pytest.param(lambda: fixed_window(1000, 3600), 429, math.ceil, 2200, 7200, 30, id="an hour's window"),
    ],
)
def test_an_unknown_rate_is_learned(limit, how, advice, calls, least, most_refusals, seed):
    done = run(limited(steady(0.05, seed), limit(), how, advice), calls, seed=seed)
    assert not done.lost
    assert done.refused <= most_refusals
    assert done.now <= 1.3 * least


@seeds
@pytest.mark.parametrize(
    ("how", "wait"), [(429, None), (429, 1), (503, None), (ConnectionRefusedError, None)], ids=str
)
@pytest.mark.parametrize(("most", "latency"), [(2, 10), (4, 1), (25, 0.2)])
def test_a_cap_on_concurrency_is_learned(most, latency, how, wait, seed):
    calls = 100 * most
    done = run(capped(steady(latency, seed), most, how, wait=wait), calls, 64, seed)
    assert not done.lost
    assert done.refused <= 64 + 0.4 * calls
    assert done.now <= (1.7 if wait else 1.2) * calls * latency / most


@seeds
def test_a_cap_that_is_lifted_is_soon_used(seed):
    free = steady(1, seed)
    cap = capped(free, 2, 429)
    assert (
        run(lambda now, number: (cap if now < 60 else free)(now, number), 1400, 32, seed).now < 60 + 40 + 20
    )


@seeds
@pytest.mark.parametrize("how", [TimeoutError, 504])
@pytest.mark.parametrize(("slots", "workers"), [(4, 64), (2, 150)])
def test_time_outs_that_the_keys_own_load_causes_lower_its_concurrency(slots, workers, how, seed):
    done = run(queueing(steady(1, seed), slots, timeout=7, how=how), 1000, workers, seed)
    assert not done.lost
    assert done.refused <= 1.5 * workers
    assert done.now <= 1.25 * 1000 / slots


def test_the_concurrency_grows_again_when_the_queue_has_gone():
    free = steady(1)
    slow = queueing(free, 2, timeout=7)
    assert run(lambda now, number: (slow if now < 50 else free)(now, number), 1400, 32).now < 50 + 40 + 20


@seeds
@pytest.mark.parametrize("how", [429, 503])
def test_a_few_tasks_outside_a_batch_learn_too(how, seed):
    for service in limited(steady(0.02), bucket(5), how), capped(steady(2), 2, how):
        assert not Simulation(service, seed=seed, is_batch=False).add(30).run().lost


@seeds
def test_a_service_that_is_only_a_little_too_slow_loses_nothing(seed):
    """Its 503s are evenly spread, and so look like random ones until a task is about to be lost."""
    assert not run(limited(steady(0.02, seed), bucket(260, 5), 503), 4000, 8, seed).lost


def test_one_stray_refusal_costs_nothing():
    assert run(down(steady(0.05), 1, 1.005, 429), 2000).now < 6.6


def test_the_key_speeds_up_again_when_the_limit_goes():
    free = steady(0.05)
    slow = limited(free, bucket(10, 10), advice=float)
    assert run(lambda now, number: (slow if now < 30 else free)(now, number), 10_000).now < 90


@seeds
def test_a_limit_that_is_lowered_is_followed(seed):
    high, low = (limited(steady(0.2, seed), bucket(rate, 10)) for rate in (50, 5))
    done = run(lambda now, number: (high if now < 30 else low)(now, number), 2000, 32, seed)
    assert done.refused < 200
    assert done.now < 1.25 * 130


@seeds
def test_a_ban_for_going_too_fast_does_not_collapse_the_rate(seed):
    limit, until = bucket(5, 10), 0

    def is_refused(now, number):
        nonlocal until
        if now >= until and limit(now, number):
            until = now + 60
        return now < until

    assert run(failing(steady(0.2, seed), is_refused, 429), 2000, seed=seed).now < 3.2 * 400


@seeds
@pytest.mark.parametrize(
    ("share", "how", "wait", "bound"),
    [(0.1, 429, None, 1.1), (0.3, 529, None, 1.4), (0.5, 529, None, 2.5), (0.05, 429, 1, 2.5)],
)
def test_random_refusals_lose_nothing_and_do_not_collapse_the_rate(share, how, wait, bound, seed):
    done = run(flaky(steady(2, seed), share, how, seed, wait=wait), 3000, 32, seed)
    assert not done.lost
    assert done.now < bound * 3000 * 2 / 32


@seeds
def test_a_limit_is_still_learned_after_a_time_of_random_refusals(seed):
    noisy, slow = flaky(steady(0.5, seed), 0.5, 529, seed), limited(steady(0.5, seed), bucket(2, 2))
    done = run(lambda now, number: (noisy if now < 100 else slow)(now, number), 4000, seed=seed)
    assert sum(each.error is not None for each in done.log if each.time > 130) < 0.3 * (done.now - 130) * 2


@seeds
def test_tasks_are_paced_by_their_cost(seed):
    def cost(number):
        return 20 if number // 200 % 2 else 1

    done = Simulation(limited(steady(0.05, seed), bucket(100, 40, cost)), seed=seed)
    for first in range(0, 1200, 200):
        done.add(200, cost={None: cost(first)})
    assert done.run().now < 1.25 * 126
    assert done.refused < 240


@seeds
@pytest.mark.parametrize("advice", [None, float])
def test_a_task_that_is_only_too_costly_for_the_moment_is_not_lost(advice, seed):
    limit = bucket(2, 40, lambda number: 40 if number % 100 == 50 else 1)
    assert not run(limited(steady(0.05, seed), limit, advice=advice), 1000, seed=seed).lost


@seeds
@pytest.mark.parametrize("service", [lambda: limited(steady(0.4), bucket(0.3)), lambda: capped(steady(2), 4)])
def test_two_clients_on_one_limit_lose_nothing(service, seed):
    assert not Simulation(service(), 8, clients=2, seed=seed).add(600).run().lost


@pytest.mark.parametrize("seed", range(6))
def test_a_client_that_another_starves_keeps_trying_and_loses_nothing(seed):
    done = Simulation(limited(steady(0.4, seed), bucket(0.25)), 6, clients=2, seed=seed).add(500).run()
    times = [
        each.time
        for each in done.log
        if each.number % 2 == min(done.ended_at, key=lambda n: -done.ended_at[n]) % 2
    ]
    assert not done.lost
    assert max(later - earlier for earlier, later in itertools.pairwise(times)) < 65


@seeds
def test_a_limit_with_stated_waits_is_learned_after_a_time_of_random_ones(seed):
    noisy = flaky(steady(0.3, seed), 0.05, 429, seed, wait=1)
    slow = limited(steady(0.3, seed), bucket(2, 2), advice=float)
    done = run(lambda now, number: (noisy if now < 100 else slow)(now, number), 3000, 4, seed)
    assert sum(each.error is not None for each in done.log if each.time > 130) < 0.3 * (done.now - 130) * 2


def test_a_service_that_was_down_from_the_start_teaches_no_rate():
    assert run(down(steady(0.05), end=1.2, how=503), 100).now < 2.5


def test_once_calls_have_timed_out_the_concurrency_falls_when_answers_get_slow_again():
    work = queueing(lambda now, number: (min(4, max(1, now / 100)), None), 8, timeout=20)
    done = run(work, 2500, 250)
    assert not [each for each in done.log if each.error is not None and each.time > 100]


@seeds
def test_a_short_run_loses_little_to_waits_in_whole_seconds(seed):
    service = limited(steady(0.1, seed), sliding_window(10, 1), advice=math.ceil, after=0.002)
    assert run(service, 100, seed=seed).now < 1.33 * 9.1


@pytest.mark.parametrize("after", [0.002, 0.01])
def test_a_dozen_tasks_with_a_short_backoff_seldom_lose_one_before_a_cap_is_learned(after):
    def lost(seed):
        service = capped(steady(0.02, seed), 2, after=after)
        done = Simulation(service, 12, seed=seed, is_batch=False, retry=Retry(base=0.05))
        return len(done.add(60, outstanding=12).run().lost)

    assert sum(map(lost, range(25))) <= 5


def test_rare_random_refusals_with_waits_in_whole_seconds_do_not_collapse_the_rate():
    """Obeying the stated waits alone takes about 70 s in each run."""
    services = (flaky(steady(0.1, seed), 0.05, 429, seed, wait=1) for seed in range(6))
    times = [Simulation(service, seed=seed).add(2000).run().now for seed, service in enumerate(services)]
    assert sum(times) / 6 < 160


@seeds
def test_a_limit_that_falls_to_a_third_is_not_taken_for_random_refusals(seed):
    before, after = bucket(50, 12.5), bucket(15, 3.75)
    service = limited(steady(0.05), lambda now, number: (before if now < 10 else after)(now, number))
    assert Simulation(service, seed=seed).add(2000).run().refused < 180


@seeds
def test_a_dozen_slow_calls_are_not_lost_to_a_cap_before_the_first_has_answered(seed):
    assert not Simulation(capped(steady(30, seed), 4), is_batch=False, seed=seed).add(12).run().lost
