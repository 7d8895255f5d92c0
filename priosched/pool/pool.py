"""The pool: it puts the core and the threads together, and works out what follows from each transaction."""

from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from .. import clock
from ..core.dispatcher import Dispatcher
from ..core.effects import Effects, EffectSink
from ..core.task import Subscriber
from ..errors import DeadlockError
from ..metrics import Metrics
from ..policy import Settings
from ..redaction import logger
from ..rules.shared import LimitStore
from . import parking
from .admission import Admission, broken_pool
from .future import TaskFuture
from .helpers import Helpers
from .hooks import Hook, Hooks
from .lifecycle import Lifecycle, PausedTaskPolicy, Phase
from .limit_thread import LimitThread
from .log import LoggedFailure
from .monitor import REENTERED, Job, Monitor
from .perform import notify_waiters, perform, runs_user_code
from .thread import SchedulerThread, calling_thread, own_thread
from .workers import WorkerPool

_OPEN, _KEEP = Phase.OPEN, PausedTaskPolicy.KEEP  # looking a member up on its enum is slow on Python 3.11
_RETRY_START_AFTER = 0.1  # the seconds after which a worker that could not be started is tried again


class Pool:
    """The implementation behind `Scheduler`. Its threads keep it alive after the `Scheduler` is dropped."""

    def __init__(
        self,
        settings: Settings,
        name: str,
        initializer: Callable[[], object] | None,
        new_limit_store: Callable[[], LimitStore] | None,
    ) -> None:
        self._settings = settings
        self._name = name
        self._initializer = initializer
        self._new_limit_store = new_limit_store
        self._hooks = Hooks()
        self._start_empty()

    def _start_empty(self) -> None:
        settings, hooks, name = self._settings, self._hooks, self._name
        self.monitor = monitor = Monitor(self)
        self._lifecycle = lifecycle = Lifecycle()
        self._sink = sink = EffectSink()
        self._dispatcher = dispatcher = Dispatcher(settings, sink, hooks.by_event, LoggedFailure)
        self._admission = Admission(monitor, lifecycle, dispatcher, settings)
        self._helpers = helpers = Helpers(monitor, lifecycle, dispatcher, settings, hooks, name)
        self._workers = WorkerPool(
            monitor, lifecycle, dispatcher, sink, settings, helpers, name, self._initializer, self._break
        )
        self._limit_thread = None
        if dispatcher.bookings is not None and self._new_limit_store is not None:
            self._limit_thread = LimitThread(
                monitor, lifecycle, dispatcher.bookings, self._new_limit_store, f"{name}_limits"
            )
        self.add = self._admission.add  # `Scheduler` calls this for each task, so it is spared a further call

    def after_fork(self) -> object:
        """Start again with no task and no thread, and return the parent's state.

        The child must keep that state alive, because only the parent may run its finalizers.
        """
        inherited: list[object] = [vars(self).copy()]
        # A worker may have been in the middle of settling its task, which the dispatcher then no longer
        # lists.
        half_settled = [each for task in self._workers.tasks() for each in task.subscribers()]
        for future in {*self._dispatcher.open_subscribers(), *half_settled}:
            assert isinstance(future, TaskFuture)
            if not future.done():
                inherited.append(future._cancel_in_child())
        self._hooks.after_fork()
        self._start_empty()
        return inherited

    # What follows from a transaction. The monitor calls these under the lock.

    def after_action(self, now: float) -> Job | None:
        dispatcher, lifecycle, helpers, sink = self._dispatcher, self._lifecycle, self._helpers, self._sink
        # Fill the free slots, and find a worker for each.
        assigned = dispatcher.dispatch(now)
        if self._admission.blocked.entries or lifecycle.paused_tasks is not _KEEP:
            assigned = self._admit_and_unpause(now)
        if assigned:
            try:
                self._workers.ensure_threads(assigned, now)
            except RuntimeError as error:
                self._handle_start_failure(error, now)
        # See that somebody attends to the clock and to the effects.
        if (
            self._limit_thread is not None
            and (wakeup := self._limit_thread.wake_if_needed(now)) < helpers.timer.wakes_at
        ):
            self._set_timer(wakeup, now)
        if (wakeup := dispatcher.next_wakeup(now)) < helpers.timer.wakes_at:
            self._set_timer(wakeup, now)
        job = None if sink.pending is None else self._job_for(sink.pending)
        if helpers.thread_start_has_failed and helpers.helper_work_due_at() <= now:
            self._workers.work_available.wake_one()
        # Wake the threads that wait in `join`, `shutdown` or `result`.
        if lifecycle.phase is not _OPEN or self.monitor.predicates:
            job = self._check_if_idle(job)
        if to_wake := sink.to_wake:
            for future in to_wake:
                future._wake()
            to_wake.clear()
        sink.pending = None
        return job

    def _admit_and_unpause(self, now: float) -> int:
        """Admit blocked callers, and end indefinite pauses. Returns how many tasks wait for a worker."""
        dispatcher = self._dispatcher
        self._admission.admit_blocked(now)
        # A task may pause the scheduler during shutdown. Keep that pause while something could still call
        # `resume`.
        if self._lifecycle.paused_tasks is not _KEEP and dispatcher.is_stalled() and self._helpers.are_idle():
            self._apply_paused_task_policy(now)
        return dispatcher.dispatch(now)

    def _handle_start_failure(self, error: RuntimeError, now: float) -> None:
        """No thread could be started. Fail the awaited tasks, or all tasks if there is no worker."""
        if len(self._workers):
            while self._dispatcher.fail_awaited(error, self._workers.count_available(), now):
                self._dispatcher.dispatch(now)
            if self._dispatcher.has_assigned() and now + _RETRY_START_AFTER < self._helpers.timer.wakes_at:
                self._set_timer(now + _RETRY_START_AFTER, now)
            return
        self._dispatcher.fail_waiting(error, now)
        if (caller := calling_thread()) is not None:
            caller.exit_when_idle()  # so that a retry of the calling task may find a thread
        if self._admission.blocked.entries and self._admit_and_unpause(now):
            self._handle_start_failure(error, now)

    def _set_timer(self, at: float, now: float) -> None:
        if self._lifecycle.phase is Phase.FINISHED:
            return
        try:
            self._helpers.timer.wake_at(at)
        except RuntimeError as error:
            self._helpers.thread_start_has_failed = True
            self._workers.work_available.wake_all()
            if not len(self._workers):
                self._helpers.timer.reset()
                self._handle_start_failure(error, now)

    def _job_for(self, effects: Effects) -> Job:
        """Choose who carries out a transaction's effects. Usually the calling thread does."""
        if (thread := own_thread(self.monitor)) is not None:
            if not thread.may_run_callbacks() and (
                thread is self._helpers.timer.thread or runs_user_code(effects)
            ):
                return self._helpers.delegate_effects(effects)
        elif any(future._has_waiters() for future in effects.settled) and parking.on_main_thread():
            # This may be a signal handler that has interrupted `wait()`, which then holds locks of its own.
            is_delegated = self._helpers.try_to_run_urgently(partial(notify_waiters, list(effects.settled)))
            return partial(perform, effects, self._hooks, waiters_too=not is_delegated)
        return partial(perform, effects, self._hooks)

    def _check_if_idle(self, job: Job | None) -> Job | None:
        """Finish the shutdown if nothing is left to do. Returns `job`, with whatever this has added to it."""
        if self._lifecycle.phase in (Phase.DRAINING, Phase.STOPPING) and self._is_idle():
            self._lifecycle.advance(Phase.FINISHED)
            self._workers.work_available.wake_all()
            self._helpers.wake_all()
            if self._limit_thread is not None:
                self._limit_thread.wake()
            if self._dispatcher.has_unused_limits():
                job = partial(_warn_of_unused_limits, job)
        self.monitor.check_predicates()
        return job

    def _is_idle(self) -> bool:
        return self._dispatcher.is_idle() and self._helpers.are_idle()

    def recover(self, now: float) -> None:
        self._dispatcher.recover(now)
        self._admission.recover()
        self._workers.recover()
        self._helpers.recover()
        if (effects := self._sink.pending) is not None:
            self.rerun_on_helper(partial(perform, effects, self._hooks), now)
            self._sink.pending = None
        if (job := self.after_action(now)) is not None:
            self.rerun_on_helper(job, now)

    def has_backlog(self) -> bool:
        return self._dispatcher.count_waiting() > 0

    def rerun_on_helper(self, job: Job, now: float) -> None:
        self._helpers.run_urgently(job)

    def _break(self, cause: BaseException, now: float) -> None:
        self._lifecycle.broken_by = cause
        self._lifecycle.advance(Phase.STOPPING)
        self._dispatcher.fail_waiting(broken_pool(cause), now)
        self._dispatcher.stop(now)

    def _apply_paused_task_policy(self, now: float) -> None:
        if self._lifecycle.paused_tasks is PausedTaskPolicy.RUN:
            self._dispatcher.end_indefinite_pauses(now)
        elif self._dispatcher.has_indefinite_pause():
            self._dispatcher.cancel_indefinitely_paused(now)

    # Questions

    @property
    def concurrency(self) -> int:
        return self._settings.concurrency

    @property
    def is_finished(self) -> bool:
        return self._lifecycle.phase is Phase.FINISHED

    def count_waiting(self) -> int:
        return self.monitor.read_locked(self._dispatcher.count_waiting)

    def count_running(self) -> int:
        return self.monitor.read_locked(self._dispatcher.count_running)

    def running_futures(self) -> list[Subscriber]:
        return self.monitor.read_locked(self._dispatcher.running_subscribers)

    def count_unfinished(self) -> int:
        """How many tasks a shutdown would wait for."""
        return self.monitor.read_locked(self._dispatcher.count_unfinished)

    def has_indefinite_pause(self) -> bool:
        return self.monitor.read_locked(self._dispatcher.has_indefinite_pause)

    def is_own_thread(self) -> bool:
        return own_thread(self.monitor) is not None

    def metrics(self) -> Metrics:
        metrics: Metrics = self.monitor.transact(self._read_metrics)
        return self._dispatcher.metrics(clock.now()) if metrics is REENTERED else metrics

    def _read_metrics(self, _: None, now: float) -> Metrics:
        return self._dispatcher.metrics(now)

    # Commands. One that comes from a signal handler in the middle of a transaction takes effect just after
    # it.

    def _find(self, id_or_future: Any) -> Subscriber | None:
        if not isinstance(id_or_future, Future):
            return self._dispatcher.find(id_or_future)
        return (
            id_or_future if isinstance(id_or_future, TaskFuture) and id_or_future._scheduler is self else None
        )

    def cancel(self, id_or_future: Any, running_too: bool) -> bool:
        def cancel(_: None, now: float) -> bool:
            subscriber = self._find(id_or_future)
            return subscriber is not None and self._dispatcher.cancel(subscriber, running_too, now)

        return bool(self.monitor.transact_or_defer(cancel))

    def reprioritize(self, id_or_future: Any, priority: float) -> bool:
        def reprioritize(_: None, now: float) -> bool:
            subscriber = self._find(id_or_future)
            return subscriber is not None and self._dispatcher.reprioritize(subscriber, priority, now)

        return bool(self.monitor.transact_or_defer(reprioritize))

    def pause(self, key: Hashable, seconds: float | None) -> None:
        self.monitor.transact_or_defer(lambda _, now: self._dispatcher.pause(key, seconds, now))

    def resume(self, key: Hashable) -> None:
        self.monitor.transact_or_defer(lambda _, now: self._dispatcher.resume(key, now))

    def configure(self, changes: Mapping[str, Any]) -> None:
        def configure(_: None, now: float) -> None:
            self._dispatcher.configure(changes, now)
            if "concurrency" in changes:
                self._workers.work_available.wake_all()  # some may now be surplus

        self.monitor.transact_or_defer(configure)

    def set_hook(self, event: str, token: object, hook: Hook | None) -> None:
        self.monitor.transact_or_defer(
            lambda _, now: self._sink.drop_after_unlock(self._hooks.set(event, token, hook))
        )

    # Shutting down

    def set_paused_task_policy(self, paused_tasks: PausedTaskPolicy) -> None:
        """Say that no other thread is going to call `resume`."""
        self.monitor.transact_or_defer(self._set_paused_task_policy, paused_tasks)

    def _set_paused_task_policy(self, paused_tasks: PausedTaskPolicy, now: float) -> None:
        if self._lifecycle.set_paused_task_policy(paused_tasks):
            self._apply_paused_task_policy(now)

    def close(self, paused_tasks: PausedTaskPolicy = PausedTaskPolicy.RUN, cancel: bool = False) -> None:
        """Accept no more tasks from outside. With `cancel`, also cancel those that wait."""

        def close(_: None, now: float) -> None:
            self._lifecycle.advance(Phase.STOPPING if cancel else Phase.DRAINING)
            if cancel:
                self._dispatcher.stop(now)
            self._set_paused_task_policy(paused_tasks, now)

        self.monitor.transact_or_defer(close)

    def interrupt(self, abandon: bool) -> None:
        """Signal the running tasks and cancel the waiting ones. With `abandon`, wait for nothing any more."""

        def signal(_: None, now: float) -> None:
            self._lifecycle.advance(Phase.STOPPING)
            self._dispatcher.interrupt(abandon, now)

        # These are two transactions, so that the signals do not wait for a long backlog to be cancelled.
        self.monitor.transact_or_defer(signal)
        self.close(cancel=True)

    def join(self, timeout: float | None) -> bool:
        if self.is_own_thread() or self.monitor.is_held_here():
            raise DeadlockError("a task or a callback cannot wait for its own scheduler to be idle")
        return self.monitor.wait_until(self._is_idle, timeout)

    def wait_for_threads(self) -> None:
        """After `close`: wait for the work, and then for every thread that is not in an abandoned task."""
        if self.is_own_thread():
            raise DeadlockError("a task or a callback cannot wait for its own scheduler to shut down")
        if self.monitor.is_held_here():
            return  # the transaction that this signal handler has interrupted cannot go on until it returns
        self.monitor.wait_until(lambda: self.is_finished)
        for thread in self.monitor.read_locked(self._joinable):
            thread.join()

    def _joinable(self) -> list[SchedulerThread]:
        limit_thread = [] if self._limit_thread is None else self._limit_thread.joinable()
        return [*self._workers.joinable(), *self._helpers.threads(), *limit_thread]


def _warn_of_unused_limits(first: Job | None) -> None:
    if first is not None:
        first()
    logger.warning(
        "this scheduler has limits, but none of its tasks had a key, so they ran with no limit. Pass key=."
    )
