"""The worker threads: when one is started or ends, its loop, and what it does while it waits for a future."""

import math
import sys
from _thread import LockType
from collections.abc import Callable
from contextvars import Context, copy_context
from enum import Enum, auto
from functools import partial
from typing import Any

from .. import clock
from ..core.dispatcher import Dispatcher
from ..core.effects import EffectSink
from ..core.nested import NestedWait
from ..core.task import ABANDONED, RUNNING, Subscriber, Task
from ..errors import DeadlockError, well_formed
from ..policy import Operation, Settings
from ..rules.cost import Charge
from ..rules.error_log import log_error
from . import parking
from .current import CurrentTask
from .execute import decide_after, execute
from .helpers import Helpers
from .lifecycle import Lifecycle, Phase
from .monitor import Monitor, Transaction
from .perform import runs_user_code
from .thread import SchedulerThread

KEEP_ALIVE = 1.0  # the seconds for which threads beyond `concurrency` are kept after they were last needed
_WAITS_PER_SLOT = 100


class Activity(Enum):
    """What a worker is doing, as the scheduler sees it."""

    AVAILABLE = auto()  # it is starting, asleep, or on its way to take a task
    IN_TASK = auto()
    IN_CALLBACKS = auto()  # it holds a slot until they return
    LEAVING = auto()


AVAILABLE, IN_TASK, IN_CALLBACKS, LEAVING = Activity


class WorkerPool:
    """The workers of one scheduler. Call its methods under the lock.

    A worker is started whenever more tasks are assigned than workers are available. A worker that is not
    available does one of three things: it holds a slot, it waits for a task to which it has lent its slot, or
    it runs an evicted task. So there are about `concurrency` workers, plus one for each of the last two
    kinds.
    """

    def __init__(
        self,
        monitor: Monitor,
        lifecycle: Lifecycle,
        dispatcher: Dispatcher,
        sink: EffectSink,
        settings: Settings,
        helpers: Helpers,
        name: str,
        initializer: Callable[[], object] | None,
        on_initializer_error: Transaction,
    ) -> None:
        self.monitor = monitor
        self.lifecycle = lifecycle
        self.dispatcher = dispatcher
        self.sink = sink
        self.settings = settings
        self.helpers = helpers
        self.initializer = initializer
        self.on_initializer_error = on_initializer_error
        self.work_available = monitor.new_wait_queue()
        self._workers: dict[Worker, None] = {}
        self._available = 0
        self._last_saturated_at = -math.inf  # the last time at which no worker was available
        self._no_growth_until = -math.inf
        self._name = name
        self._started = 0

    def __len__(self) -> int:
        return len(self._workers)

    def __contains__(self, worker: "Worker") -> bool:
        return worker in self._workers

    def count_available(self) -> int:
        return self._available

    def ensure_threads(self, assigned: int, now: float) -> None:
        """See that a worker comes for each assigned task. Raises RuntimeError if none can be started."""
        self.work_available.wake_one()
        while assigned > self._available:
            if now < self._no_growth_until and self._workers and not self.dispatcher.count_waits():
                raise RuntimeError("the system's threads are being left to another scheduler")
            worker = Worker(self, f"{self._name}_{self._started}")
            self._started += 1
            worker.start()
            self._workers[worker] = None
            self._available += 1

    def mark_busy(self) -> None:
        self._available -= 1

    def mark_available(self, has_worked: bool, now: float) -> None:
        if has_worked and not self._available:
            self._last_saturated_at = now
        self._available += 1

    def is_surplus(self, now: float) -> bool:
        """Whether a worker that has found no task is to end."""
        return len(self._workers) > self.settings.concurrency and now >= self._last_saturated_at + KEEP_ALIVE

    def retire(self, worker: "Worker", replace_after: float = -math.inf) -> None:
        del self._workers[worker]
        self._no_growth_until = max(self._no_growth_until, replace_after)

    def time_to_sleep(self) -> float:
        """How long an available worker may sleep before it has to look again."""
        if self.dispatcher.has_assigned() or self.lifecycle.phase is Phase.FINISHED:
            return 0
        until = self.helpers.helper_work_due_at() if self.helpers.thread_start_has_failed else math.inf
        if len(self._workers) > self.settings.concurrency:
            until = min(until, self._last_saturated_at + KEEP_ALIVE)
        return until if until == math.inf else until - clock.now()

    def tasks(self) -> list[Task]:
        return [worker.task for worker in self._workers if worker.task is not None]

    def joinable(self) -> "list[Worker]":
        return [
            worker for worker in self._workers if worker.task is None or worker.task.state is not ABANDONED
        ]

    def recover(self) -> None:
        self._available = sum(worker.activity is AVAILABLE for worker in self._workers)


