"""The worker threads: when one is started or ends, its loop, and what it does while it waits for a future."""

import math
import sys
from _thread import LockType
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import Context, copy_context
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from .. import clock
from ..core.effects import EffectSink
from ..core.slots import NestedWait
from ..core.task import ABANDONED, RUNNING, Task
from ..errors import DeadlockError, well_formed
from ..policy import Operation
from ..redaction import log_error, logger
from ..throttle.responses import NO_RESPONSES, FailedResponse, has_uploaded, is_response
from ..throttle.retry import FailedAttempt, is_final, is_unheeded_refusal
from ..throttle.verdict import Kind
from .admission import Phase, broken_pool
from .attempt import CurrentTask, assess, execute
from .helpers import Helpers, fail_for_want_of_threads
from .monitor import Transaction
from .perform import runs_user_code
from .thread import SchedulerThread

KEEP_ALIVE = 1.0  # the seconds for which threads beyond `concurrency` are kept after they were last needed
_WAITS_PER_SLOT = 100
_RETRY_START_AFTER = 0.1  # the seconds after which a worker that the system has refused is tried again
_NO_RETRY = (
    "a service has throttled a task, and the task is not retried because nobody has set retry. "
    "With Scheduler(retry=3), such tasks wait and are sent again."
)
_UPLOAD_NOT_RETRIED = (
    "a task has returned the failed response to an upload, and is not retried because its file may be used "
    "up. To have it retried, open the file inside the function and call raise_for_status()."
)


class Activity(Enum):
    """What a worker is doing, as the scheduler sees it."""

    AVAILABLE = auto()  # it is starting, asleep, or on its way to take a task
    IN_TASK = auto()
    IN_CALLBACKS = auto()  # it holds a slot until they return
    LEAVING = auto()


AVAILABLE, IN_TASK, IN_CALLBACKS, LEAVING = Activity


class _Failed(NamedTuple):
    """The outcome of an attempt that has raised."""

    error: BaseException
    meaning: FailedAttempt


def _close_if_discarded(error: BaseException) -> None:
    """A streamed response keeps its connection until it is closed."""
    if isinstance(error, FailedResponse) and not is_final(error.response):
        with suppress(Exception):
            error.response.close()


