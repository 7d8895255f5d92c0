"""The scheduler's one lock, and the Conditions on it. No other file takes that lock.

Every change to the scheduler is a transaction: `transact` takes the lock, runs an action, lets the pool work
out what follows from it, releases the lock, and only then runs whatever is user code. Two things can break
into a transaction, and both are dealt with here.

- A signal handler or a finalizer may call the scheduler on the thread that holds the lock. That call is put
  off until the lock is released.
- A signal handler may raise, as Ctrl-C's does. The pool is then told to rebuild its state, and the exception
  goes on to the caller.

The lock is taken inside `try` and released in `finally` whether or not it was taken, because no other form is
safe from Ctrl-C at every point. From Python 3.14 on, even a `with` statement is not.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from .. import clock
from . import parking

T = TypeVar("T")
Transaction = Callable[[Any, float], Any]  # it runs under the lock, and is given its argument and the time
AfterUnlock = Callable[[], object]  # it runs outside the lock

REENTERED: Any = object()  # what `transact` returns if the calling thread is in a transaction already

_NAPS = (1e-5, 1e-5, 1e-4, 1e-4, 2e-4, 4e-4, 1e-3, 2e-3)  # seconds


class MonitoredState(Protocol):
    """What a monitor guards. All but `has_backlog` are called under the lock."""

    def after_action(self, now: float) -> AfterUnlock | None:
        """Work out what follows from an action, and return what is to be done after the lock is released."""

    def recover(self, now: float) -> None:
        """Make the state consistent again, after a transaction that was cut short."""

    def has_backlog(self) -> bool:
        """Whether tasks are waiting. It is read without the lock, to choose between polling and napping."""

    def rerun_on_helper(self, job: AfterUnlock, now: float) -> None:
        """Have another thread repeat a job from `after_action` that was cut short."""


class WaitQueue:
    """Threads that wait for one kind of work, on a `threading.Condition` of the monitor's lock."""

    def __init__(self, monitor: "Monitor") -> None:
        self._monitor = monitor
        self._condition = threading.Condition(monitor)  # type: ignore[arg-type]
        self._sleepers = 0
        self._is_waking_one = False
        self.needs_waking = False  # whether `wake_one` would wake a thread

    def sleep(self, how_long: Callable[[], float]) -> None:
        """Wait to be woken. `how_long` is called under the lock, and gives the most seconds to wait."""
        monitor = self._monitor
        monitor.acquire()
        try:
            seconds = how_long()
            if seconds > 0:
                self._sleepers += 1
                self.needs_waking = not self._is_waking_one
                self._condition.wait(None if seconds == math.inf else min(seconds, threading.TIMEOUT_MAX / 2))
                self._sleepers -= 1
                self._is_waking_one, self.needs_waking = False, self._sleepers > 0
        finally:
            monitor.release()

    def wake_one(self) -> None:
        """Under the lock: wake a thread, unless one has been woken already and has not yet run.

        That thread's own transaction wakes the next if there is still work. Waking one for every task would
        spend the time on context switches.
        """
        if self.needs_waking:
            self._is_waking_one, self.needs_waking = True, False
            self._condition.notify()

    def wake_all(self) -> None:
        self._condition.notify_all()


