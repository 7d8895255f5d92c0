"""Tasks that have retries and no key: the real core on a virtual clock, with the default durations."""

import pytest

from priosched import Limit, Retry, RetryAfter

from ..services import broken, bucket, capped, down, failing, limited, steady
from ..simulation import Simulation
from .test_waiting import gaps, run, up

DAY = 86_400


@pytest.mark.parametrize(
    "service",
    [lambda: limited(up(), bucket(20, 5)), lambda: capped(steady(0.2), 4), lambda: down(up(), 0.5, 30, 500)],
    ids=["a rate", "a cap", "an outage"],
)
@pytest.mark.parametrize("is_batch", [False, True])
def test_they_learn_and_wait_as_the_tasks_of_a_key_do(service, is_batch):
    keyed, keyless = (run(service(), 400, key=key, is_batch=is_batch) for key in ("k", None))
    assert not keyless.lost
    assert keyless.refused == keyed.refused


def test_one_warning_says_that_keys_would_keep_services_apart():
    done = run(limited(up(), bucket(20, 5)), 400, key=None)
    assert ["give each service's tasks a key" in warning for warning in done.warnings] == [True]


def test_a_task_with_no_retries_is_not_held():
    done = Simulation(down(up(), end=1, how=429, wait=30)).add(100, None).run(until=2)
    done.add(1, None, retry=Retry(0)).run(until=3)
    assert list(done.ended_at) == [100]


@pytest.mark.parametrize("wait", [None, 3600])
def test_one_is_tried_every_minute_whatever_wait_was_stated(wait):
    done = Simulation(down(up(), how=429, wait=wait), retry=Retry(cap=1000)).add(500, None).run(until=3000)
    assert max(gaps([*(each.time for each in done.log), done.now])) < 60.1


def test_one_is_tried_every_minute_although_attempts_take_long_to_fail():
    done = (
        Simulation(down(up(), how=TimeoutError, after=600), 100, max_outage=DAY)
        .add(500, None)
        .run(until=3000)
    )
    alone = [each.time for each in done.log if each.time > 700]
    assert max(gaps([700, *alone, done.now])) < 60.1


@pytest.mark.parametrize("wait", [None, 30, DAY])
def test_none_fails_without_having_been_tried(wait):
    done = run(down(up(), how=429, wait=wait), 200, key=None, max_pause=100)
    assert len(done.lost) == len(done.attempts) == 200


def test_a_service_that_asks_for_too_long_a_wait_does_not_hold_up_the_other_services():
    done = run(broken(up(), range(100), 429, wait=DAY), 200, key=None)
    assert done.lost == set(range(100))
    assert done.now < 1


def test_a_retry_after_that_one_raises_delays_only_that_task():
    done = run(failing(up(), lambda now, n: n < 20 and now < 1, lambda: RetryAfter(30)), 100, key=None)
    assert {number for number, at in done.ended_at.items() if at > 1} == set(range(20))


def test_they_share_the_default_limit_with_the_tasks_that_have_no_retries():
    done = Simulation(up(), default_limit=(Limit(rate=10),)).add(20, None).add(20, None, retry=Retry(0)).run()
    assert min(gaps([each.time for each in done.log])) > 0.09
    assert [each.number for each in done.log] == list(range(40))


def test_resume_ends_their_pause():
    done = Simulation(down(up(), end=1, how=429, wait=50)).add(100, None).run(until=2)
    done.core.ready.resume(None, done.now)
    assert len(done.run(until=10).ended_at) >= 80
