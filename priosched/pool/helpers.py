"""The timer and the callback threads. If they cannot be started, the workers do their work."""

import math
from functools import partial

from .. import clock
from ..core.dispatcher import Dispatcher
from ..core.effects import Effects
from ..core.task import Task
from ..policy import Settings
from .callbacks import CallbackThreads
from .execute import decide_after, needs_user_code
from .hooks import Hooks
from .lifecycle import Lifecycle
from .monitor import Job, Monitor
from .perform import copy_results, run_hooks_and_callbacks, wake
from .thread import SchedulerThread
from .timer import Timer

_URGENT_KEEP_ALIVE = 0.05  # seconds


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
        self._urgent = CallbackThreads(monitor, lifecycle, f"{name}_urgent", math.inf, _URGENT_KEEP_ALIVE)
        self._callbacks = CallbackThreads(monitor, lifecycle, f"{name}_callbacks", 1, math.inf)
        # Effects that a thread has taken, and will pass on after waking their waiters.
        self._pending_handoffs = 0
        self.thread_start_has_failed = False  # whether a start has ever failed

    # These are called under the lock.

    def _expire(self, _: None, now: float) -> None:
        for task, error in self._dispatcher.expire(now):
            if needs_user_code(task, self._settings):
                self.run_urgently(partial(self._resolve_timeout, task, error))
            else:
                self._dispatcher.resolve_timeout(task, error, decide_after(task, error, self._settings), now)

    def run_urgently(self, job: Job) -> None:
        self._urgent.submit(job)
        self.thread_start_has_failed |= self._urgent.has_jobs_but_no_thread()

    def try_to_run_urgently(self, job: Job) -> bool:
        """Like `run_urgently`, unless there is no thread for the job. Then the caller is to run it."""
        if self._urgent.has_jobs_but_no_thread():
            return False
        self._urgent.submit(job)
        return not self._urgent.take_jobs_with_no_thread()

    def _run_in_order(self, job: Job, now: float) -> None:
        self._callbacks.submit(job)
        self.thread_start_has_failed |= self._callbacks.has_jobs_but_no_thread()

    def delegate_effects(self, effects: Effects) -> Job:
        """Return a job that only wakes the blocked threads, and leaves all the user code to the helpers."""
        self._pending_handoffs += 1
        return partial(self._wake_and_queue, effects)

    def _queue_effects(self, effects: Effects, now: float) -> None:
        self._pending_handoffs -= 1
        for handle in effects.signalled:
            self.run_urgently(handle._run_callbacks)
        if effects.copies:
            self.run_urgently(partial(self._copy_and_queue, effects))
        else:
            self._run_in_order(partial(self._run_hooks_and_callbacks, effects), now)

    def are_idle(self) -> bool:
        return not self._pending_handoffs and self._urgent.is_idle() and self._callbacks.is_idle()

    def helper_work_due_at(self) -> float:
        """When a worker must next do the work of a thread that could not be started."""
        if self._urgent.has_jobs_but_no_thread() or self._callbacks.has_jobs_but_no_thread():
            return -math.inf
        return self.timer.wakes_at if self.timer.thread is None else math.inf

    def threads(self) -> list[SchedulerThread]:
        timer = [] if self.timer.thread is None else [self.timer.thread]
        return [*timer, *self._urgent.threads, *self._callbacks.threads]

    def wake_all(self) -> None:
        self.timer.notify()
        self._urgent.wake_all()
        self._callbacks.wake_all()

    def recover(self) -> None:
        self.timer.reset()
        self._urgent.ensure_threads()
        self._callbacks.ensure_threads()

    # These are called outside it.

    def _resolve_timeout(self, task: Task, error: BaseException) -> None:
        decision = decide_after(task, error, self._settings)
        self._monitor.transact(partial(self._dispatcher.resolve_timeout, task, error), decision)

    def _wake_and_queue(self, effects: Effects) -> None:
        wake(effects)
        self._monitor.transact(self._queue_effects, effects)

    def _copy_and_queue(self, effects: Effects) -> None:
        copy_results(effects)
        self._monitor.transact(self._run_in_order, partial(self._run_hooks_and_callbacks, effects))

    def _run_hooks_and_callbacks(self, effects: Effects) -> None:
        run_hooks_and_callbacks(effects, self._hooks)
        # The timer may still hold `effects`, and must not be the one that runs the finalizers.
        for references in (effects.garbage, effects.settled, effects.signalled, effects.copies):
            references.clear()

    def run_helper_work(self) -> None:
        """On a worker: do what is due of the work of the threads that could not be started."""
        if self.timer.thread is None and self.timer.wakes_at <= clock.now():
            self.timer.tick()
        for threads in (self._urgent, self._callbacks):
            for job in self._monitor.read_locked(threads.take_jobs_with_no_thread):
                job()