class Worker(SchedulerThread):
    """A thread that takes a task, runs it, and reports the outcome in the transaction that takes the next."""

    def __init__(self, pool: WorkerPool, name: str) -> None:
        super().__init__(pool.monitor, name)
        self._pool = pool
        self.activity = AVAILABLE
        self.task: Task | None = None
        self._is_initialized = False
        self._exits_when_idle = False

    def serve(self) -> None:
        pool = self._pool
        if not pool.monitor.read_locked(lambda: self in pool):
            return  # Ctrl-C cut its start short
        base_context, transact = self._initialize(), pool.monitor.transact
        while (task := self._wait_for_task()) is not None:
            while task is not None:
                report: Transaction
                try:
                    report, outcome = self._report_result, execute(task, base_context)
                except BaseException as error:
                    report, outcome = self._report_error, self._decide_retry(task, error)
                if self.monitor is None:
                    return  # the task has forked, and this is the child
                task = transact(report, outcome)
                del outcome

    def _initialize(self) -> Context | None:
        """Run the `initializer`, and return the context variables that it has set."""
        pool = self._pool
        if pool.initializer is not None:
            try:
                pool.initializer()
            except BaseException as error:
                log_error("the initializer raised", error)
                pool.monitor.transact(pool.on_initializer_error, error)
        self._is_initialized = True
        return copy_context() or None

    def _wait_for_task(self) -> Task | None:
        """Return the next task, or None when this worker is to end."""
        pool = self._pool
        while self.activity is not LEAVING and self.monitor is not None:  # a callback may have forked
            if self.activity is AVAILABLE:
                pool.work_available.sleep(pool.time_to_sleep)
            elif pool.helpers.thread_start_has_failed:
                pool.helpers.run_helper_work()
            task: Task | None = pool.monitor.transact(self._take_after_idle)
            if task is not None:
                return task
        return None

    def _decide_retry(self, task: Task, error: BaseException) -> Any:
        error = well_formed(error)
        # If the attempt has timed out, `Helpers` has its retry decided instead.
        return error, decide_after(task, error, self._pool.settings, may_retry=task.state is RUNNING)

    # These are the worker's transactions. Each returns the task to run next, if there is one.

    def _report_result(self, result: Any, now: float) -> Task | None:
        assert self.task is not None
        self._pool.dispatcher.finish(self.task, result, now)
        return self._take(now)

    def _report_error(self, outcome: Any, now: float) -> Task | None:
        assert self.task is not None
        self._pool.dispatcher.fail(self.task, outcome[0], outcome[1], now)
        return self._take(now)

    def _take_after_idle(self, _: None, now: float) -> Task | None:
        if self.activity is AVAILABLE:
            self._pool.mark_busy()
        else:
            self._pool.dispatcher.release_slot()
        return self._take(now)

    def _take(self, now: float) -> Task | None:
        pool, self.task = self._pool, None
        effects, helpers = pool.sink.pending, pool.helpers
        if (effects is not None and runs_user_code(effects)) or (
            helpers.thread_start_has_failed and helpers.helper_work_due_at() <= now
        ):
            # The next task is chosen only after the callbacks, which may add a more urgent one or cancel it.
            self.activity = IN_CALLBACKS
            pool.dispatcher.hold_slot()
        elif self._exits_when_idle and len(pool) > 1:
            self.activity = LEAVING
            pool.retire(self, replace_after=now + KEEP_ALIVE)
        elif (task := pool.dispatcher.take(now, self.name)) is not None:
            self.activity, self.task = IN_TASK, task
            return task
        elif pool.lifecycle.phase is Phase.FINISHED:
            self.activity = LEAVING  # it stays in the pool, so that `shutdown` can join it
        elif self.activity is AVAILABLE and pool.is_surplus(now):
            self.activity = LEAVING
            pool.retire(self)
        else:
            pool.mark_available(self.activity is not AVAILABLE, now)
            self.activity = AVAILABLE
        return None

    # These are called by the code that runs on this thread.

    def may_run_callbacks(self) -> bool:
        return self.activity is IN_TASK or self.activity is IN_CALLBACKS

    def exit_when_idle(self) -> None:
        self._exits_when_idle = len(self._pool) > 1

    def attempt_handle(self) -> CurrentTask | None:
        task, pool = self.task, self._pool
        if task is None or self.monitor is None:
            return None

        def new_handle(is_signalled: bool) -> CurrentTask:
            options = task.ensure_options()
            earlier = task.fn.earlier_attempts if isinstance(task.fn, Operation) else 0
            set_cost = partial(pool.dispatcher.set_cost, options.key, Charge(options.cost, task.charged_at))
            recharge = partial(pool.monitor.transact_or_defer, set_cost)
            handle = CurrentTask(options.id, options.key, earlier + task.attempts, options.cost, recharge)
            if is_signalled:
                handle._signal()
            return handle

        handle: CurrentTask | None = task.attempt.handle if task.attempt else None
        return handle or pool.monitor.read_locked(lambda: pool.dispatcher.attach_handle(task, new_handle))

    def wait_for(self, future: Subscriber, latch: LockType) -> None:
        """Wait for a future, and meanwhile offer this worker's slot to that future's task."""
        pool, task = self._pool, self.task
        if pool.monitor.is_held_here():
            raise DeadlockError("a finalizer cannot wait for the scheduler that it interrupted")
        if not self._is_initialized or self.activity is LEAVING:
            return super().wait_for(future, latch)
        # Each wait takes a thread, so without a bound an endless recursion would use up the system's.
        if (
            pool.dispatcher.count_waits()
            >= sys.getrecursionlimit() + _WAITS_PER_SLOT * pool.settings.concurrency
        ):
            raise RecursionError("tasks that wait for other tasks are nested too deeply")
        wait = NestedWait(task, future, latch)
        pool.monitor.transact(self._begin_wait, wait)
        try:
            while not parking.wait_on(latch, self._time_until_helper_work()):
                pool.helpers.run_helper_work()
        finally:
            pool.monitor.transact(lambda _, now: pool.dispatcher.end_wait(wait))
        if wait.is_deadlocked:
            raise DeadlockError("this task waits for one that cannot run until this one ends")

    def _begin_wait(self, wait: NestedWait, now: float) -> None:
        if self.activity is AVAILABLE:  # a finalizer, or a callback that was added late, is about to block
            self.activity = IN_CALLBACKS
            self._pool.mark_busy()
            self._pool.dispatcher.hold_slot()
        self._pool.dispatcher.begin_wait(wait)

    def _time_until_helper_work(self) -> float:
        """A helper thread may fail to start at any time, so a waiting worker checks every second."""
        helpers = self._pool.helpers
        return (
            min(helpers.helper_work_due_at() - clock.now(), parking.SLICE)
            if helpers.thread_start_has_failed
            else 1
        )