class Monitor:
    """Serializes all access to one scheduler's state. It is also the lock object of its own Conditions."""

    def __init__(self, state: MonitoredState) -> None:
        self._state = state
        lock: Any = threading.RLock()  # it is an RLock only because that knows its owner: it is never nested
        self._lock = lock
        self._is_owned: Callable[[], bool] = lock._is_owned
        # This is true during a transaction. If it is still true when the next begins, the last was cut short.
        self._needs_recovery = False
        self._deferred: deque[tuple[Transaction, Any]] = deque()
        self._queues: list[WaitQueue] = []
        self.starting: set[int] = set()  # the threads whose transactions have yet to start other threads
        self._changed = threading.Condition(self)  # type: ignore[arg-type]
        self.predicates: dict[object, Callable[[], bool]] = {}  # what the threads in `wait_until` wait for

    def new_wait_queue(self) -> WaitQueue:
        self._queues.append(WaitQueue(self))
        return self._queues[-1]

    def is_held_here(self) -> bool:
        """Whether the scheduler cannot go on until the caller, a signal handler or a finalizer, returns."""
        return self._is_owned() or threading.get_ident() in self.starting

    def transact(self, action: Transaction, argument: Any = None) -> Any:
        """Run `action(argument, now)` as a transaction, and return its result or `REENTERED`."""
        if self._is_owned():
            return REENTERED
        lock, job = self._lock, None
        try:
            try:
                if not lock.acquire(False):
                    self._acquire_busy_lock()
                now = clock.now()
                if self._needs_recovery:  # an earlier recovery was itself cut short
                    self._recover(now)
                self._needs_recovery = True
                result = action(argument, now)
                job = self._state.after_action(now)
                self._needs_recovery = False
            except BaseException:
                if self._is_owned():
                    self._recover(clock.now())
                raise
            finally:
                try:  # noqa: SIM105 (Ctrl-C could land in `suppress`, before the release)
                    lock.release()
                except RuntimeError:
                    pass  # the exception came before the lock was taken
            if job is not None:
                job()
            return result
        except BaseException:
            if job is not None:
                self.transact(self._state.rerun_on_helper, job)
            raise
        finally:
            if self._deferred:
                self._run_deferred()

    def transact_or_defer(self, action: Transaction, argument: Any = None) -> Any:
        """Like `transact`, but if this thread is in a transaction, queue the action for after it."""
        result = self.transact(action, argument)
        if result is REENTERED:
            self._deferred.append((action, argument))
            return None
        return result

    def read_locked(self, read: Callable[[], T]) -> T:
        """Call a function under the lock. It must change nothing that another thread waits for."""
        if self._is_owned():
            return read()
        try:
            self.acquire()
            return read()
        finally:
            try:  # noqa: SIM105 (as in `transact`)
                self._lock.release()
            except RuntimeError:
                pass
            self._run_deferred()

    def wait_until(self, ready: Callable[[], bool], timeout: float | None = None) -> bool:
        """Wait for something that only a transaction can make true. False if `timeout` passed first."""
        deadline, token = math.inf if timeout is None else clock.now() + timeout, object()

        def wait() -> bool:
            self.predicates[token] = ready
            while not ready():
                if (left := deadline - clock.now()) <= 0:
                    return False
                self._changed.wait(parking.next_slice(left))
            return True

        try:
            return self.read_locked(wait)
        finally:
            self.predicates.pop(token, None)

    def wake_all(self) -> None:
        """Under the lock: wake every thread that sleeps on one of the Conditions."""
        for queue in self._queues:
            queue.wake_all()
        self._changed.notify_all()

    def check_predicates(self) -> None:
        """Under the lock: wake the threads in `wait_until` if any of their predicates is true."""
        for ready in list(self.predicates.values()):
            if ready():
                return self._changed.notify_all()

    # A Condition needs these three of its lock. It calls `release` and `acquire` around its sleep.

    def acquire(self) -> None:
        if not self._lock.acquire(False):
            self._acquire_busy_lock()

    def release(self) -> None:
        self._lock.release()
        if self._deferred:  # this thread may be about to sleep for good
            self._run_deferred()

    def locked(self) -> bool:
        """From Python 3.14, a Condition requires this method of its lock. It never calls it."""
        return self._is_owned()

    def _acquire_busy_lock(self) -> None:
        """Nap a few times before blocking.

        A thread that blocks is given the lock while it does not have the GIL. So the next thread finds the
        lock busy and blocks too, and from then on every transaction costs a context switch. With no GIL and
        no backlog, polling first takes a quarter off the time of a round trip.
        """
        if parking.POLLS and not self._state.has_backlog():  # then the holder is about to go to sleep
            for _ in range(parking.POLLS // 4):
                if self._lock.acquire(False):
                    return
        for nap in _NAPS:
            time.sleep(nap)
            if self._lock.acquire(False):
                return
        while not self._lock.acquire(True, parking.next_slice(math.inf)):
            pass

    def _recover(self, now: float) -> None:
        self._needs_recovery = True
        self._state.recover(now)
        self.wake_all()  # a wake-up may have been lost
        self._deferred.append((lambda _, now: None, None))  # its end works out what follows from the recovery
        self._needs_recovery = False

    def _run_deferred(self) -> None:
        while self._deferred:
            try:
                action, argument = self._deferred.popleft()
            except IndexError:
                return  # another thread has taken it
            self.transact(action, argument)
