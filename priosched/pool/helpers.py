"""The threads other than the workers, and what the workers do in their place if they cannot be started."""

import math
import time
from functools import partial

from ..core.dispatcher import Dispatcher
from ..core.effects import Effects
from ..core.task import Task
from ..policy import Settings
from .callbacks import CallbackThreads
from .effects import call_back, unblock, wake
from .execute import decide_after, needs_user_code
from .hooks import Hooks
from .lifecycle import Lifecycle
from .monitor import Job, Monitor
from .thread import SchedulerThread
from .timer import Timer

_SIGNAL_THREAD_KEEP_ALIVE = 0.05  # seconds


class Helpers:
    """The timer, and the threads that run the user code which the timer sets off.

    Hooks and done callbacks run in order on one thread. Whatever a timed-out attempt depends on, such as the
    abort of a request, runs on separate threads, as many as are needed, so that a slow hook cannot delay it.
    """

    def __init__(
        self,
        monitor: Monitor,
        lifecycle: Lifecycle,
        dispatcher: Dispatcher,
        settings: Settings,
        hooks: Hooks,
        name: str,
    ) -> None:
        self._monitor = monitor
        self._dispatcher = dispatcher
        self._settings = settings
        self._hooks = hooks
        self.timer = Timer(monitor, lifecycle, f"{name}_timer", self._expire)
        self._signals = CallbackThreads(
            monitor, lifecycle, f"{name}_signals", math.inf, _SIGNAL_THREAD_KEEP_ALIVE
        )
        self._callbacks = CallbackThreads(monitor, lifecycle, f"{name}_callbacks", 1, math.inf)
        self._in_transit = 0  # effects that a thread has taken, and will pass on after waking their waiters
        self.are_short_of_threads = False  # whether a start has ever failed

    # These are called under the lock.

    def _expire(self, _: None, now: float) -> None:
        timed_out = []
        for task, error in self._dispatcher.expire(now):
            if needs_user_code(task, self._settings):
                timed_out.append((task, error))
            else:
                self._dispatcher.resolve_timeout(task, error, decide_after(task, error, self._settings), now)
        if timed_out:
            self.run_urgently(partial(self._resolve_timeouts, timed_out))

    def run_urgently(self, job: Job) -> None:
        self._signals.submit(job)
        self.are_short_of_threads |= self._signals.is_stranded()

    def _run_in_order(self, job: Job, now: float) -> None:
        self._callbacks.submit(job)
        self.are_short_of_threads |= self._callbacks.is_stranded()

    def take_over(self, effects: Effects) -> Job:
        """Return a job that only wakes the blocked threads, and leaves all the user code to the helpers."""
        self._in_transit += 1
        return partial(self._wake_and_pass_on, effects)

    def _pass_on(self, effects: Effects, now: float) -> None:
        self._in_transit -= 1
        if effects.signalled or effects.copies:
            self.run_urgently(partial(self._unblock_and_pass_on, effects))
        else:
            self._run_in_order(partial(self._call_back, effects), now)

    def are_idle(self) -> bool:
        return not self._in_transit and self._signals.is_idle() and self._callbacks.is_idle()

    def stand_in_at(self) -> float:
        """When a worker must next do the work of a thread that could not be started."""
        if self._signals.is_stranded() or self._callbacks.is_stranded():
            return -math.inf
        return self.timer.wakes_at if self.timer.thread is None else math.inf

    def threads(self) -> list[SchedulerThread]:
        timer = [] if self.timer.thread is None else [self.timer.thread]
        return [*timer, *self._signals.threads, *self._callbacks.threads]

    def wake_all(self) -> None:
        self.timer.wake_up()
        self._signals.wake_all()
        self._callbacks.wake_all()

    def recover(self) -> None:
        self.timer.reset()
        self._signals.supply()
        self._callbacks.supply()

    # These are called outside it.

    def _resolve_timeouts(self, timed_out: list[tuple[Task, BaseException]]) -> None:
        for task, error in timed_out:
            decision = decide_after(task, error, self._settings)
            self._monitor.transact(partial(self._dispatcher.resolve_timeout, task, error), decision)

    def _wake_and_pass_on(self, effects: Effects) -> None:
        wake(effects)
        self._monitor.transact(self._pass_on, effects)

    def _unblock_and_pass_on(self, effects: Effects) -> None:
        unblock(effects)
        self._monitor.transact(self._run_in_order, partial(self._call_back, effects))

    def _call_back(self, effects: Effects) -> None:
        call_back(effects, self._hooks)
        # The timer may still hold `effects`, and must not be the one that runs the finalizers.
        for references in (effects.garbage, effects.settled, effects.signalled, effects.copies):
            references.clear()

    def stand_in(self) -> None:
        """On a worker: do what is due of the work of the threads that could not be started."""
        if self.timer.thread is None and self.timer.wakes_at <= time.monotonic():
            self.timer.tick()
        for threads in (self._signals, self._callbacks):
            for job in self._monitor.read_locked(threads.take_stranded):
                job()
