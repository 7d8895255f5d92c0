"""Limits, pauses and live settings on real threads. The model test has the exact instants."""

import time

import pytest

from priosched import Limit, Retry, RetryAfter

from ..support import PATIENCE, Flaky, Gate, fail, until, workers_of

HOURLY = Limit(rate=1, per=3600)


def test_a_rate_spaces_starts_after_the_burst(make):
    sched, began = make(8, limits={"k": Limit(rate=50, burst=3)}), time.monotonic()
    futures = [sched.schedule(time.monotonic, key="k") for _ in range(10)]
    for n, at in enumerate(sorted(future.result() for future in futures), 1):
        assert n <= 3 + (at - began) * 50


@pytest.mark.parametrize("how", ["throttled", "full", "paused"])
def test_a_key_that_cannot_start_holds_no_worker_and_delays_no_other(make, gate, how):
    sched = make(2, limits={"throttled": HOURLY, "full": Limit(concurrency=1)})
    sched.pause(key="paused")
    sched.schedule(gate, key=how)
    stuck = [sched.schedule(int, 100, key=how) for _ in range(5)]
    assert sched.schedule(str, -1, key="other").result(PATIENCE) == ""
    assert not any(future.done() or future.running() for future in stuck)


def test_default_limit_gives_each_key_its_own_bucket_and_keyless_tasks_one(make):
    sched = make(8, default_limit=HOURLY)
    for key in ("a", "b", None):
        sched.schedule(int, key=key).result(PATIENCE)
        sched.schedule(int, key=key)
    assert (sched.size, sched.pending) == (3, 0)


def test_only_an_attempt_spends_a_token(blocked, gate):
    sched = blocked(limits={"k": Limit(rate=1, per=3600, burst=5)})
    sched.schedule(int, key="k").cancel()
    for _ in range(2):
        sched.schedule(Flaky(OSError()), key="k", dedupe_key=1, retry=Retry(base=0))
    gate.open()
    sched.join()
    assert sched.metrics().keys["k"].tokens == pytest.approx(3, abs=0.1)


def test_an_idle_key_is_dropped_only_when_its_bucket_is_full(make):
    sched = make(1, limits={"quick": Limit(rate=100), "slow": HOURLY})
    for key in ("quick", "slow"):
        sched.schedule(int, key=key).result()
    until(lambda: list(sched.metrics().keys) == ["slow"])


def test_slow_callbacks_do_not_bunch_a_rated_key(make, gate):
    sched, first = make(2, limits={"k": Limit(rate=20)}), Gate()
    for _ in range(2):
        sched.submit(first).add_done_callback(lambda _: gate())
    first.open()
    gate.reached(2)
    futures = [sched.schedule(time.monotonic, key="k") for _ in range(2)]
    time.sleep(0.15)  # time for two tokens, had they been spent
    opened = time.monotonic()
    gate.open()
    assert max(future.result() for future in futures) - opened >= 0.049


def test_pause_holds_until_resume_or_its_time(make):
    sched = make(1)
    sched.pause()
    future = sched.submit(time.monotonic)
    assert (sched.size, sched.pending) == (1, 0)
    sched.resume()
    paused = future.result(PATIENCE)
    sched.pause(key="k", seconds=0.05)
    assert sched.schedule(time.monotonic, key="k").result(PATIENCE) - paused >= 0.05


def test_reprioritize_moves_only_a_waiting_task(blocked, gate):
    sched, ran = blocked(), []
    first, _, _ = (sched.schedule(ran.append, args=(name,), id=name) for name in "abc")
    assert sched.reprioritize("c", 1) and sched.reprioritize(first, -1)
    gate.open()
    sched.join()
    assert ran == ["c", "b", "a"] and not sched.reprioritize(first, 1) and not sched.reprioritize("x", 1)


def test_aging_lets_an_old_task_pass_a_new_urgent_one(blocked, gate):
    sched, ran = blocked(aging=1000), []
    sched.schedule(ran.append, args=("old",))
    time.sleep(0.02)  # worth 20
    sched.schedule(ran.append, 10, args=("urgent",))
    sched.schedule(ran.append, 1e9, args=("critical",))
    gate.open()
    sched.join()
    assert ran == ["critical", "old", "urgent"]


def test_concurrency_changes_at_once_and_running_tasks_finish(make, gate):
    sched = make(1, "resized")
    futures = [sched.submit(gate) for _ in range(6)]
    sched.configure(concurrency=4)
    gate.reached(4)
    sched.configure(concurrency=2)
    assert sched.pending == 4
    gate.open()
    assert [future.result() for future in futures] == [None] * 6
    until(lambda: len(workers_of("resized")) == 2)
    sched.configure(concurrency=1)
    until(lambda: len(workers_of("resized")) == 1)
    assert sched.submit(int).result() == 0


def test_limits_change_by_name_and_grant_no_free_burst(make):
    sched = make(4, limits={"a": HOURLY, "b": HOURLY})
    a, b = ([sched.schedule(int, key=key) for _ in range(3)] for key in "ab")
    sched.configure(limits={"a": Limit(rate=1, per=3600, burst=10)})
    assert sched.size == 4
    sched.configure(limits={"a": None})
    assert a[2].result(PATIENCE) == 0 and not b[1].done()


def test_a_new_retry_policy_reaches_tasks_that_wait(blocked, gate):
    sched = blocked()
    future = sched.submit(Flaky(OSError()))
    sched.configure(retry=Retry(base=0))
    gate.open()
    assert future.result() == "ok"


def test_a_slow_initializer_does_not_bunch_a_rated_key(make, gate):
    sched = make(4, initializer=gate, limits={"k": Limit(rate=20)})
    futures = [sched.schedule(time.monotonic, key="k") for _ in range(3)]
    time.sleep(0.15)  # time for three tokens, had they been spent
    opened = time.monotonic()
    gate.open()
    assert max(future.result() for future in futures) - opened >= 0.098


@pytest.mark.parametrize("how", ["pause", "RetryAfter"])
def test_a_task_picked_for_a_worker_in_a_callback_does_not_start_inside_a_pause(make, gate, how):
    sched, first, second = make(2), Gate(), Gate()
    sched.submit(first).add_done_callback(lambda _: gate())
    sched.schedule(lambda: (second(), how == "pause" or fail(RetryAfter(500))), key="k")
    picked = sched.schedule(int, key="k")
    first.open()
    gate.reached()
    if how == "pause":
        sched.pause(key="k")
    second.open()
    until(lambda: sched.pending == 0)
    assert not picked.done()


def test_a_token_that_is_set_aside_survives_a_change_of_limit(make, gate):
    sched = make(4, initializer=gate, limits={"k": HOURLY})
    for _ in range(3):
        sched.schedule(int, key="k")
    sched.configure(limits={"k": Limit(rate=1, per=3600, burst=10)})
    assert (sched.pending, sched.size) == (1, 2)
