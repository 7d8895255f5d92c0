"""A scheduler's threads other than its workers: the timer, the callback threads, and the store's thread.

The timer and the store's thread start before the first worker, so that the workers cannot use up the system's
threads first. Callback threads start when they are needed. If the system refuses one, the timer does its job.
"""

import math
import sys
import time
from collections import deque
from contextlib import closing
from functools import partial
from typing import NoReturn

from .. import clock
from ..core.dispatcher import Dispatcher
from ..core.effects import Effects
from ..core.store_gate import StoreGate
from ..core.task import Task
from ..errors import DeadlockError
from ..limits.shared import LimitStore
from .admission import Lifecycle, Phase
from .attempt import assess_timeout, needs_user_code
from .monitor import AfterUnlock, Monitor
from .perform import Hooks, copy_results, run_hooks_and_callbacks, wake
from .thread import SchedulerThread, Starter, calling_thread

_URGENT_KEEP_ALIVE = 0.05  # seconds
# On Windows, a wait on a Condition ends only at the system's next tick, which may be 15.6 ms late.
# `time.sleep` is exact there, so the timer spends the last part of each wait in short sleeps.
_TICK = 0.016 if sys.platform == "win32" else 0
_SHORT_SLEEP = 0.001


class Helpers:
    """Owns those threads, and passes work to them. Call its public methods under the lock.

    The timer must not wait for user code. So hooks and done callbacks that it sets off run in order on one
    other thread. Whatever a timed-out attempt depends on, such as the abort of a request, runs on separate
    threads, as many as are needed, so that a slow hook cannot delay it.
    """

    def __init__(
        self, monitor: Monitor, lifecycle: Lifecycle, core: Dispatcher, hooks: Hooks, store: LimitStore | None
    ) -> None:
        self.monitor, self.lifecycle, self.dispatcher = monitor, lifecycle, core
        self._settings, self._hooks, self.name = core.settings, hooks, core.settings.name
        self.starter = Starter(monitor)
        self.timer: _Timer | None = None
        self.wakes_at = math.inf  # when the timer is to run its next transaction
        self.timer_wakeup = monitor.new_wait_queue()
        self.timer_jobs: deque[AfterUnlock] = deque()  # those for which no callback thread could be started
        self.was_timer_refused = False
        # It is a field, so that a forked child keeps it alive and does not close the parent's connection.
        self.limit_store = store
        self.store_thread: _StoreThread | None = None
        self.store_wakeup = monitor.new_wait_queue()
        self._urgent = _CallbackQueue(self, f"{self.name}_urgent", math.inf, _URGENT_KEEP_ALIVE)
        self._callbacks = _CallbackQueue(self, f"{self.name}_callbacks", 1, math.inf)
        self._handoffs = 0  # effects that a thread has taken, and will pass on after waking their waiters

    def start(self) -> None:
        self.starter.request(timer := _Timer(self))
        self.timer = timer
        if self.dispatcher.gate is not None and self._settings.has_rates():
            self._ensure_store_thread(self.dispatcher.gate)

    def wake_at(self, at: float) -> None:
        if at < self.wakes_at:
            self.wakes_at = at
            self.timer_wakeup.wake_all()

    def attend_to_store(self, gate: StoreGate, now: float) -> None:
        """See that the store's thread comes for the gate's next request."""
        if (due_at := gate.request_due_at()) > now:
            return self.wake_at(due_at)
        self._ensure_store_thread(gate)
        self.store_wakeup.wake_one()

    def _ensure_store_thread(self, gate: StoreGate) -> None:
        if self.store_thread is None and self.lifecycle.phase is not Phase.FINISHED:
            self.starter.request(thread := _StoreThread(self, gate))
            self.store_thread = thread

    def expire(self, _: None, now: float) -> None:
        """The timer's transaction. Its end sets the next wake-up."""
        self.wakes_at = math.inf
        for task, error in self.dispatcher.expire(now):
            if needs_user_code(task, self._settings):
                self.run_urgently(partial(self._resolve_timeout, task, error))
            else:
                self.dispatcher.resolve_timeout(task, error, assess_timeout(task, error, self._settings), now)

    def run_urgently(self, job: AfterUnlock) -> None:
        self._urgent.submit(job)

    def delegate_effects(self, effects: Effects) -> AfterUnlock:
        """Return a job that only wakes the blocked threads, and leaves all the user code to the helpers."""
        self._handoffs += 1
        return partial(self._wake_and_queue, effects)

    def _queue_effects(self, effects: Effects, now: float) -> None:
        self._handoffs -= 1
        for handle in effects.signalled:
            self.run_urgently(handle._run_callbacks)
        if effects.copies:
            self.run_urgently(partial(self._copy_and_queue, effects))
        else:
            self._queue_hooks_and_callbacks(effects, now)

    def _queue_hooks_and_callbacks(self, effects: Effects, now: float) -> None:
        self._callbacks.submit(partial(self._run_hooks_and_callbacks, effects))

    def are_idle(self) -> bool:
        is_timer_busy = self.timer is not None and self.timer_jobs
        return not (self._handoffs or is_timer_busy) and self._urgent.is_idle() and self._callbacks.is_idle()

    def joinable(self) -> list[SchedulerThread]:
        """The threads, apart from one that may be stuck in a store that does not answer."""
        gate = self.dispatcher.gate
        singles = (self.timer, None if gate is None or gate.is_failing else self.store_thread)
        return [*filter(None, singles), *self._urgent.threads, *self._callbacks.threads]

    def recover(self) -> None:
        self.wakes_at = math.inf
        self._urgent.ensure_thread()
        self._callbacks.ensure_thread()

    # These run outside the lock.

    def _resolve_timeout(self, task: Task, error: BaseException) -> None:
        failed = assess_timeout(task, error, self._settings)
        self.monitor.transact(partial(self.dispatcher.resolve_timeout, task, error), failed)

    def _wake_and_queue(self, effects: Effects) -> None:
        wake(effects)
        self.monitor.transact(self._queue_effects, effects)

    def _copy_and_queue(self, effects: Effects) -> None:
        copy_results(effects)
        self.monitor.transact(self._queue_hooks_and_callbacks, effects)

    def _run_hooks_and_callbacks(self, effects: Effects) -> None:
        run_hooks_and_callbacks(effects, self._hooks)
        # The timer may still hold `effects`, and must not be the one that runs the finalizers.
        for references in (effects.garbage, effects.settled, effects.signalled, effects.copies):
            references.clear()


