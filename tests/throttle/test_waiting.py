"""Blame, stated waits and outages: the real core on a virtual clock, with the default durations."""

import itertools
import math
import socket
from collections import Counter
from concurrent.futures import CancelledError

import pytest

from priosched import Requeue, Retry, RetryAfter

from ..services import HttpError, broken, bucket, capped, down, failing, flaky, limited, steady
from ..simulation import Simulation

seeds = pytest.mark.parametrize("seed", range(3))


def run(service, calls, outstanding=None, key="k", **settings):
    """A plain scheduler, unless `is_batch` is given."""
    return (
        Simulation(service, **{"is_batch": False, **settings}).add(calls, key, outstanding=outstanding).run()
    )


def up():
    return steady(0.05)


def gaps(times):
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def last_success(done):
    return max(each.time for each in done.log if each.error is None)


# Refusals


def test_with_no_advice_a_lone_task_backs_off_and_fails_at_its_eleventh_refusal():
    done = run(down(up(), how=429), 1, retry=Retry(jitter=0))
    assert gaps([each.time for each in done.log]) == pytest.approx(
        [0.5, 1, 2, 4, 8, 16, 30, 30, 30, 30], abs=0.1
    )


def test_a_few_calls_to_a_mock_that_always_refuses_soon_end():
    done = run(down(up(), how=429, wait=0.01), 3)
    assert set(done.attempts.values()) == {11}
    assert done.now < 60


def test_a_long_wait_that_two_tasks_are_given_holds_the_key():
    done = run(down(up(), end=1, how=429, wait=2400), 1000)
    assert (len(done.lost), done.refused) == (0, 17)
    assert done.now < 2420


def test_a_short_wait_holds_the_key_at_once():
    done = run(down(up(), 1, 1.06, 429, wait=3), 100, workers=1)
    assert max(gaps([each.time for each in done.log])) >= 3


def test_a_long_wait_that_one_task_is_given_holds_only_that_task():
    done = run(failing(up(), lambda now, number: number == 50 and now < 60, 429, wait=60), 1000)
    assert sorted(done.ended_at.values())[-2] < 4
    assert 60 < done.ended_at[50] < 61


def test_a_wait_beyond_max_pause_fails_only_the_task_that_got_it():
    done = run(broken(up(), {50}, 429, wait=86400), 1000)
    assert (done.lost, done.attempts[50]) == ({50}, 1)


@pytest.mark.parametrize("wait", [None, 1, 30])
def test_tasks_that_are_refused_while_others_succeed_hardly_hold_those_up(wait):
    bad = set(range(5, 500, 99))
    done = run(broken(steady(0.3), bad, 429, wait=wait), 3000)
    assert done.lost == bad
    assert last_success(done) < 56.3 + (20 if wait == 1 else 2)
    assert done.now < 350


@pytest.mark.parametrize("wait", [None, 1])
def test_a_run_of_tasks_that_are_always_refused_does_not_fail_the_healthy_ones(wait):
    done = run(broken(up(), range(25), 429, wait=wait), 1000)
    assert done.lost == set(range(25))
    assert last_success(done) < 180


@seeds
def test_a_task_that_is_always_refused_ends_under_a_real_limit_too(seed):
    done = run(broken(limited(up(), bucket(20, 5)), {30}, 429), 1000, seed=seed)
    assert done.lost == {30}
    assert done.now < 300


def test_the_last_task_waits_for_a_quota_that_is_known_to_come_back():
    service = failing(up(), lambda now, _: 0.2 < now < 1 or 5 < now < 1000, 429)
    assert not run(service, 200, outstanding=1).lost


def test_a_host_that_always_refuses_fails_its_backlog_after_max_pause_and_later_tasks_start_afresh():
    done = run(down(up(), end=8000, how=429), 1000)
    assert len(done.lost) == 1000
    assert 7200 <= done.now < 7240
    error = done.subscribers[-1]._value.error
    assert isinstance(error, RetryAfter) and str(error).endswith(" s (429)")
    done.now = 8000
    assert len(done.add(1).run().lost) == 1000


@pytest.mark.parametrize("wait", [600, 3600, 7000])
@pytest.mark.parametrize("states_reset", [False, True])
def test_long_waits_end_at_the_first_refusal_after_max_pause(wait, states_reset):
    reset = {"x-ratelimit-remaining": "0", "x-ratelimit-reset": str(wait)}
    headers = reset if states_reset else {"retry-after": str(wait)}
    done = run(lambda *_: (0.02, HttpError(429, headers)), 1000)
    assert len(done.lost) == 1000
    assert 7200 <= done.now < 7200 + wait + 60


