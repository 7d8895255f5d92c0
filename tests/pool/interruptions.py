"""The child process of `test_monitor.py`. It runs the scenario that its argument names."""

import gc
import itertools
import sys
import threading
from concurrent.futures import wait

from priosched import Scheduler
from priosched.pool.pool import Pool

from ..support import PATIENCE, in_thread, until


class Interruption:
    """Calls `action` at the n-th point within the block at which CPython could run a signal handler."""

    def __init__(self, n, action, places=("priosched", "heapq")):
        self.steps_left, self.action, self.places, self.happened = n, action, places, False

    def hook(self, frame, event, arg):
        if event in ("call", "c_return") and any(place in frame.f_code.co_filename for place in self.places):
            self.steps_left -= 1
            if self.steps_left < 0:
                sys.setprofile(None)
                self.happened = True
                self.action()

    def __enter__(self):
        sys.setprofile(self.hook)

    def __exit__(self, kind, error, traceback):
        sys.setprofile(None)
        return kind is KeyboardInterrupt


def at_every_step(action, **options):
    """One Interruption after another, each a step later, until one comes too late to happen."""
    for n in itertools.count():
        yield (interruption := Interruption(n, action, **options))
        if not interruption.happened:
            assert n > 10
            return


def ctrl_c():
    raise KeyboardInterrupt


def busy_scheduler(**settings):
    sched, gate = Scheduler(1, **settings), threading.Event()
    sched.submit(gate.wait)
    return sched, gate


def check_finishes(sched, gate, futures):
    gate.set()
    assert not wait(futures, PATIENCE).not_done
    sched.shutdown()
    metrics = sched.metrics()
    assert (metrics.size, metrics.pending) == (0, 0)
    assert metrics.scheduled == metrics.completed + metrics.failed + metrics.cancelled


def schedule_from_a_handler():
    """A call that cannot wait for room is admitted to a full queue."""

    def handler():
        if sched._pool.monitor.is_held_here():
            futures.append(sched.submit(int))

    for interruption in at_every_step(handler):
        (sched, gate), futures = busy_scheduler(max_size=1), []
        with interruption:
            futures.append(sched.submit(int))
        check_finishes(sched, gate, futures)
        assert all(future.result() == 0 for future in futures)


def refused_schedule_from_a_handler():
    """A call that cannot be given its error gets it through its future."""

    def handler():
        if sched._pool.monitor.is_held_here():
            refused.append(sched.schedule(int, id="taken"))

    refused = []
    for interruption in at_every_step(handler):
        sched, gate = busy_scheduler()
        first = sched.schedule(int, id="taken")
        with interruption:
            sched.submit(int)
        check_finishes(sched, gate, [first, *refused])
    assert refused and all(isinstance(future.exception(), ValueError) for future in refused)


def ctrl_c_twice():
    """The second Ctrl-C cuts short the recovery from the first."""
    recover = Pool.recover

    def interrupted_recovery(pool, now):
        Pool.recover = recover
        ctrl_c()

    for interruption in at_every_step(ctrl_c):
        sched, gate = busy_scheduler()
        before, Pool.recover = [sched.schedule(int, key=key) for key in "ab"], interrupted_recovery
        with interruption:
            sched.schedule(int, key="a", id=1)
        Pool.recover = recover
        check_finishes(sched, gate, [*before, sched.submit(int)])


def ctrl_c_around_a_slot():
    """Wherever it lands, the slot is given back."""
    gc.freeze()  # which makes each collection below quick
    for interruption in at_every_step(ctrl_c):
        sched = Scheduler(1)
        with interruption, sched.slot(key="k"), sched.slot():
            sched.submit(int).result()
        gc.collect()
        check_finishes(sched, threading.Event(), [sched.submit(int)])


def ctrl_c_in_callbacks():
    """The callbacks of other futures still run, on another thread."""
    sched, gate = busy_scheduler()
    futures, called = [sched.submit(int) for _ in range(5)], []

    def callback(future):
        called.append(future)
        if threading.current_thread() is threading.main_thread():
            gate.set()  # after Ctrl-C, `shutdown` waits for the task that is running
            ctrl_c()

    for future in futures:
        future.add_done_callback(callback)
    with Interruption(10**9, None):
        sched.shutdown(wait=False, cancel_futures=True)
        raise AssertionError("the Ctrl-C was swallowed")
    until(lambda: len(called) == 5)
    check_finishes(sched, gate, futures)


def ctrl_c_while_admitting():
    """Another thread's blocked task is added exactly once."""

    def produce(n):
        futures.append(sched.schedule(ran.append, args=(n,), id=n))

    for interruption in at_every_step(ctrl_c):
        (sched, gate), ran, futures = busy_scheduler(max_size=1), [], []
        first = sched.submit(int)
        producers = [in_thread(produce, n) for n in range(3)]
        until(lambda sched=sched: sched._pool._admission.blocked.count() == 3)
        with interruption:
            first.cancel()
        gate.set()
        for producer in producers:
            producer.join(PATIENCE)
        check_finishes(sched, gate, futures)
        assert sorted(ran) == [0, 1, 2]


def shutdown_inside_wait():
    """`wait()` holds locks that settling its futures needs too."""

    def handler():
        sched.shutdown(wait=False, cancel_futures=True)

    for interruption in at_every_step(handler, places=("concurrent", "threading")):
        sched, gate = busy_scheduler()
        futures = [sched.submit(int) for _ in range(2)]
        with interruption:
            wait(futures, 0.001)
        check_finishes(sched, gate, futures)


def finalizer_on_a_worker_that_goes_to_sleep():
    """The worker has found no task, and does not yet wait on its Condition."""

    def hook(frame, event, arg):
        if event == "call" and frame.f_code is threading.Condition.wait.__code__ and not late:
            late.append(sched.submit(int))

    sched, late = Scheduler(1), []
    sched.submit(sys.setprofile, hook)
    until(lambda: late)
    assert late[0].result(PATIENCE) == 0


if __name__ == "__main__":
    gc.disable()  # the collector could free a profile hook while the interpreter is calling it
    globals()[sys.argv[1]]()
    print("ok")