class WorkerPool:
    """The workers of one scheduler. Call its methods under the lock.

    A worker is started whenever more tasks are assigned than workers are available. A worker that is not
    available does one of three things: it holds a slot, it waits for a task to which it has lent its slot, or
    it runs an evicted task. So there are about `concurrency` workers, plus one for each of the last two
    kinds.
    """

    def __init__(self, helpers: Helpers, sink: EffectSink) -> None:
        self.monitor, self.lifecycle, self.dispatcher = helpers.monitor, helpers.lifecycle, helpers.dispatcher
        self._helpers, self.sink, self.settings = helpers, sink, helpers.dispatcher.settings
        self.work_available = self.monitor.new_wait_queue()
        self.workers: dict[Worker, None] = {}
        self.available = 0  # how many of them are AVAILABLE
        self.last_saturated_at = -math.inf  # the last time at which no worker was available
        self.no_growth_until = -math.inf
        self._logged: dict[str, object] = {}
        self._started = 0

    def warn_once(self, text: str) -> None:
        """Unlike the other methods, this is called outside the lock."""
        if self._logged.setdefault(text, mine := object()) is mine:
            logger.warning(text)

    def ensure_threads(self, assigned: int, now: float) -> None:
        """See that a worker comes for each assigned task."""
        self.work_available.wake_one()
        while assigned > self.available:
            may_wait = now < self.no_growth_until and self.workers
            if may_wait and not self.dispatcher.slots.awaited_beyond(self.available):
                return self._helpers.wake_at(self.no_growth_until)
            self._helpers.starter.request(worker := Worker(self, f"{self._helpers.name}_{self._started}"))
            self._started += 1
            self.workers[worker] = None
            self.available += 1

    def forget(self, worker: "Worker", refusal: RuntimeError | None, now: float) -> None:
        """If the system has refused the thread, go on with those that there are, and try again later."""
        self.workers.pop(worker, None)
        self.recover()
        if refusal is not None and not self.workers:
            fail_for_want_of_threads(self.dispatcher, refusal, now)
        elif refusal is not None:
            self.no_growth_until = max(self.no_growth_until, now + _RETRY_START_AFTER)
            self.dispatcher.fail_awaited(refusal, self.available, now)

    def break_down(self, cause: BaseException, now: float) -> None:
        """A worker's `initializer` has raised."""
        self.lifecycle.broken_by = cause
        self.lifecycle.advance(Phase.STOPPING)
        self.dispatcher.fail_waiting(broken_pool(cause), now)
        self.dispatcher.stop(now)

    def time_to_sleep(self) -> float:
        """How long an available worker may sleep before it has to look again."""
        if self.dispatcher.slots.assigned or self.lifecycle.phase is Phase.FINISHED:
            return 0
        return self.surplus_at() - clock.now()

    def surplus_at(self) -> float:
        """From when a worker that finds no task is to end."""
        has_spare_workers = len(self.workers) > self.settings.concurrency
        return self.last_saturated_at + KEEP_ALIVE if has_spare_workers else math.inf

    def tasks(self) -> list[Task]:
        return [worker.task for worker in self.workers if worker.task is not None]

    def joinable(self) -> "list[Worker]":
        return [each for each in self.workers if each.task is None or each.task.state is not ABANDONED]

    def recover(self) -> None:
        self.available = sum(worker.activity is AVAILABLE for worker in self.workers)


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
        base_context, transact, report_result = self._initialize(), pool.monitor.transact, self._report_result
        while (task := self._wait_for_task()) is not None:
            while task is not None:
                report: Transaction = report_result
                try:
                    outcome = execute(task, base_context)
                    if id(type(outcome)) not in NO_RESPONSES:
                        self._check_response(task, outcome)
                except BaseException as error:
                    report, outcome = self._report_error, self._assess(task, error)
                if self.monitor is None:
                    return  # the task has forked, and this is the child
                task = transact(report, outcome)
                if report is not report_result:
                    _close_if_discarded(outcome.error)
                del outcome

    def forget(self, refusal: RuntimeError | None, now: float) -> None:
        self._pool.forget(self, refusal, now)

    def _initialize(self) -> Context | None:
        """Run the `initializer`, and return the context variables that it has set."""
        pool = self._pool
        if pool.settings.initializer is not None:
            try:
                pool.settings.initializer()
            except BaseException as error:
                log_error("the initializer raised", error)
                pool.monitor.transact(pool.break_down, error)
        self._is_initialized = True
        return copy_context() or None

    def _wait_for_task(self) -> Task | None:
        """Return the next task, or None when this worker is to end."""
        pool = self._pool
        while self.activity is not LEAVING and self.monitor is not None:  # a callback may have forked
            if self.activity is AVAILABLE:
                pool.work_available.sleep(pool.time_to_sleep)
            task: Task | None = pool.monitor.transact(self._take_after_idle)
            if task is not None:
                return task
        return None

    def _check_response(self, task: Task, response: Any) -> None:
        """Raise if the task has returned a response that is worth another attempt."""
        if isinstance(task.fn, Operation) or not is_response(response) or is_final(response):
            return
        retry = task.retry_under(self._pool.settings)
        failed = FailedResponse(response, retry.statuses if retry else ())
        if failed.verdict is None or failed.verdict.kind is Kind.PERMANENT:
            return
        if retry is None and failed.verdict.kind is Kind.THROTTLED:
            self._pool.warn_once(_NO_RETRY)
        elif retry is not None and retry.retries and retry.on is None:
            if has_uploaded(failed):
                self._pool.warn_once(_UPLOAD_NOT_RETRIED)
            try:
                raise failed
            finally:
                del failed  # its traceback refers to this frame

    def _assess(self, task: Task, error: BaseException) -> Any:
        error, settings = well_formed(error), self._pool.settings
        has_no_policy = task.retry_under(settings) is None and not isinstance(task.fn, Operation)
        if has_no_policy and is_unheeded_refusal(error):
            self._pool.warn_once(_NO_RETRY)
        # If the attempt has timed out, `Helpers` has its retry decided instead.
        return _Failed(error, assess(task, error, settings, may_retry=task.state is RUNNING))

    # These are the worker's transactions. Each returns the task to run next, if there is one.

    def _report_result(self, result: Any, now: float) -> Task | None:
        assert self.task is not None
        self._pool.dispatcher.finish(self.task, result, now)
        return self._take(now)

    def _report_error(self, outcome: _Failed, now: float) -> Task | None:
        assert self.task is not None
        self._pool.dispatcher.fail(self.task, outcome.error, outcome.meaning, now)
        return self._take(now)

    def _take_after_idle(self, _: None, now: float) -> Task | None:
        if self.activity is AVAILABLE:
            self._pool.available -= 1
        else:
            self._pool.dispatcher.slots.release_from_callbacks()
        return self._take(now)

    def _take(self, now: float) -> Task | None:
        pool, self.task = self._pool, None
        if (effects := pool.sink.pending) is not None and runs_user_code(effects):
            # The next task is chosen only after the callbacks, which may add a more urgent one or cancel it.
            self.activity = IN_CALLBACKS
            pool.dispatcher.slots.hold_for_callbacks()
        elif self._exits_when_idle and len(pool.workers) > 1:
            self.activity = LEAVING
            del pool.workers[self]
            pool.no_growth_until = max(pool.no_growth_until, now + KEEP_ALIVE)
        elif (task := pool.dispatcher.take(now, self.name)) is not None:
            self.activity, self.task = IN_TASK, task
            return task
        elif pool.lifecycle.phase is Phase.FINISHED:
            self.activity = LEAVING  # it stays in the pool, so that `shutdown` can join it
        elif self.activity is AVAILABLE and now >= pool.surplus_at():
            self.activity = LEAVING
            del pool.workers[self]
        else:
            if self.activity is not AVAILABLE and not pool.available:
                pool.last_saturated_at = now
            pool.available += 1
            self.activity = AVAILABLE
        return None

    # These are called by the code that runs on this thread.

    def may_run_callbacks(self) -> bool:
        return self.activity is IN_TASK or self.activity is IN_CALLBACKS

    def exit_when_idle(self) -> None:
        self._exits_when_idle = len(self._pool.workers) > 1

    def attempt_handle(self) -> CurrentTask | None:
        task, pool = self.task, self._pool
        if task is None or self.monitor is None:
            return None

        def attach_handle() -> CurrentTask:
            options, attempt = task.ensure_options(), task.ensure_attempt()
            earlier = task.fn.earlier_attempts if isinstance(task.fn, Operation) else 0
            adjust = partial(pool.dispatcher.adjust_cost, options.key, task.charged_at)
            recharge = partial(pool.monitor.transact_or_defer, adjust)
            handle = CurrentTask(options.id, options.key, earlier + task.attempts, options.cost, recharge)
            if attempt.signalled_at is not None:
                handle._signal()
            attempt.handle = handle
            return handle

        handle: CurrentTask | None = task.attempt.handle if task.attempt else None
        return handle or pool.monitor.read_locked(attach_handle)

    def change_account(self, even_if_held: bool) -> bool:
        assert self.task is not None
        action = partial(self._pool.dispatcher.change_account, self.task)
        return self.monitor is None or bool(self._pool.monitor.transact(action, even_if_held))

    @contextmanager
    def lending(self, future: Any, latch: LockType) -> Iterator[None]:
        """Offer this worker's slot to the future's task. A deadlock opens `latch`, and is then raised."""
        pool, task = self._pool, self.task
        if pool.monitor.is_held_here():
            raise DeadlockError("a finalizer cannot wait for the scheduler that it interrupted")
        if not self._is_initialized or self.activity is LEAVING:
            yield
            return
        # Each wait takes a thread, so without a bound an endless recursion would use up the system's.
        most_waits = sys.getrecursionlimit() + _WAITS_PER_SLOT * pool.settings.concurrency
        if len(pool.dispatcher.slots.waits) >= most_waits:
            raise RecursionError("tasks that wait for other tasks are nested too deeply")
        wait = NestedWait(task, future, latch)
        try:
            pool.monitor.transact(self._begin_wait, wait)
            yield
        finally:
            pool.monitor.transact_or_defer(pool.dispatcher.slots.end_wait, wait)
        if wait.is_deadlocked:
            raise DeadlockError("this task waits for one that cannot run until this one ends")

    def _begin_wait(self, wait: NestedWait, now: float) -> None:
        if self.activity is AVAILABLE:  # a finalizer, or a callback that was added late, is about to block
            self.activity = IN_CALLBACKS
            self._pool.available -= 1
            self._pool.dispatcher.slots.hold_for_callbacks()
        self._pool.dispatcher.slots.begin_wait(wait, now)
