"""Pauses, learned rates and outages: the real core on a virtual clock, with the default durations."""

import itertools
import socket
from collections import Counter

import pytest

from priosched import Retry, RetryAfter

from .simulation import HttpError, Simulation, at_random, bucket, fixed_window, sliding_window


def down(start=0, end=1e9, error=None):
    return lambda now, number: (error or HttpError(502)) if start <= now < end else None


def attempts(run):
    return Counter(number for _, number, _ in run.log)


def gaps(times):
    return [later - earlier for earlier, later in itertools.pairwise(times)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("service", "count", "floor", "most_refusals"),
    [
        pytest.param(lambda: bucket(20, 6, status=503), 300, 14.7, 50, id="nginx"),
        pytest.param(lambda: bucket(200, 6, status=503), 4000, 20, 50, id="nginx, a little too slow for us"),
        pytest.param(lambda: bucket(20, 20, "exact"), 200, 9, 20, id="a bucket with retry-after-ms"),
        pytest.param(lambda: bucket(1, 100, "whole"), 300, 200, 25, id="a deep bucket"),
        pytest.param(lambda: bucket(100, 100), 800, 7, 20, id="a bucket with no advice"),
        *[
            pytest.param(lambda n=n: sliding_window(n, 1, "whole"), n * 50, 49, 25, id=f"{n} a second")
            for n in (1, 10, 100)
        ],
        pytest.param(lambda: sliding_window(100, 60), 1000, 541, 100, id="a minute's window with no advice"),
        pytest.param(lambda: fixed_window(1000, 3600, "whole"), 2200, 7200, 20, id="an hour's window"),
    ],
)
def test_an_unknown_limit_is_learned_and_nothing_is_lost(service, count, floor, most_refusals, seed):
    run = Simulation(service(), count, seed=seed).run()
    assert run.lost == 0
    assert run.refused <= most_refusals
    assert run.now <= 1.4 * floor


def test_one_stray_refusal_is_soon_forgotten():
    refusals = [HttpError(429)]
    assert Simulation(lambda now, number: refusals.pop() if refusals else None, 2000).run().now < 6.3 + 5


def test_the_key_speeds_up_again_when_the_limit_goes():
    limit = bucket(10, 10, "exact")
    assert Simulation(lambda now, number: limit(now, number) if now < 30 else None, 10_000).run().now < 100


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("share", [0.05, 0.2, 0.5])
def test_a_host_that_fails_at_random_is_not_slowed_to_a_crawl(share, seed):
    def time_taken(**settings):
        return Simulation(at_random(share, 503), 2000, latency=0.1, seed=seed, **settings).run().now

    assert time_taken() < (1.5 if share < 0.5 else 4) * time_taken(max_outage=0)


def test_with_no_advice_the_pause_doubles_and_a_task_fails_after_ten_of_them():
    run = Simulation(down(error=HttpError(429)), 1).run()
    expected = [1, 1, 2, 4, 8, 16, 30, 30, 30, 30]  # the first is 0.5 s, but the key has slowed down as well
    assert gaps([at for at, _, _ in run.log])[1:] == pytest.approx(expected[1:], abs=0.05)
    assert run.lost == 1


def test_refusals_of_attempts_that_started_together_make_one_pause():
    run = Simulation(down(end=0.1, error=HttpError(429)), 16).run()
    assert run.log[16][0] == pytest.approx(0.5, abs=0.01)


def test_a_long_pause_is_waited_out_and_logged_once():
    run = Simulation(down(end=1, error=HttpError(429, {"Retry-After": "2400"})), 1000).run()
    assert (run.lost, run.refused) == (0, 16)
    assert run.warnings == ["'k' is throttled, and pauses for 2,400 s; 984 tasks wait"]
    assert run.now < 2420


def test_a_host_that_always_refuses_fails_its_backlog_after_max_pause():
    run = Simulation(down(error=HttpError(429)), 1000).run()
    assert run.lost == 1000
    assert 7200 <= run.now < 7240
    assert isinstance(run.subscribers[-1]._value.error, RetryAfter)
    run.service = down(end=0)
    run.add(1)
    assert run.run().lost == 1000


