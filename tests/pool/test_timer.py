"""Delays and time limits."""

import concurrent.futures
import threading
import time

import pytest

from priosched import Limit, Retry, TaskTimeout, current_task

from ..support import PATIENCE, Flaky, in_thread, threads_of, until


def test_delay_holds_a_task_back_and_no_worker(make):
    sched, began = make(1), time.monotonic()
    far, near = sched.schedule(int, delay=1e18), sched.schedule(time.monotonic, delay=0.05)
    assert near.result(PATIENCE) - began >= 0.05
    assert sched.size == 1 and far.cancel()


def test_attempt_timeout_signals_the_task_and_fails_the_attempt(make, clock):
    sched, seen = make(1), []

    def slow_at_first():
        seen.append(current_task())
        if current_task().attempt == 1:
            clock.advance(0.02)
            current_task().sleep(100)
        return "ok"

    error = sched.schedule(slow_at_first, attempt_timeout=0.02).exception(PATIENCE)
    assert isinstance(error, TaskTimeout) and not isinstance(error, TimeoutError)
    assert sched.schedule(slow_at_first, attempt_timeout=0.02, retry=Retry(base=0)).result(PATIENCE) == "ok"
    assert [task.cancelled for task in seen] == [True, True, False]


def test_a_result_that_comes_after_the_attempt_timed_out_is_dropped(make, clock):
    def late():
        if current_task().attempt == 1:
            clock.advance(0.02)
            until(lambda: current_task().cancelled)
        return current_task().attempt

    assert make(1).schedule(late, attempt_timeout=0.02, retry=Retry(base=0)).result(PATIENCE) == 2


def test_attempts_never_overlap(make, gate, clock):
    sched, began = make(2), clock()
    future = sched.schedule(gate, attempt_timeout=0.02, retry=Retry(base=0))
    gate.reached()
    clock.start()
    assert isinstance(future.exception(PATIENCE), TaskTimeout) and clock() - began >= 1
    assert not gate.entered.acquire(blocking=False) and sched.pending == 1


def test_total_timeout_fires_while_every_worker_and_callback_is_stuck(blocked, gate, clock):
    sched = blocked()
    sched.on("error", lambda event: gate())
    sched.schedule(int, total_timeout=0.05)
    clock.advance(0.05)
    gate.reached()
    future = sched.schedule(int, total_timeout=0.05)
    clock.advance(0.05)
    assert isinstance(future.exception(PATIENCE / 2), TaskTimeout)


def test_total_timeout_covers_backoff(make, clock):
    sched = make(1)
    future = sched.schedule(lambda: 1 / 0, retry=Retry(base=100), total_timeout=0.05)
    until(lambda: sched.metrics().retried)
    clock.advance(0.05)
    assert isinstance(future.exception(PATIENCE), TaskTimeout)


def test_the_callback_threads_start_on_need_and_the_timer_runs_no_user_code(make):
    sched, threads = make(1, "timed"), set()

    def note(*_):
        threads.add(threading.current_thread().name)

    sched.submit(int).result()
    assert len(threads_of("timed")) == 2
    sched.on("error", note)
    task = lambda: (current_task().on_cancel(note), current_task().sleep(100))  # noqa: E731
    sched.schedule(task, attempt_timeout=0.2, retry=Retry(on=note)).add_done_callback(note)
    for _ in range(50):
        sched.schedule(int, delay=100, total_timeout=0.01)
    sched.join()
    assert "timed_callbacks" in threads and "timed_timer" not in threads
    until(lambda: len(threads_of("timed")) == 3)
    sched.shutdown()
    until(lambda: not threads_of("timed"))


@pytest.mark.parametrize("limit", ["attempt_timeout", "total_timeout"])
def test_a_timeout_racing_the_finish_settles_once(make, racy, limit):
    sched, settled = make(4, retry=Retry(1, base=0, on=lambda error: True)), []
    futures = []
    for n in range(300):
        futures.append(sched.schedule(time.sleep, args=(0.001,), **{limit: 0.0005 + n % 20 / 10_000}))
        futures[-1].add_done_callback(settled.append)
        assert isinstance(futures[-1].exception(PATIENCE), (TaskTimeout, type(None)))
    sched.shutdown()  # `join` can miss a callback that is added just as its future settles
    until(lambda: sched.pending == 0)
    m = sched.metrics()
    assert len(settled) == len(set(settled)) == m.completed + m.failed == 300
    assert m.failed == sum(future.exception() is not None for future in futures)


