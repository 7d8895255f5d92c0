import gc
import threading
import time

import pytest

from priosched import DeadlockError, Limit, Retry, RetryAfter, Scheduler, current_task
from priosched.limits.limiter import WAKE_UP_ALLOWANCE
from priosched.pool.admission import Phase

from ..support import PATIENCE, Flaky, fail, in_thread, threads_of, until


def is_closed(sched):
    return sched._pool._lifecycle.phase is not Phase.OPEN


def test_with_finishes_retries_and_what_running_tasks_schedule(gate):
    def parent():
        until(lambda: is_closed(sched))
        return sched.submit(lambda: sched.submit(str, "grandchild"))

    with Scheduler(2) as sched:
        family = sched.submit(parent)
        retried = sched.schedule(Flaky(OSError()), retry=Retry(base=0.02))
    assert family.result(0).result(0).result(0) == "grandchild"
    assert retried.result(0) == "ok"


def test_cancel_futures_cancels_what_waits_and_ends_retries(make, gate):
    sched = make(2)
    failing = sched.schedule(lambda: (gate(), 1 / 0), retry=3)
    spawning = sched.submit(lambda: (gate(), sched.submit(int)))
    waiting = [sched.submit(int), sched.schedule(int, delay=100)]
    sched.shutdown(wait=False, cancel_futures=True)
    assert all(future.cancelled() for future in waiting)
    gate.open()
    assert isinstance(failing.exception(), ZeroDivisionError)
    assert "after shutdown" in str(spawning.exception())


def test_shutdown_honours_limits_and_timed_pauses():
    started = time.monotonic()
    with Scheduler(4, limits={"k": Limit(rate=20)}) as sched:
        sched.pause(seconds=0.1)
        times = [sched.schedule(time.monotonic, key="k") for _ in range(3)]
    assert times[0].result(0) - started >= 0.1
    assert times[2].result(0) - started >= 0.2 - WAKE_UP_ALLOWANCE


@pytest.mark.parametrize("key", [None, "k"])
def test_an_open_pause_is_lifted_on_a_normal_exit(key):
    with Scheduler(1) as sched:
        sched.pause(key=key)
        future = sched.schedule(int, key="k")
    assert future.result(0) == 0


def test_after_an_exception_only_paused_tasks_are_cancelled():
    with pytest.raises(KeyError), Scheduler(1) as sched:
        sched.pause(key="k")
        paused = [sched.schedule(int, key="k"), sched.schedule(int, key="k", delay=100)]
        other = sched.schedule(int, delay=0.05)
        raise KeyError
    assert all(future.cancelled() for future in paused) and other.result(0) == 0


def test_a_task_may_pause_during_shutdown_but_cannot_hang_it():
    def pauser():
        until(lambda: is_closed(sched))
        sched.pause()
        follower = sched.submit(int)
        assert sched.size == 1
        return follower

    with Scheduler(2) as sched:
        future = sched.submit(pauser)
    assert future.result(0).result(0) == 0


def test_nothing_waits_for_an_abandoned_task(blocked, gate):
    sched = Scheduler(1)
    future = sched.schedule(gate)
    gate.reached()
    sched.cancel(future)
    assert sched.pending == 1 and sched.join(0)
    sched.shutdown()
    gate.open()
    until(lambda: sched.pending == 0)


def test_a_dropped_scheduler_finishes_its_work_and_lets_its_threads_go(gate):
    sched = Scheduler(2, "dropped")
    futures = [sched.schedule(gate), sched.schedule(int, delay=0.05), sched.schedule(int, key="k")]
    sched.pause(key="paused")
    futures.append(sched.schedule(int, key="paused"))
    del sched
    gc.collect()
    gate.open()
    assert [future.result(PATIENCE) for future in futures] == [None, 0, 0, 0]
    until(lambda: not threads_of("dropped"))


def test_a_scheduler_dropped_by_its_own_last_task_lets_its_threads_go(gate):
    sched = Scheduler(1, "self-dropped")
    sched.submit(lambda keep=sched: gate())
    del sched
    gate.open()
    until(lambda: not threads_of("self-dropped"))


@pytest.mark.parametrize("method", ["join", "shutdown"])
def test_a_task_cannot_wait_for_its_whole_scheduler(make, method):
    sched = make(2)
    assert isinstance(sched.submit(getattr(sched, method)).exception(), DeadlockError)


def test_many_threads_may_shut_down_at_once(blocked, gate):
    sched = blocked()
    closers = [in_thread(sched.shutdown) for _ in range(4)]
    gate.open()
    for closer in closers:
        closer.join(PATIENCE)
        assert not closer.is_alive()


def test_keyboard_interrupt_in_a_with_block_signals_and_waits_for_what_runs():
    entered = threading.Semaphore(0)

    def tidy():
        signalled = threading.Event()
        current_task().on_cancel(signalled.set)
        entered.release()
        return signalled.wait(PATIENCE)

    with pytest.raises(KeyboardInterrupt), Scheduler(2) as sched:
        finisher = sched.submit(tidy)
        sleeper = sched.submit(lambda: (entered.release(), current_task().sleep(100)))
        waiting = sched.submit(int)
        assert entered.acquire() and entered.acquire()
        raise KeyboardInterrupt
    assert finisher.result(0) is True and sleeper.cancelled() and waiting.cancelled()


def test_a_callback_that_cancels_the_rest_lets_nothing_more_run(blocked, gate):
    sched = blocked()
    sched.submit(int).add_done_callback(lambda _: sched.shutdown(wait=False, cancel_futures=True))
    rest = [sched.submit(int) for _ in range(3)]
    gate.open()
    assert sched.join(PATIENCE) and all(future.cancelled() for future in rest)


def test_interrupt_stops_as_ctrl_c_does_and_a_task_knows_whether_it_saw_that(make):
    sched, entered, cancelled = make(2), threading.Barrier(3), threading.Event()

    def task(watches):
        entered.wait(PATIENCE)
        assert cancelled.wait(PATIENCE)
        return (watches and current_task().cancelled, current_task().saw_cancel)

    watching, oblivious = sched.submit(task, True), sched.submit(task, False)
    sched.submit(int).add_done_callback(lambda future: future.cancelled() and cancelled.set())
    entered.wait(PATIENCE)
    sched.interrupt()
    assert (watching.result(0), oblivious.result(0)) == ((True, True), (False, False))


def test_an_exception_that_leaves_with_is_logged_before_the_backlog_drains(caplog):
    with pytest.raises(KeyError), Scheduler(1) as sched:
        logged = sched.submit(until, lambda: caplog.records)
        sched.submit(int)
        raise KeyError("the cause")
    assert logged.exception() is None
    assert "2 tasks are still to run" in caplog.text and "the cause" in caplog.text


def test_it_is_not_logged_if_nothing_delays_it(caplog):
    with pytest.raises(KeyError), Scheduler(1):
        raise KeyError
    assert not caplog.records


def test_cancel_futures_waits_out_no_pause_that_comes_after_it(make, gate):
    slow_start = threading.Semaphore(1)
    sched = make(2, initializer=lambda: slow_start.acquire(timeout=PATIENCE))
    sched.schedule(lambda: (gate(), fail(RetryAfter(500))), key="k").add_done_callback(
        lambda f: f.exception()
    )
    gate.reached()
    assigned = sched.schedule(int, key="k")
    sched.shutdown(wait=False, cancel_futures=True)
    gate.open()
    assert sched.join(PATIENCE / 2)
    slow_start.release()
    assert assigned.cancelled()