@pytest.mark.parametrize("error", [HttpError(502), HttpError(503), ConnectionResetError()])
def test_an_outage_costs_a_few_probes_and_no_task(error):
    run = Simulation(down(0.5, 200, error), 800).run()
    probes = [at for at, _, its_error in run.log if its_error and at > 1]
    assert run.lost == 0
    assert 0.4 < min(gaps(probes)) <= max(gaps(probes)) <= 5
    assert next(at for at, _, _ in run.log if at > 200) < 205
    assert [warning.split()[2] for warning in run.warnings] == ["down;", "back"]


@pytest.mark.parametrize("retries", [1, 2])
def test_probes_cost_no_task_that_has_few_retries(retries):
    assert Simulation(down(0.5, 100), 800, retry=Retry(retries)).run().lost == 0


def cold(status=502):
    """A service that fails the first request for each thing."""
    seen = set()
    return lambda now, number: None if number in seen else seen.add(number) or HttpError(status)


@pytest.mark.parametrize("status", [502, 503])
def test_a_service_that_fails_each_first_request_does_not_stay_down(status):
    run = Simulation(cold(status), 300).run()
    assert run.lost == 0
    assert run.now < 60


def test_a_service_that_comes_back_and_fails_each_first_request_does_not_stay_down():
    before, after = down(0.5), cold()
    run = Simulation(lambda now, number: (before if now < 25 else after)(now, number), 800).run()
    assert run.lost == 0
    assert run.now < 300  # the default max_outage


@pytest.mark.parametrize("seed", range(3))
def test_a_probe_does_not_spend_a_last_retry_that_dates_from_before_the_outage(seed):
    outage = down(0.15, 100)
    run = Simulation(
        lambda now, n: HttpError(500) if n < 8 and now < 0.05 else outage(now, n), 800, seed=seed
    )
    for subscriber in run.subscribers[:8]:
        subscriber._task.options.retry = Retry(1)
    assert run.run().lost == 0


def test_a_finished_task_that_had_one_retry_does_not_change_the_probes_of_the_others():
    first, later = cold(500), cold()
    run = Simulation(lambda now, n: first(now, n) if n == 0 else later(now, n) if now > 10 else None, 4000)
    run.subscribers[0]._task.options.retry = Retry(1)
    assert run.run().lost == 0
    assert run.now < 60


@pytest.mark.parametrize("max_outage", [30, 60])
def test_the_last_probe_of_a_short_wait_is_a_second_attempt(max_outage):
    assert Simulation(cold(), 300, max_outage=max_outage).run().lost == 0


def test_a_second_outage_is_waited_out_like_the_first():
    first, second = down(0.5, 20), down(24, 200)
    assert Simulation(lambda *args: first(*args) or second(*args), 2000).run().lost == 0


def test_after_an_outage_the_key_restarts_slowly():
    run = Simulation(down(0.5, 20), 800).run()
    back_at = next(at for at, _, _ in run.log if at > 20)
    assert sum(back_at <= at < back_at + 1 for at, _, _ in run.log) < 12


@pytest.mark.parametrize("status", [502, 503])
def test_broken_tasks_at_the_head_do_not_keep_a_healthy_host_down(status):
    run = Simulation(lambda now, number: HttpError(status) if number < 200 else None, 1000).run()
    assert run.lost == 200
    assert max(attempts(run).values()) <= 4
    assert max(at for at, _, error in run.log if error is None) < 20
    assert run.now < 50


@pytest.mark.parametrize("broken", [500, 600])
def test_a_backlog_that_is_mostly_broken_does_not_keep_a_healthy_host_down(broken):
    run = Simulation(lambda now, number: HttpError(502) if number < broken else None, 1000).run()
    assert run.lost == broken
    assert max(at for at, _, error in run.log if error is None) < 30


def test_tasks_that_always_get_a_503_among_healthy_ones_keep_to_their_retries():
    run = Simulation(lambda now, number: HttpError(503) if number % 10 == 0 else None, 1000).run()
    assert (run.lost, max(attempts(run).values())) == (100, 4)


