"""What `metrics()` and the log say about a wait: the real core on a virtual clock."""

import math

import pytest

from priosched import Limit

from ..services import broken, bucket, capped, down, limited, steady
from ..simulation import Simulation
from .test_waiting import run, up


def state_at(seconds, service, calls=1000, key="k", **settings):
    done = Simulation(service, is_batch=False, **settings).add(calls, key).run(until=seconds)
    return done.core.metrics(done.now).keys[key]


def test_a_healthy_key_has_nothing_to_explain():
    its = state_at(1, up())
    assert {its.reason, its.resumes_in, its.learned_rate, its.learned_concurrency, its.gives_up_in} == {None}


@pytest.mark.parametrize("key", ["k", None])
def test_a_pause_has_its_reason_and_its_end(key):
    its = state_at(10, down(up(), how=429, wait=40), key=key)
    assert (its.state, its.reason, round(its.resumes_in)) == ("paused", "429", 30)


def test_an_outage_has_its_reason_and_its_deadline():
    its = state_at(101, down(up(), 1, how=ConnectionRefusedError), calls=2000)
    assert (its.state, its.reason, round(its.gives_up_in)) == ("down", "connection refused", 3500)


def test_the_learned_rate_is_shown():
    assert state_at(30, limited(up(), bucket(20, 5))).learned_rate == pytest.approx(20, rel=0.25)


def test_the_learned_concurrency_is_shown():
    assert state_at(20, capped(steady(0.2), 4, 429)).learned_concurrency in (4, 5)


def test_the_limit_that_binds_is_the_reason():
    its = state_at(100, up(), limits={"k": (Limit(rate=50), Limit(rate=10, per=3600, burst=10))})
    assert (its.reason, round(its.resumes_in)) == ("Limit(rate=10, per=3600, burst=10)", 3500)


def test_a_full_cap_has_no_time_at_which_it_ends():
    its = state_at(1, steady(100), limits={"k": (Limit(concurrency=2),)})
    assert (its.reason, its.resumes_in) == ("Limit(concurrency=2)", None)


def test_an_inner_key_has_the_reason_of_the_key_that_holds_it():
    its = state_at(1, up(), key=("k", "inner"), limits={"k": (Limit(rate=1, per=60),)})
    assert its.reason == "Limit(rate=1, per=60)"


def test_a_long_pause_is_logged_at_once_and_again_at_growing_intervals():
    warnings = run(down(up(), end=1, how=429, wait=1800), 1000).warnings
    assert warnings[:2] == [
        "'k' is paused (429), next try in 0:30:00, gives up in 2:00:00; 985 tasks wait",
        "'k' is paused (429), next try in 0:29:30, gives up in 1:59:30; 1,000 tasks wait",
    ]
    assert [each.split()[7] for each in warnings[2:]] == ["0:28:00,", "0:23:30,", "0:10:00,"]


@pytest.mark.parametrize(("seconds", "count"), [(6, 0), (20, 1)])
def test_refusals_that_state_no_wait_are_logged_after_ten_seconds(seconds, count):
    assert len(run(down(up(), 1, 1 + seconds, 429), 1000).warnings) == count


def test_a_key_that_goes_at_its_learned_rate_is_not_logged():
    assert run(limited(up(), bucket(20, 5)), 2000).warnings == []


def test_a_lone_task_that_is_told_to_wait_is_logged_once_the_others_are_done():
    done = Simulation(broken(up(), {0}, 429, wait=600), is_batch=False).add(1000).run(until=20)
    assert [each[:35] for each in done.warnings] == ["'k' is waiting (429), next try in 0"]


@pytest.mark.parametrize(("per", "count"), [(50, 0), (70, 1)])
def test_the_users_own_limit_is_logged_once_if_its_next_permit_is_over_a_minute_away(per, count):
    assert len(run(up(), 10, limits={"k": (Limit(rate=1, per=per),)}).warnings) == count


def test_a_pause_of_the_whole_scheduler_holds_each_key():
    done = Simulation(up()).add(100).run(until=0.1)
    done.core.pause(None, 3600, done.now)
    assert done.core.metrics(done.now).keys["k"].least_time_for(1) == pytest.approx(3600)


def test_a_far_off_delay_counts_towards_the_time_left():
    done = Simulation(up()).add(3, delay=3600).run(until=1)
    assert done.core.metrics(done.now).keys["k"].describe() == "waiting (a delay), next try in 0:59:59"


def test_a_limit_on_tokens_counts_towards_the_time_left():
    limits = {"k": (Limit(rate=6000, per=60, burst=6000, unit="tokens"),)}
    done = Simulation(up(), limits=limits).add(1000, cost={None: 1, "tokens": 100}).run(until=0.01)
    assert done.core.metrics(done.now).keys["k"].least_time_for(984) == pytest.approx(940, abs=1)


def test_the_default_limit_of_an_outer_key_does_not_count_for_the_keys_inside_it():
    done = Simulation(up(), default_limit=(Limit(rate=1),)).add(1000, lambda n: ("k", n % 100)).run(until=1)
    assert done.core.metrics(done.now).keys["k"].least_time_for(900) == 0


def test_a_key_that_is_forgotten_is_no_longer_watched():
    done = Simulation(down(up()), max_outage=20).add(5).run().after(1000, int).run()
    assert done.core.next_wakeup(done.now) == math.inf