def used_up(reset_in):
    return HttpError(429, {"x-ratelimit-remaining": "0", "x-ratelimit-reset": str(reset_in)})


USED_UP = used_up(900)


@pytest.mark.parametrize("priority", [0, 10])
def test_one_task_that_is_always_told_of_a_used_up_quota_fails_alone(priority):
    done = Simulation(lambda now, number: (0.02, None if number else USED_UP), workers=1)
    assert done.add(1, priority=priority).add(200).run().lost == {0}


@pytest.mark.parametrize(("broken", "back_at"), [(1, 2699), (2, 0)])
def test_that_holds_for_two_such_tasks_and_after_the_quota_was_really_used_up(broken, back_at):
    def service(now, number):
        return 0.02, USED_UP if number < broken or now < back_at else None

    assert Simulation(service, workers=broken).add(200).run().lost == set(range(broken))


@pytest.mark.parametrize(("broken", "workers"), [(2, 1), (2, 2), (4, 4), (20, 16)])
@pytest.mark.parametrize("reset", ["60", "900", "3600"])
def test_that_holds_for_several_urgent_tasks(broken, workers, reset):
    done = Simulation(
        lambda now, number: (0.02, used_up(reset) if number < broken else None), workers=workers
    )
    assert done.add(broken, priority=10).add(200).run().lost == set(range(broken))


@pytest.mark.parametrize("workers", [1, 16])
def test_a_backlog_waits_for_a_quota_whose_reset_is_put_off_again_and_again(workers):
    done = Simulation(lambda now, _: (0.02, used_up(60) if now < 7000 else None), workers=workers)
    assert not done.add(200).run().lost


def test_a_call_that_takes_days_does_not_make_that_wait_endless():
    done = Simulation(lambda now, number: (0.02, used_up(60)) if number else (200_000, None), workers=16)
    assert len(done.add(200).run(until=6 * 3600).ended_at) == 199


def test_tasks_that_others_have_passed_by_do_not_keep_waiting_for_a_used_up_quota():
    done = Simulation(lambda now, number: (0.02, used_up(60) if number < 100 else None), workers=16).add(100)
    for step in range(1, 20):
        done.run(until=600 * step).add(1, priority=10)
    assert done.run().lost == set(range(100))
    assert max(done.attempts.values()) < 22


