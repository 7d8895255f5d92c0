"""The main thread never waits without a timeout, since on Windows Ctrl-C could not interrupt that."""

import threading

import pytest

from priosched.pool.parking import SLICE


@pytest.fixture
def timeouts(monkeypatch, clock):
    """The timeout of each wait that priosched makes on the main thread. The first wait starts the clock."""
    seen, new_lock = [], threading.Lock

    def note(timeout):
        if threading.current_thread() is threading.main_thread():
            seen.append(timeout)
            clock.start()

    class Latch:
        def __init__(self):
            self.lock = new_lock()
            self.lock.acquire()
            self.release = self.lock.release

        def acquire(self, blocking=True, timeout=None):
            note(timeout)
            return self.lock.acquire(blocking, -1 if timeout is None else timeout)

    def noting(method):
        def wait(self, timeout=None):
            if "priosched" in type(self).__module__ + type(getattr(self, "_lock", None)).__module__:
                note(timeout)
            return method(self, timeout)

        return wait

    monkeypatch.setattr("priosched.pool.parking.new_latch", Latch)
    monkeypatch.setattr(threading.Condition, "wait", noting(threading.Condition.wait))
    monkeypatch.setattr(threading.Thread, "join", noting(threading.Thread.join))
    return seen


WAITS = {
    "result": lambda sched, future: future.result(),
    "result with a timeout": lambda sched, future: future.result(100),
    "a full queue": lambda sched, future: sched.submit(int),
    "join": lambda sched, future: sched.join(),
    "shutdown": lambda sched, future: sched.shutdown(),
}


@pytest.mark.parametrize("wait", WAITS)
def test_the_main_thread_waits_in_short_slices(make, timeouts, wait):
    sched = make(1, max_size=1)
    WAITS[wait](sched, sched.schedule(int, delay=0.3))
    assert timeouts
    assert all(timeout is not None and timeout <= SLICE for timeout in timeouts)