class _Timer(SchedulerThread):
    """Runs a transaction whenever the core has something due."""

    def __init__(self, helpers: Helpers) -> None:
        super().__init__(helpers.monitor, f"{helpers.name}_timer")
        self._helpers = helpers

    def serve(self) -> None:
        helpers = self._helpers
        while helpers.lifecycle.phase is not Phase.FINISHED or helpers.timer_jobs:
            if helpers.timer_jobs:
                helpers.timer_jobs[0]()
                helpers.monitor.transact(lambda _, now: helpers.timer_jobs.popleft())
            if (left := helpers.wakes_at - clock.now()) <= 0:
                helpers.monitor.transact(helpers.expire)
            elif left <= _TICK:
                time.sleep(min(left, _SHORT_SLEEP))
            helpers.timer_wakeup.sleep(self._time_to_sleep)

    def lending(self, future: object, latch: object) -> NoReturn:
        raise DeadlockError("the system has no thread for this callback, so it cannot wait for a task")

    def _time_to_sleep(self) -> float:
        helpers = self._helpers
        is_needed_now = helpers.lifecycle.phase is Phase.FINISHED or helpers.timer_jobs
        return 0 if is_needed_now else helpers.wakes_at - clock.now() - _TICK

    def forget(self, refusal: RuntimeError | None, now: float) -> None:
        helpers = self._helpers
        helpers.timer, helpers.was_timer_refused = None, refusal is not None
        if refusal is not None:
            fail_for_want_of_threads(helpers.dispatcher, refusal, now)


def fail_for_want_of_threads(dispatcher: Dispatcher, refusal: RuntimeError, now: float) -> None:
    dispatcher.fail_waiting(refusal, now)
    if (caller := calling_thread()) is not None:
        caller.exit_when_idle()  # so that a retry of the calling task may find a thread