def test_urgent_tasks_go_first_when_a_small_quota_is_reset_on_time():
    def service(now, _):
        calls[now // 60] += 1
        return (0.2, None) if calls[now // 60] <= 3 else (0.02, used_up(math.ceil(60 - now % 60)))

    calls = Counter()
    done = Simulation(service, workers=16).add(100, priority=10).add(200).run()
    assert max(done.ended_at[number] for number in range(100)) < 46 * 60  # the quota needs 33 minutes


def test_such_a_task_holds_up_its_equals_for_only_two_resets():
    done = Simulation(lambda now, number: (0.02, None if number else USED_UP), workers=1).add(200).run()
    assert min(done.ended_at.values()) < 2000


def test_a_reset_beyond_max_pause_keeps_later_tasks_from_being_sent():
    done = Simulation(lambda *_: (0.02, USED_UP), workers=2, max_pause=0).add(2).run()
    assert len(done.add(5).run().log) == 2


def test_time_in_which_nothing_was_tried_does_not_count_towards_max_pause():
    done = Simulation(down(up(), end=7310, how=429, wait=1)).add(200).run(until=3)
    done.core.pause("k", 7300, done.now)
    assert not done.run().lost


# Broken tasks


@seeds
@pytest.mark.parametrize("how", [500, 502, 503])
@pytest.mark.parametrize("count", [15, 200, 600])
def test_broken_tasks_at_the_head_do_not_hold_up_the_healthy_ones(count, how, seed):
    done = run(broken(steady(0.3, seed), range(count), how), 3000, seed=seed)
    assert done.lost == set(range(count))
    assert last_success(done) < 1.2 * 56.3


@seeds
def test_a_batch_does_not_wait_for_jobs_that_the_others_have_passed_by(seed):
    assert (
        run(broken(steady(0.005, seed), range(15), after=0.002), 80, workers=2, is_batch=True, seed=seed).now
        < 10
    )


@pytest.mark.parametrize("how", [500, 503])
def test_tasks_that_fail_while_others_succeed_spend_their_own_retries(how):
    done = run(broken(up(), range(0, 1000, 20), how), 1000)
    assert {done.attempts[number] for number in done.lost} == {4}


@seeds
def test_broken_tasks_do_not_collapse_the_rate_of_a_service_that_throttles_with_the_same_status(seed):
    done = run(
        broken(limited(steady(1, seed), bucket(6, 10), 502), range(250, 290)), 1000, workers=64, seed=seed
    )
    assert done.lost == set(range(250, 290))
    assert last_success(done) < 1.6 * 160


def test_one_failure_does_not_change_the_order_of_the_tasks():
    done = run(failing(up(), lambda now, number: number == 10 and now < 0.9, 502), 100, workers=1)
    assert list(done.attempts) == list(range(100))


def test_a_sample_is_never_less_urgent_than_the_task_whose_place_it_takes():
    done = Simulation(flaky(up(), 0.15, 502), workers=1).add(300, priority=1).add(300).run()
    assert list(done.attempts).index(min(range(300, 600), key=list(done.attempts).index)) >= 300


@pytest.mark.parametrize("how", [429, 502])
@pytest.mark.parametrize("retry", [None, Retry(0), Retry(on=KeyError)])
def test_an_error_that_is_not_retried_changes_nothing(how, retry):
    done = run(down(up(), how=how), 800, retry=retry)
    assert (len(done.log), done.warnings) == (800, [])
    assert done.now < 1.5


def test_an_unavailable_task_goes_again_no_sooner_than_retry_after():
    assert run(down(up(), end=1, how=522, wait=30), 1).log[1].time == pytest.approx(30, abs=0.1)


# Outages


@pytest.mark.parametrize("how", [500, 502, 503, ConnectionRefusedError, ConnectionResetError])
def test_an_outage_costs_a_few_probes_and_no_task(how):
    done = run(down(up(), 0.5, 200, how), 800)
    assert not done.lost
    assert max(gaps([each.time for each in done.log])) <= 6.1
    assert done.refused < 90
    assert done.now < 200 + 7 + 2
    assert [warning.split()[2] for warning in done.warnings] == ["down"] * 3 + ["back"]


@pytest.mark.parametrize("how", [500, 502])
@pytest.mark.parametrize("retries", [1, 2])
def test_probes_spend_no_tasks_last_retry(retries, how):
    assert not run(down(up(), 0.5, 1500, how), 500, retry=Retry(retries)).lost


def test_a_failure_that_may_have_had_its_effect_always_spends_a_retry():
    assert max(run(down(up(), 0.5, how=500), 200, is_batch=True).attempts.values()) <= 4


def test_an_outage_does_not_lower_a_rate_that_was_learned_before_it():
    done = run(down(limited(up(), bucket(10, 10)), 30, 330), 1000)
    assert done.now < 300 + 1.1 * 100


def test_a_second_outage_is_waited_out_like_the_first():
    assert not run(down(down(up(), 0.5, 20), 24, 200), 2000).lost


def test_attempts_that_take_minutes_to_fail_make_one_outage():
    done = Simulation(down(up(), 0.1, after=100), is_batch=False).add(400).run(until=1000)
    assert done.core.keys.find("k").controller.outage.began_at < 101


@pytest.mark.parametrize("how", [502, 503])
def test_a_service_that_fails_each_first_request_does_not_stay_down(how):
    seen = set()
    done = run(failing(up(), lambda _, number: number not in seen and not seen.add(number), how), 300)
    assert not done.lost
    assert done.now < 60


@pytest.mark.parametrize(
    ("service", "calls", "settings", "seconds"),
    [
        pytest.param(down(up(), 0.5), 2000, {}, 3600, id="a large backlog"),
        pytest.param(down(up(), 0.01), 116, {}, 600, id="100 tasks at stake"),
        pytest.param(down(up()), 800, {}, 120, id="it has never worked"),
        pytest.param(down(up(), 0.01), 30, {"is_batch": True}, 60, id="a small batch"),
        pytest.param(down(up(), 0.01), 20, {"max_outage": 500}, 500, id="max_outage"),
    ],
)
def test_a_dead_host_is_waited_for_by_the_tasks_at_stake_and_then_each_task_is_tried(
    service, calls, settings, seconds
):
    done = run(service, calls, **settings)
    assert seconds <= done.now < seconds + 15
    assert len(done.attempts) == calls
    assert sum(each.time > seconds + 0.6 for each in done.log) <= calls


@pytest.mark.parametrize(
    ("how", "calls", "settings"),
    [(503, 20, {}), (503, 20, {"is_batch": True}), (502, 800, {"max_outage": 0}), (socket.gaierror, 800, {})],
)
def test_with_no_wait_each_task_gets_its_own_retries(how, calls, settings):
    done = run(down(up(), how=how), calls, **settings)
    assert (set(done.attempts.values()), done.warnings) == ({4}, [])
    assert done.now < 8


def test_a_backlog_that_arrives_during_an_outage_waits_for_it():
    done = Simulation(down(up(), end=240, how=ConnectionRefusedError), is_batch=False)
    for second in range(200):
        done.after(second, done.add, 2)
    done.after(200, done.add, 300).run()
    assert not {number for number in done.lost if number >= 400}


@pytest.mark.parametrize("how", [500, 502, ConnectionRefusedError])
def test_a_paginated_export_survives_a_restart(how):
    assert not run(down(up(), 1, 41, how), 100, outstanding=1, is_batch=True).lost


def test_an_untried_urgent_task_is_the_next_probe():
    done = Simulation(down(up(), 0.5, 100)).add(800).run(until=50)
    earlier = len(done.log)
    assert done.add(1, priority=5).run().log[earlier].number == 800


def test_an_urgent_task_that_has_failed_is_not_every_probe():
    done = Simulation(down(up(), 0.5, 100, 500)).add(800).run(until=50)
    assert not done.add(1, priority=5).run().lost


@pytest.mark.parametrize(
    ("service", "state"),
    [
        (down(up(), 0.5), "down"),
        (down(up(), how=429, wait=60), "paused"),
        (limited(up(), bucket(5, 5), advice=float), "limited"),
    ],
)
def test_the_state_of_a_key_says_why_its_tasks_wait(service, state):
    done = Simulation(service).add(800, key=("api", "inner")).run(until=10.5)
    assert done.core.metrics(done.now).keys["api", "inner"].state == state


@pytest.mark.parametrize("service", [down(up(), 0.5, 25), down(up(), end=25, how=429, wait=7000)])
def test_resume_ends_the_wait_at_once(service):
    done = Simulation(service).add(800).run(until=25)
    done.core.ready.resume("k", done.now)
    assert done.run().now < 28.5


def test_the_warning_of_an_outage_gives_its_reason():
    done = run(lambda now, number: (0.01, HttpError(502)), 100)
    assert "(502)" in done.warnings[0]


def test_a_broken_task_ends_although_the_service_sheds_load_with_the_same_status():
    service = broken(capped(steady(0.5), 4), {100})
    done = run(service, 2000)
    assert done.lost == {100}
    assert done.attempts[100] < 30
    assert done.now < 1.2 * 250


def test_a_backlog_does_not_wait_for_an_outage_that_only_its_broken_tasks_show():
    done = run(broken(steady(0.001), range(16), after=0.001), 100, is_batch=True)
    assert len(done.lost) == 16
    assert done.now < 30


def test_no_task_of_a_backlog_is_given_up_while_load_explains_its_refusals():
    """Nothing shows that refusals pass, since only a task's first attempt is ever accepted at first."""
    seen, limit = set(), bucket(0.1)

    def is_refused(now, number):
        is_retry = number in seen
        seen.add(number)
        return (is_retry and now < 600) or limit(now, number) > 0

    assert not run(failing(up(), is_refused, 429, wait=1), 200).lost


def test_a_stop_that_outlasts_its_outage_does_not_hold_the_last_retries_for_ever():
    def service(now, number):
        if now > 2:
            return 0.01, None
        return {0: (1.5, None), 1: (1.7, HttpError(429))}.get(number, (0.01, HttpError(500)))

    done = Simulation(service, retry=Retry(1)).add(2).after(0.1, lambda: done.add(8))
    assert done.run(until=100).now < 100


def test_a_last_retry_is_not_held_for_ever_by_an_endless_max_outage():
    assert run(down(up(), end=3, how=500), 1, retry=Retry(2), max_outage=1e12).now < 3700


def test_very_many_keys_may_put_their_probes_off_at_once():
    done = Simulation(down(up(), how=500), retry=Retry(2), max_outage=30).add(1500, key=str).run(until=10)
    done.core.pause(None, 2, done.now)
    assert len(done.run().lost) == 1500


def test_a_task_that_has_moved_to_no_key_obeys_a_stated_wait():
    errors = [None, HttpError(429, {"retry-after": "1"}), Requeue(None)]
    assert run(lambda now, number: (0.01, errors.pop()), 1).now > 1


def test_the_last_task_is_waited_for_as_long_as_the_key_has_had_to_wait_before():
    service = failing(up(), lambda now, number: now < (700 if number == 0 else 300), 429)
    assert not run(service, 200).lost


def test_a_probe_that_is_cut_short_does_not_end_the_stop():
    service = down(down(up(), 3, 10, CancelledError), 0, 3)
    done = Simulation(service).add(1000).run(until=10)
    assert sum(each.time > 3 for each in done.log) < 10