def test_with_no_thread_at_all_a_task_fails_with_the_systems_error(make, thread_limit):
    sched = make(1)
    thread_limit(0)
    assert "new thread" in str(sched.schedule(int, delay=0.01).exception(PATIENCE))
    thread_limit(2)
    assert sched.schedule(int, delay=0.01).result(PATIENCE) == 0


@pytest.mark.parametrize("threads", [2, 3])
def test_at_the_thread_limit_retries_and_rates_go_on(make, thread_limit, threads):
    sched = make(8, retry=Retry(base=0.02), limits={"k": Limit(rate=200)})
    thread_limit(threads)
    sched.pause()
    futures = [sched.schedule(Flaky(OSError()), key="k" if n > 10 else None) for n in range(30)]
    sched.resume()
    assert [future.result(PATIENCE) for future in futures] == ["ok"] * 30


def test_at_the_thread_limit_a_time_limit_still_calls_back(make, clock, thread_limit):
    sched, called = make(1), threading.Event()
    thread_limit(2)
    sched.submit(int).result()
    sched.schedule(int, delay=100, total_timeout=0.05).add_done_callback(
        lambda f: f.exception() and called.set()
    )
    clock.start()
    assert called.wait(PATIENCE) and sched.join(PATIENCE)


def test_a_timeouts_hook_may_wait_for_a_task_that_needs_the_callback_thread(make, clock):
    sched, got = make(1, retry=Retry(1, base=0, on=lambda error: True)), []

    def fallback(_):
        got.append(sched.schedule(lambda: current_task().sleep(100), attempt_timeout=0.01).exception())

    sched.on("error", lambda event: event.id and fallback(event))
    sched.schedule(int, id="first", delay=100, total_timeout=0.1)
    clock.start()
    assert sched.join(PATIENCE) and isinstance(got[0], TaskTimeout)


def overrun(clock, on_cancel, told):
    """A task that sets its callback, and only then passes a time limit of 0.05 seconds."""
    current_task().on_cancel(on_cancel)
    clock.advance(0.05)
    told.wait(PATIENCE)


def test_a_slow_hook_does_not_delay_the_signal_to_a_timed_out_task(make, gate, clock):
    sched, told = make(1), threading.Event()
    sched.on("error", lambda event: gate())
    sched.schedule(int, delay=100, total_timeout=0.01)
    clock.advance(0.01)
    gate.reached()
    sched.schedule(overrun, args=(clock, told.set, told), attempt_timeout=0.05)
    assert told.wait(PATIENCE / 2)


def test_nor_does_another_tasks_slow_on_cancel_callback(make, gate, clock):
    sched, told = make(2), threading.Event()
    slow = sched.schedule(overrun, args=(clock, gate, told), attempt_timeout=0.05)
    gate.reached()
    quick = sched.schedule(overrun, args=(clock, told.set, told), total_timeout=0.05)
    assert told.wait(PATIENCE / 2)
    assert slow.exception() and quick.exception()


def test_a_callback_thread_that_could_not_start_is_tried_again(make, gate, clock, thread_limit):
    sched, called = make(1, "late"), threading.Semaphore(0)
    thread_limit(2)
    sched.submit(gate)
    gate.reached()
    sched.on("error", lambda event: called.release())
    future = sched.schedule(int, total_timeout=0.01)
    clock.advance(0.01)
    assert future.exception(PATIENCE)
    assert called.acquire(timeout=PATIENCE)
    thread_limit(5)
    sched.schedule(int, total_timeout=0.01)
    clock.advance(0.01)
    assert called.acquire(timeout=PATIENCE)
    assert threads_of("late_callbacks")


def test_a_worker_that_could_not_start_is_tried_again(make, thread_limit):
    sched, second_has_run = make(2), threading.Event()
    sched.schedule(int, delay=0.001).result()  # which starts the timer and one worker
    thread_limit(0)
    first = sched.submit(second_has_run.wait, PATIENCE / 2)
    sched.submit(second_has_run.set)
    thread_limit(5)
    assert first.result()


def test_a_cancel_reaches_wait_although_no_thread_can_be_started(make, thread_limit):
    sched = make(1)
    sched.pause()
    future = sched.submit(int)
    waiter = in_thread(concurrent.futures.wait, [future])
    until(lambda: future._waiters)
    thread_limit(0)
    future.cancel()
    waiter.join(PATIENCE / 2)
    assert not waiter.is_alive() and sched.join(0)