@pytest.mark.parametrize(
    ("service", "seconds"),
    [(down(0.5), 300), (down(), 30), (down(error=socket.gaierror()), 0)],
    ids=["it has worked", "it has never worked", "its name has never resolved"],
)
def test_a_host_that_is_dead_for_good_is_given_up_and_every_task_has_had_an_attempt(service, seconds):
    run = Simulation(service, 800).run()
    assert seconds <= run.now < seconds + 2
    assert len(attempts(run)) == 800
    assert max(attempts(run).values()) <= 4


@pytest.mark.parametrize(("count", "settings"), [(20, {}), (800, {"max_outage": 0})])
def test_without_a_backlog_or_with_the_rule_off_tasks_fail_by_their_retries(count, settings):
    run = Simulation(down(error=HttpError(503)), count, **settings).run()
    assert (set(attempts(run).values()), run.warnings) == ({4}, [])
    assert run.now < 6


@pytest.mark.parametrize("status", [429, 502])
@pytest.mark.parametrize("retry", [None, Retry(0), Retry(on=KeyError)])
def test_an_error_that_is_not_retried_changes_nothing(status, retry):
    run = Simulation(down(error=HttpError(status)), 800, retry=retry).run()
    assert (len(run.log), run.warnings) == (800, [])
    assert run.now < 1


def test_an_outage_is_tracked_for_the_outermost_key():
    run = Simulation(down(0.5, 20), 800, key=lambda number: ("api", number)).run()
    assert (run.lost, run.warnings[0].split(";")[0]) == (0, "'api' is down")


def test_a_throttled_task_with_no_key_waits_alone_and_one_warning_says_so():
    error = HttpError(429, {"retry-after": "60"})
    run = Simulation(
        lambda now, number: error if number < 2 and now < 1 else None, 100, key=lambda _: None
    ).run()
    assert sum(at > 1 for at, _, _ in run.log) == 2
    assert [("Give its tasks a key" in warning) for warning in run.warnings] == [True]


def test_an_unavailable_task_goes_again_no_sooner_than_retry_after():
    run = Simulation(down(end=1, error=HttpError(522, {"retry-after": "30"})), 1).run()
    assert run.log[1][0] == pytest.approx(30, abs=0.1)


@pytest.mark.parametrize(
    ("service", "state"),
    [
        (down(0.5), "down"),
        (down(error=HttpError(429, {"retry-after": "60"})), "paused"),
        (bucket(5, 5, "exact"), "limited"),
    ],
)
def test_the_state_of_a_key_says_why_its_tasks_wait(service, state):
    run = Simulation(service, 800, key=lambda _: ("api", "inner")).run(until=10.5)
    assert run.core.metrics(run.now).keys["api", "inner"].state == state


@pytest.mark.parametrize(
    "service", [down(0.5, 5), down(end=5, error=HttpError(429, {"retry-after": "7000"}))]
)
def test_resume_ends_the_wait_at_once(service):
    run = Simulation(service, 800).run(until=5)
    run.now = 5
    run.core.ready.resume("k", run.now)
    assert run.run().now < 10


@pytest.mark.parametrize(
    ("count", "error", "seconds"),
    [
        (1, HttpError(429, {"retry-after": "3600"}), 7300),
        (8, HttpError(503, {"retry-after": "120"}), 88 * 120),
        (25, HttpError(429), 400),
    ],
)
def test_tasks_that_are_always_refused_do_not_fail_the_healthy_ones(count, error, seconds):
    run = Simulation(lambda now, number: error if number < count else None, 1000).run()
    assert run.lost == count
    assert max(at for at, _, its_error in run.log if its_error is None) < seconds


def test_time_in_which_nothing_was_tried_does_not_count_towards_max_pause():
    run = Simulation(down(end=7310, error=HttpError(429, {"retry-after": "1"})), 200).run(until=3)
    run.core.pause("k", 7300, run.now)
    assert run.run().lost == 0


def test_attempts_that_take_minutes_to_fail_make_one_outage():
    run = Simulation(down(), 200)
    run.refusal_latency = 600
    assert len(run.run().warnings) == 1


@pytest.mark.parametrize("share", [0.01, 0.05])
def test_refusals_at_random_stop_pausing_the_key(share):
    run = Simulation(at_random(share, 529), 4000).run()
    assert run.lost == 0
    assert run.now < 3 * 12.5