class _StoreThread(SchedulerThread):
    """Takes each request to the `limit_store`, so that no worker and no holder of the lock waits for it."""

    def __init__(self, helpers: Helpers, gate: StoreGate) -> None:
        super().__init__(helpers.monitor, f"{helpers.name}_limits")
        self._helpers, self._gate = helpers, gate

    def serve(self) -> None:
        helpers, gate, transact = self._helpers, self._gate, self._helpers.monitor.transact
        assert helpers.limit_store is not None
        with closing(helpers.limit_store) as store:
            while helpers.lifecycle.phase is not Phase.FINISHED:
                if (request := transact(gate.take_request)) is not None:
                    try:
                        replies = store.spend(request)
                    except Exception as error:
                        transact(gate.on_error, error)
                    else:
                        transact(helpers.dispatcher.on_store_replies, replies)
                helpers.store_wakeup.sleep(self._time_to_sleep)

    def _time_to_sleep(self) -> float:
        is_finished = self._helpers.lifecycle.phase is Phase.FINISHED
        return 0 if is_finished else self._gate.request_due_at() - clock.now()

    def forget(self, refusal: RuntimeError | None, now: float) -> None:
        self._helpers.store_thread = None
        if refusal is not None:
            self._gate.on_error(refusal, now)


class _CallbackQueue:
    """Jobs that run user code, with threads that start when they are needed. Call it under the lock."""

    def __init__(self, helpers: Helpers, name: str, most_threads: float, keep_alive: float) -> None:
        self.helpers, self.name, self._most_threads = helpers, name, most_threads
        self.keep_alive = keep_alive  # the seconds after which an idle thread ends
        self.jobs: deque[AfterUnlock] = deque()
        self.wakeup = helpers.monitor.new_wait_queue()
        self.threads: dict[_CallbackThread, None] = {}

    def submit(self, job: AfterUnlock) -> None:
        self.jobs.append(job)
        self.ensure_thread()

    def ensure_thread(self) -> None:
        """Wake or start a thread for the next job. That thread does the same for the rest."""
        if self.jobs:
            self.wakeup.wake_one()
            if all(thread.is_busy for thread in self.threads) and len(self.threads) < self._most_threads:
                self.helpers.starter.request(thread := _CallbackThread(self))
                self.threads[thread] = None

    def is_idle(self) -> bool:
        return not self.jobs and not any(thread.is_busy for thread in self.threads)


class _CallbackThread(SchedulerThread):
    """One of the threads of a `_CallbackQueue`."""

    def __init__(self, queue: _CallbackQueue) -> None:
        super().__init__(queue.helpers.monitor, queue.name)
        self._queue = queue
        self.is_busy = False
        self._idle_since = clock.now()

    def serve(self) -> None:
        while (monitor := self.monitor) is not None and self in self._queue.threads:
            if job := monitor.transact(self._take):
                job()
                del job
            elif self in self._queue.threads:
                self._queue.wakeup.sleep(lambda: self._time_to_sleep(clock.now()))

    def _take(self, _: None, now: float) -> AfterUnlock | None:
        queue = self._queue
        if self.is_busy:
            self._idle_since = now
        self.is_busy = bool(queue.jobs)
        if queue.jobs:
            job = queue.jobs.popleft()
            queue.ensure_thread()
            return job
        if self._time_to_sleep(now) <= 0:
            del queue.threads[self]
        return None

    def _time_to_sleep(self, now: float) -> float:
        if self._queue.jobs or self._queue.helpers.lifecycle.phase is Phase.FINISHED:
            return 0
        return self._idle_since + self._queue.keep_alive - now

    def forget(self, refusal: RuntimeError | None, now: float) -> None:
        queue = self._queue
        queue.threads.pop(self, None)
        if refusal is not None and not queue.threads:
            queue.helpers.timer_jobs += queue.jobs
            queue.jobs.clear()
            queue.helpers.timer_wakeup.wake_all()

    def may_run_callbacks(self) -> bool:
        return self.is_busy
