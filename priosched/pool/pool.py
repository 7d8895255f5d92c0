"""The pool: it puts the core and the threads together, and works out what follows from each transaction."""

from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from .. import clock
from ..core.dispatcher import Dispatcher
from ..core.effects import Effects, EffectSink
from ..errors import DeadlockError
from ..limits.shared import LimitStore
from ..metrics import Metrics
from ..policy import Settings
from ..redaction import logger
from . import parking
from .admission import KEEP, OPEN, Admission, Lifecycle, PausedTaskPolicy, Phase
from .batch_link import BatchLink
from .future import TaskFuture
from .helpers import Helpers
from .monitor import REENTERED, AfterUnlock, Monitor
from .perform import Hook, Hooks, LoggedFailure, notify_waiters, perform, runs_user_code
from .slot import Holder
from .thread import acting_thread, own_thread
from .workers import WorkerPool

T = TypeVar("T")


class Pool:
    """The implementation behind `Scheduler`. Its threads keep it alive after the `Scheduler` is dropped."""

    def __init__(self, settings: Settings, new_limit_store: Callable[[], LimitStore] | None) -> None:
        self.settings, self._new_limit_store, self._hooks = settings, new_limit_store, Hooks()
        self._start_empty()

    def _start_empty(self) -> None:
        self.monitor = monitor = Monitor(self)
        self._lifecycle = lifecycle = Lifecycle()
        self._sink = EffectSink()
        self._dispatcher = Dispatcher(self.settings, self._sink, self._hooks.by_event, LoggedFailure)
        self._admission = Admission(monitor, lifecycle, self._dispatcher)
        limit_store = self._new_limit_store and self._new_limit_store()
        self._helpers = Helpers(monitor, lifecycle, self._dispatcher, self._hooks, limit_store)
        self._workers = WorkerPool(self._helpers, self._sink)
        self.add = self._admission.add  # `Scheduler` calls this for each task, so it is spared a further call

    def after_fork(self) -> object:
        """Start again with no task and no thread, and return the parent's state.

        The child must keep that state alive, because only the parent may run its finalizers.
        """
        inherited: list[object] = [vars(self).copy()]
        # A worker may have been settling its task, which the dispatcher then no longer lists.
        half_settled = [each for task in self._workers.tasks() for each in task.subscribers()]
        for future in {*self._dispatcher.open_subscribers(), *half_settled}:
            assert isinstance(future, TaskFuture)
            if not future.done():
                inherited.append(future._cancel_in_child())
        self._hooks.after_fork()
        self._start_empty()
        return inherited

    # What follows from a transaction. The monitor calls these under the lock.

    def after_action(self, now: float) -> AfterUnlock | None:
        dispatcher, lifecycle, helpers = self._dispatcher, self._lifecycle, self._helpers
        # Fill the free slots, and find a worker for each.
        assigned = dispatcher.slots.fill(now)
        if self._admission.blocked.entries or lifecycle.paused_tasks is not KEEP:
            assigned = self._admit_and_unpause(now)
        if helpers.timer is None and self._needs_timer():
            helpers.start()
        if assigned and (assigned > self._workers.available or self._workers.work_available.needs_waking):
            self._workers.ensure_threads(assigned, now)
        # See that somebody attends to the store, to the clock and to the effects.
        if dispatcher.gate is not None:
            helpers.attend_to_store(dispatcher.gate, now)
        if (wakeup := dispatcher.next_wakeup(now)) < helpers.wakes_at:
            helpers.wake_at(wakeup)
        sink = self._sink
        job = None if sink.pending is None else self._job_for(sink.pending)
        # Wake the threads that wait in `join`, `shutdown` or `result`.
        if (lifecycle.phase is not OPEN or self.monitor.predicates) and not dispatcher.ready.size:
            job = self._check_if_idle(job)
        if to_wake := sink.to_wake:
            for future in to_wake:
                future._wake()
            to_wake.clear()
        sink.pending = None
        return helpers.starter.take_requested(job) if helpers.starter.requested else job

    def _admit_and_unpause(self, now: float) -> int:
        """Admit blocked callers, and end indefinite pauses. Returns how many tasks wait for a worker."""
        dispatcher = self._dispatcher
        self._admission.admit_blocked(now)
        # A pause that a task begins during shutdown is kept while something could still call `resume`.
        if self._lifecycle.paused_tasks is not KEEP and dispatcher.is_stalled() and self._helpers.are_idle():
            self._apply_paused_task_policy(now)
        return dispatcher.slots.fill(now)

    def _needs_timer(self) -> bool:
        """After a refusal, only a new task is a reason to try again."""
        slots, was_refused = self._dispatcher.slots, self._helpers.was_timer_refused
        return bool(self._dispatcher.ready.size or slots.assigned or (slots.tasks and not was_refused))

    def _job_for(self, effects: Effects) -> AfterUnlock:
        """Choose who carries out a transaction's effects. Usually the calling thread does."""
        if (thread := own_thread(self.monitor)) is not None:
            if not thread.may_run_callbacks() and (thread is self._helpers.timer or runs_user_code(effects)):
                return self._helpers.delegate_effects(effects)
        elif any(future._has_waiters() for future in effects.settled) and parking.on_main_thread():
            # This may be a signal handler that has interrupted `wait()`, which then holds locks of its own.
            self._helpers.run_urgently(partial(notify_waiters, list(effects.settled)))
            return partial(perform, effects, self._hooks, waiters_too=False)
        return partial(perform, effects, self._hooks)

    def _check_if_idle(self, job: AfterUnlock | None) -> AfterUnlock | None:
        """Finish the shutdown if nothing is left to do. Returns `job`, with whatever this has added to it."""
        if self._lifecycle.phase in (Phase.DRAINING, Phase.STOPPING) and self._is_idle():
            self._lifecycle.advance(Phase.FINISHED)
            self.monitor.wake_all()
            if self._dispatcher.has_unused_limits():
                job = partial(_warn_of_unused_limits, job)
        self.monitor.check_predicates()
        return job

    def _is_idle(self) -> bool:
        return self._dispatcher.is_idle() and self._helpers.are_idle()

    def recover(self, now: float) -> None:
        self._dispatcher.recover(now)
        self._admission.recover()
        effects = self._sink.pending
        self.rerun_on_helper(None if effects is None else partial(perform, effects, self._hooks), now)
        self._sink.pending = None

    def has_backlog(self) -> bool:
        return self._dispatcher.ready.size > 0

    def rerun_on_helper(self, job: AfterUnlock | None, now: float) -> None:
        self._helpers.starter.forget_expected(now)
        self._workers.recover()
        self._helpers.recover()
        if job is not None:
            self._helpers.run_urgently(job)

    def _apply_paused_task_policy(self, now: float) -> None:
        if self._lifecycle.paused_tasks is PausedTaskPolicy.RUN:
            self._dispatcher.ready.end_indefinite_pauses(now)
        elif self._dispatcher.ready.has_indefinite_pause():
            self._dispatcher.cancel_indefinitely_paused(now)

    # Questions

    @property
    def is_finished(self) -> bool:
        return self._lifecycle.phase is Phase.FINISHED

    def read(self, question: Callable[[Dispatcher], T]) -> T:
        """Ask the core something, under the lock."""
        return self.monitor.read_locked(lambda: question(self._dispatcher))

    def begin_batch(self) -> BatchLink:
        self.settings.is_batch = True
        return BatchLink(self.monitor, self._lifecycle, self._dispatcher)

    def is_own_thread(self) -> bool:
        return own_thread(self.monitor) is not None

    def metrics(self) -> Metrics:
        metrics: Metrics = self.monitor.transact(lambda _, now: self._dispatcher.metrics(now))
        return self._dispatcher.metrics(clock.now()) if metrics is REENTERED else metrics

    # Commands. One from a signal handler in the middle of a transaction takes effect just after that.

    def _change_task(self, id_or_future: Any, change: Callable[..., bool], to: object) -> bool:
        """Call `change(subscriber, to, now)`. False if this scheduler has no such task."""

        def find_and_change(_: None, now: float) -> bool:
            if isinstance(id_or_future, Future):
                is_own = isinstance(id_or_future, TaskFuture) and id_or_future._scheduler is self
                return is_own and change(id_or_future, to, now)
            subscriber = self._dispatcher.subscriptions.by_id.get(id_or_future)
            return subscriber is not None and change(subscriber, to, now)

        return bool(self.monitor.transact_or_defer(find_and_change))

    def cancel(self, id_or_future: Any, running_too: bool) -> bool:
        return self._change_task(id_or_future, self._dispatcher.cancel, running_too)

    def reprioritize(self, id_or_future: Any, priority: float) -> bool:
        return self._change_task(id_or_future, self._dispatcher.reprioritize, priority)

    def pause(self, key: Hashable, seconds: float | None) -> None:
        self.monitor.transact_or_defer(lambda _, now: self._dispatcher.pause(key, seconds, now))

    def resume(self, key: Hashable) -> None:
        self.monitor.transact_or_defer(lambda _, now: self._dispatcher.ready.resume(key, now))

    def configure(self, changes: Mapping[str, Any]) -> None:
        def configure(_: None, now: float) -> None:
            self._dispatcher.configure(changes, now)
            if "concurrency" in changes:
                self._workers.work_available.wake_all()  # some may now be surplus

        self.settings.check(changes)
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
        if paused_tasks > self._lifecycle.paused_tasks:
            self._lifecycle.paused_tasks = paused_tasks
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
        is_in_slot = timeout is None and acting_thread(self.monitor) is not None
        if is_in_slot or self.is_own_thread() or self.monitor.is_held_here():
            raise DeadlockError("a task, a slot or a callback cannot wait for its own scheduler to be idle")
        return self.monitor.wait_until(self._is_idle, timeout)

    def give_back_slots(self, is_last_thread: bool = False) -> None:
        """Before a shutdown waits for the `slot` blocks, end those that might keep it waiting for ever."""
        for each in self.read(lambda core: [task.fn for task in core.slots.tasks]):
            if isinstance(each, Holder) and each.may_never_end(is_last_thread):
                each.leave()

    def wait_for_threads(self) -> None:
        """After `close`: wait for the work, and then for every thread that is not in an abandoned task."""
        if self.is_own_thread():
            raise DeadlockError("a task or a callback cannot wait for its own scheduler to shut down")
        if self.monitor.is_held_here():
            return  # the transaction that this signal handler has interrupted cannot go on until it returns
        while not self.is_finished:
            self.give_back_slots()
            self.monitor.wait_until(lambda: self.is_finished, parking.SLICE)
        threads = self.monitor.read_locked(lambda: [*self._workers.joinable(), *self._helpers.joinable()])
        for thread in threads * 2:  # one of them may still have been starting another
            thread.join()


def _warn_of_unused_limits(first: AfterUnlock | None) -> None:
    if first is not None:
        first()
    logger.warning(
        "this scheduler has limits, but none of its tasks had a key, so they ran with no limit. Pass key=."
    )
