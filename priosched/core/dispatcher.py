"""The dispatcher: it adds, starts, retries and ends tasks. `Slots.fill` assigns them.

    add -> DELAYED -> QUEUED -> ASSIGNED -> RUNNING -> (ended)
              ^          ^                   |  |  |
              +----------+---- a retry ------+  |  +-> ABANDONED -> (ended)
              +----------+---- TIMED_OUT <------+

`task.py` explains the states. The `ReadyQueue` holds the tasks that wait, and `Slots` those that have a slot.
The dispatcher is not thread-safe, and it reads no clock: the pool calls it under one lock, with the time as
an argument. After any change the pool fills the free slots, releases the lock, and then carries out the
effects that have collected in the `EffectSink`.

An exception from a signal handler can cut short any call that the main thread makes, which is any but those
of the workers and the timer. In those calls a task is put in its new place before it is taken from its old
one. So no task is lost, and `recover` can work out everything else again.
"""

from collections.abc import Callable, Container, Hashable, Mapping
from concurrent.futures import CancelledError
from functools import partial
from typing import Any

from ..errors import LimitStoreFailed, Provisional, TaskTimeout
from ..keys import check_storable
from ..limits.cost import ONE, Cost, check_cost_fits, negated
from ..limits.shared import Reply, with_rates
from ..metrics import Metrics
from ..policy import GRACE, Operation, Settings, hidden_key
from ..throttle.feedback import Reaction
from ..throttle.responses import FailedResponse
from ..throttle.retry import (
    CUT_SHORT,
    Action,
    Decision,
    FailedAttempt,
    RefusedTooLong,
    ServiceCall,
    mark_final,
    refusal,
)
from .effects import EffectSink
from .heap import Deadlines, discard
from .key_queue import KeyQueue
from .reactions import Reactions
from .ready_queue import ReadyQueue
from .slots import Slots
from .store_gate import StoreGate
from .subscriptions import Dedupe, Subscriptions
from .task import (
    ABANDONED,
    ASSIGNED,
    CANCELLED,
    DELAYED,
    DONE,
    FAILED,
    INACTIVE,
    ON_A_THREAD,
    QUEUED,
    RUNNING,
    TIMED_OUT,
    AttemptState,
    Failure,
    Subscriber,
    Task,
    TaskOptions,
)


class Dispatcher:
    """Decides which task runs when, and what becomes of it afterwards."""

    def __init__(
        self,
        settings: Settings,
        sink: EffectSink,
        hooked_events: Container[str] = (),
        new_failure: type[Failure] = Failure,
    ) -> None:
        self.settings = settings
        self._sink = sink
        self._hooked_events = hooked_events
        self._new_failure = new_failure
        self._deadlines = Deadlines()
        self.subscriptions = Subscriptions(sink, self._deadlines, hooked_events)
        self._counters = self.subscriptions.counters
        self._dedupe = Dedupe(settings, sink)
        self.ready = ReadyQueue(settings, sink)
        self.keys = self.ready.keys
        self._wakeups, self._warnings = self.ready.wakeups, self.keys.warnings
        self.gate = StoreGate(self.ready) if settings.shares_rates else None
        self.slots = Slots(self.ready, self.gate)
        self.reactions = Reactions(self.ready, self.slots)
        self._serial = 0
        self._is_stopped = False  # whether nothing is queued or retried any more
        self._has_seen_key = self._has_seen_cost = False

    # Questions

    def count_unfinished(self) -> int:
        """How many tasks wait or run, apart from the abandoned ones."""
        return self.ready.size + sum(task.state is not ABANDONED for task in self.slots.tasks)

    def is_idle(self) -> bool:
        """Whether nothing waits, and nothing runs but abandoned tasks."""
        return not self.ready.size and self.slots.are_idle() and (self.gate is None or self.gate.is_idle())

    def has_unused_limits(self) -> bool:
        """Whether tasks have run, and `limits` cannot have applied to any because none had a key."""
        return bool(self.settings.limits) and not self._has_seen_key and self._counters.has_run_tasks()

    def is_stalled(self) -> bool:
        """Whether a pause with no end holds tasks back, and no task or callback is left to resume it."""
        if self._is_stopped or not self.ready.has_indefinite_pause():
            return False
        return self.slots.are_all_waiting() and self.ready.indefinite_pause_blocks_tasks()

    def needs_room(self, task: Task, now: float) -> bool:
        """Whether a new task would wait, and not join a live one or get a kept result."""
        key = task.options and task.options.dedupe_key
        return key is None or not (key in self._dedupe.tasks or self._dedupe.has_result(key, now))

    def has_accepted(self, subscriber: Subscriber) -> bool:
        """Whether `add` has taken effect for this subscriber. It may have, even if it was cut short."""
        return subscriber._task is None or subscriber._task.state is not INACTIVE

    def open_subscribers(self) -> list[Subscriber]:
        tasks = (*self.ready.tasks(), *self.slots.tasks)
        return [subscriber for task in tasks for subscriber in task.subscribers()]

    def next_wakeup(self, now: float) -> float:
        """When `expire` must next be called."""
        at = self._dedupe.next_expiry
        if self.slots.next_loan_at < at:
            at = self.slots.next_loan_at
        if self._warnings.next_look_at < at:
            at = self._warnings.next_look_at
        if self.gate is not None:
            at = min(at, self.gate.next_wakeup())
        if self._wakeups.entries:
            at = min(at, self._wakeups.entries[0][0])
        if self._deadlines.entries:
            at = min(at, self._deadlines.entries[0][0])
        return at

    def metrics(self, now: float) -> Metrics:
        keys = self.keys.metrics(self.slots.counted_in_caps(), self.ready.all, now)
        return self._counters.snapshot(self.ready.size, self.slots.count_running(), keys)

    # A task arrives

    def add(self, task: Task, now: float) -> None:
        self._counters.scheduled += 1
        task.serial = self._serial = self._serial + 1
        task.scheduled_at = task.ready_at = now
        if task.options is None and self.settings.retry is None:
            if self._hooked_events:
                self.subscriptions.emit("queued", task, now)
            task.queue = self.ready.keyless
            if self.ready.size or not self.slots.assign_if_free(task):
                self.ready.put(task, now)
            return
        subscriber, options = task.subscriber, task.options or task.ensure_options()
        assert subscriber is not None
        if isinstance(task.fn, ServiceCall):
            options.history = task.fn.earlier_history
        is_to_run = True
        if subscriber._options or "queued" in self._hooked_events:
            is_to_run = self._subscribe(task, options, now)
        if is_to_run:
            self._set_key(task, options, options.key)
            self._enqueue(task, now + options.delay, now)
        if subscriber._options is not None and subscriber._options.deadline is not None:
            self._settle_if_hopeless(subscriber, None, now)

    def reject(self, task: Task, error: BaseException, now: float) -> None:
        """Fail a new task that may not be added, if its caller cannot be given the error to raise."""
        (subscriber,) = task.subscribers()
        subscriber._options = None  # its id may be another task's
        self._counters.scheduled += 1
        task.serial, task.scheduled_at = 0, now
        self._give_up(task, error, now)

    def _subscribe(self, task: Task, options: TaskOptions, now: float) -> bool:
        """Open a new task's subscription. False if it has joined another task, or has its outcome already."""
        (subscriber,), subscriptions, key = task.subscribers(), self.subscriptions, options.dedupe_key
        subscriptions.open(subscriber)
        if (shared := self._dedupe.tasks.get(key)) and shared.options and shared.options.sharers:
            self._counters.deduped += 1
            shared.options.sharers.add(subscriber)
            subscriber._task, task.subscriber = shared, None
            subscriptions.emit("queued", shared, now, subscriber)
            if task.priority > shared.priority:
                self.ready.set_priority(shared, task.priority, now)
            return False
        subscriptions.emit("queued", task, now, subscriber, delay=options.delay or None)
        deadline = subscriber._options and subscriber._options.deadline
        if deadline and deadline.entry[0] <= now:  # the caller has waited that long for room
            self._fail_for_total_timeout(subscriber, now)
            return False
        if key is not None and self._dedupe.has_result(key, now):
            self._counters.deduped += 1
            subscriptions.settle(task, subscriber, DONE, self._dedupe.results[key][1], now, copy=True)
            return False
        if key is not None:
            self._dedupe.share(task, [subscriber])
        return True

    # A task starts

    def take(self, now: float, worker: str) -> Task | None:
        """Start the next task on the calling worker, if there is one."""
        slots = self.slots
        if not slots.assigned and not slots.fill(now):
            return None
        if self.gate is not None and not self._drop_late_starts(self.gate, now):
            return None
        task = slots.assigned.popleft()
        task.state = RUNNING
        task.attempts += 1
        task.started_at = now
        self._counters.add_queue_time(now - task.ready_at)
        if task.queue.limiting and task.queue.commit(task.cost, task.ready_at, now):
            self.keys.reindex(task.queue, now)
        if task.options is not None and task.options.attempt_timeout is not None:
            task.ensure_attempt().deadline = self._deadlines.add(task, now + task.options.attempt_timeout)
        if "sent" in self._hooked_events:
            self.subscriptions.emit("sent", task, now, worker=worker)
        return task

    # A task's function returns

    def finish(self, task: Task, result: Any, now: float) -> None:
        """A task's function has returned `result`."""
        options = task.options
        if task.attempt is not None or task.subscriber is None or task.attempts > 1:
            return self._finish_attempt(task, result, None, None, now)
        # Most tasks have one caller and one attempt, and have never been signalled, so they need much less.
        self._counters.add_run_time(now - task.started_at)
        if options is not None:
            self._react(task, None, now)
        self.slots.vacate(task)
        self.subscriptions.settle(task, task.subscriber, DONE, result, now)
        if not task.queue.is_bypassed:
            self.keys.reindex(task.queue, now)

    def fail(self, task: Task, error: BaseException, failed: FailedAttempt, now: float) -> None:
        """A task's function has raised `error`."""
        self._finish_attempt(task, None, error, failed, now)

    def _finish_attempt(
        self, task: Task, result: Any, error: BaseException | None, failed: FailedAttempt | None, now: float
    ) -> None:
        self._counters.add_run_time(now - task.started_at)
        queue, was = task.queue, task.state
        is_throttled = failed is not None and failed.is_throttled
        # An attempt that has timed out or been abandoned tells us nothing, unless it was refused.
        decision = self._react(task, failed if was is RUNNING or is_throttled else CUT_SHORT, now)
        attempt = self._end_attempt(task, now)
        if was is ABANDONED:
            self._end(task, CANCELLED, None, now)
        elif was is TIMED_OUT:
            assert attempt is not None
            # If the retry has not been decided yet, the task sleeps until `resolve_timeout` is called.
            self._enqueue_again(task, max(attempt.retry_at, now), now)
        elif error is None or decision is None:  # it has neither, so it has succeeded
            if self._may_keep_result(task) and (not isinstance(task.fn, Operation) or task.fn.cacheable):
                self._dedupe.results[task.ensure_options().dedupe_key] = now, result
                self._dedupe.trim(now)
            self._end(task, DONE, result, now)
        elif attempt is not None and attempt.signalled_at is not None and isinstance(error, CancelledError):
            self._end(task, CANCELLED, None, now)
        elif self._retry_or_end(task, error, decision, now):
            if decision.action is Action.MOVE:
                self._sink.drop_after_unlock(task.key)
                self._set_key(task, task.ensure_options(), decision.new_key)
            elif task.key is None:  # `configure` may have given it retries since it was scheduled
                self._set_key(task, task.ensure_options(), None)
            self._enqueue_again(task, now + decision.delay, now)
            for subscriber in task.subscribers():
                self._settle_if_hopeless(subscriber, error if is_throttled else None, now)
        self.keys.reindex(queue, now)

    def _retry_or_end(self, task: Task, error: BaseException, decision: Decision, now: float) -> bool:
        """Count a retry here. Or end the task and return False, even if its owner is going to retry it."""
        is_resumable = isinstance(task.fn, Operation) and task.fn.is_resumable
        is_unfinished = decision.action is Action.MOVE or (decision.action is Action.RETRY and is_resumable)
        if self._is_stopped and is_unfinished:
            self._end(task, CANCELLED, None, now)
            return False
        if self._is_stopped or decision.action is Action.GIVE_UP:
            self._give_up(task, error, now)
            return False
        if isinstance(task.fn, ServiceCall) and task.fn.is_retried_by_owner:
            self._end(task, DONE, decision, now)  # the owner reads from this result how to retry
            return False
        task.ensure_options().history = decision.history
        self._counters.add_retry()
        pauses = (queue.controller.paused_until - now for queue in task.queue.path)
        self.subscriptions.emit("retry", task, now, error=error, delay=round(max(decision.delay, *pauses), 6))
        return True

    # Time passes

    def expire(self, now: float) -> list[tuple[Task, BaseException]]:
        """Act on all that was due by now. Call `resolve_timeout` for each timed-out attempt returned."""
        self.ready.promote_due(now)
        self._dedupe.trim(now)
        if self._warnings.next_look_at <= now:
            self._warnings.look(now)
        if self.gate is not None and (why := self.gate.expire(now)) is not None:
            for waiting in self.ready.tasks():
                if waiting.state is not DELAYED and self.gate.is_needed(waiting):
                    self._give_up(waiting, LimitStoreFailed(why), now)
        timed_out: list[tuple[Task, BaseException]] = []
        while (deadline := self._deadlines.due(now)) is not None:
            subject = deadline.subject
            self._deadlines.cancel(deadline)
            if isinstance(subject, Subscriber):
                self._fail_for_total_timeout(subject, now)
            elif deadline is subject.attempt.grace_deadline:
                self.slots.note_unresponsive(subject)
            elif subject.state is TIMED_OUT:  # its retry is due, and attempts must not overlap
                error = subject.attempt.timeout_error
                error.args = (f"{error.args[0]}, and was not retried because it has still not returned",)
                self._give_up(subject, error, now)
            else:
                timed_out.append((subject, self._time_out(subject, now)))
        return timed_out

    def _time_out(self, task: Task, now: float) -> BaseException:
        kind = task.fn.timeout_error if isinstance(task.fn, Operation) else TaskTimeout
        error = kind.__new__(kind)  # a subclass's `__init__` would be user code
        seconds = task.ensure_options().attempt_timeout
        error.args = (f"attempt {task.attempts} passed its limit of {seconds:g} s",)
        task.ensure_attempt().timeout_error = error
        task.state = TIMED_OUT
        self._signal(task, now)
        return error

    def resolve_timeout(self, task: Task, error: BaseException, failed: FailedAttempt, now: float) -> None:
        """Say what follows an attempt that has timed out. Its function may have returned by now."""
        if task.state not in (TIMED_OUT, DELAYED):
            return
        decision = self._react(task, failed, now)
        self.keys.reindex(task.queue, now)
        if decision is None or not self._retry_or_end(task, error, decision, now):
            return
        if task.state is DELAYED:
            self._enqueue(task, now + decision.delay, now)
        else:
            attempt = task.ensure_attempt()
            assert attempt.signalled_at is not None
            attempt.retry_at = now + decision.delay
            attempt.deadline = self._deadlines.add(task, max(attempt.retry_at, attempt.signalled_at + GRACE))

    # Commands

    def cancel(self, subscriber: Subscriber, running_too: bool, now: float) -> bool:
        task = subscriber._task
        if task is None or (not running_too and task.state in (ASSIGNED, RUNNING)):
            return False
        self._end(task, CANCELLED, None, now, only=subscriber)
        return True

    def reprioritize(self, subscriber: Subscriber, priority: float, now: float) -> bool:
        task = subscriber._task
        if task is None or task.state in (ASSIGNED, RUNNING):
            return False
        if task.options and task.options.sharers:
            priority = task.options.sharers.set_priority(subscriber, priority)
        self.ready.set_priority(task, priority, now)
        return True

    def adjust_cost(self, key: Hashable, charged_at: float, change: Cost, now: float) -> None:
        """Correct what an attempt under `key` has been charged. A refund is negative."""
        queue = self.keys.queue_of(key)
        queue.adjust(change, charged_at, now)
        if self.gate is not None:
            self.gate.adjust(self.settings.levels(key), change, charged_at)
            self.gate.look_again(queue)
        self.keys.reindex(queue, now)

    def change_account(self, task: Task, even_if_held: bool, now: float) -> bool:
        """Count a running task under the account that its `ServiceCall` now names.

        If that account has to wait, this refunds the attempt instead, and returns False.
        """
        old, new = task.queue, self.keys.queue_of((task.key, task.fn.account))
        is_held = not even_if_held and new.open_at() > now
        if is_held:
            self.adjust_cost(task.key, task.charged_at, negated(task.cost), now)
        elif new is not old and task.state is RUNNING:
            first, *others = task.starts
            old.controller.withdraw(first)
            old.active, new.active = old.active - 1, new.active + 1
            task.queue, start = new, new.controller.start(sum(task.cost.values()), now)
            task.ensure_options().starts = [start, *others]
        self.keys.reindex(old, now)
        self.keys.reindex(new, now)
        return not is_held

    def pause(self, key: Hashable, seconds: float | None, now: float) -> None:
        self.ready.pause(key, seconds, now)
        self._put_back_asks(now)

    def pause_for_service(self, key: Hashable, seconds: float, reason: str, now: float) -> None:
        queue = self.keys.queue_of(key)
        self._warnings.watch(queue, now)
        self._hold_back(queue, Reaction(queue.controller, self.settings, now).pause_key(seconds, reason), now)

    def configure(self, changes: Mapping[str, Any], now: float) -> None:
        self._dedupe.trim(now)  # a longer `dedupe_ttl` must not revive what has expired
        self._sink.drop_after_unlock(self.settings.retry)
        if changes.get("limits") or "default_limit" in changes:
            self._put_back_asks(now)
        self.settings.update(changes)
        self._follow_limits(changes, now)
        self.ready.follow_reserves(now)
        self._dedupe.trim(now)
        self.slots.request_deadlock_check()

    def cancel_indefinitely_paused(self, now: float) -> None:
        """Cancel the tasks that wait in a pause with no end."""
        self._cancel_waiting(self.ready.is_paused_indefinitely, now)

    def stop(self, now: float) -> None:
        """Cancel the tasks that wait, and retry nothing from now on."""
        self._is_stopped = True
        self._cancel_waiting(lambda task: True, now)

    def interrupt(self, abandon: bool, now: float) -> None:
        """Start nothing more, and signal the running tasks. With `abandon`, cancel those too."""
        self._is_stopped = True
        self.pause(None, None, now)
        for task in list(self.slots.tasks):
            is_expendable = abandon or (isinstance(task.fn, Operation) and task.fn.abandon_on_interrupt)
            if task.state is ASSIGNED or is_expendable:
                self._end(task, CANCELLED, None, now)
            else:
                self._signal(task, now)

    def fail_waiting(self, error: BaseException, now: float) -> None:
        """Fail every task that no thread has taken."""
        for task in [*self.slots.assigned, *self.ready.tasks()]:
            self._give_up(task, error, now)

    def fail_awaited(self, error: BaseException, free_threads: int, now: float) -> None:
        """Fail the awaited tasks that none of so many free threads is going to take."""
        while tasks := self.slots.awaited_beyond(free_threads):
            for task in tasks:
                self._give_up(task, error, now)
            self.slots.fill(now)

    def _cancel_waiting(self, selects: Callable[[Task], bool], now: float) -> None:
        """Cancel those that `selects` picks of the tasks whose next attempt has not been given a slot."""
        tasks = self.ready.tasks() + [task for task in self.slots.tasks if task.state is TIMED_OUT]
        for task in filter(selects, reversed(tasks)):  # the last entries of a heap are the cheapest to remove
            self._end(task, CANCELLED, None, now)

    # Rates that are shared through a `limit_store`

    def on_store_replies(self, replies: list[Reply], now: float) -> None:
        assert self.gate is not None
        self.gate.on_replies(replies, partial(self.slots.assign_paid, now), now)

    def _put_back_asks(self, now: float) -> None:
        if self.gate is not None:
            self.gate.put_back_all(now)

    def _drop_late_starts(self, gate: StoreGate, now: float) -> bool:
        """Queue again the first assigned tasks while their permits are too old. False if no task is left."""
        while self.slots.assigned:
            task = self.slots.assigned[0]
            if not (task.options and task.options.paid and now > task.options.paid.start_by):
                return True
            gate.note_late_start(now - task.options.paid.asked_at)
            self._unassign([task], now)
        return False

    # Recovery

    def recover(self, now: float) -> None:
        """Rebuild every heap, table and count, after a call that was cut short.

        A task that was being added stays if it had reached a heap.
        """
        tasks = dict.fromkeys([*self.ready.tasks(removed_too=True), *self.slots.tasks])
        self.ready.clear(now)
        if self.gate is not None:
            self.gate.clear()
        self.slots.recover()
        self._deadlines.rebuild([e for e in self._deadlines.entries if isinstance(e[2].subject, Task)])
        self.subscriptions.forget_all()
        self._dedupe.tasks.clear()
        waiting = [task for task in tasks if self._recover_task(task, now)]
        for task in sorted(waiting, key=lambda task: task.serial):
            self.ready.put(task, now)
        self.keys.follow_limits(None, self.slots.counted_in_caps(), now)
        self._dedupe.trim(now)
        if self._is_stopped:
            self.stop(now)

    def _recover_task(self, task: Task, now: float) -> bool:
        """Record a task's subscribers again, and say whether it is to wait."""
        subscribers = self.subscriptions.recover(task)
        options = task.ensure_options()
        if options.sharers is not None:
            self._dedupe.share(task, subscribers)
        elif not subscribers:
            task.subscriber = None
        if task.state in ON_A_THREAD:
            if not subscribers:
                options.sharers = None
                self._withdraw(task, now)
            return False
        task.state, task.entry, task.attempt, options.paid = INACTIVE, None, None, None
        return bool(subscribers)

    # Into the queue

    def objection_to(self, task: Task) -> Exception | None:
        """Why the task's limits could never let it start, if they could not."""
        if self.gate is None and not self.settings.has_had_units and task.cost is ONE:
            return None  # a cost of 1 passes any limit that has no unit
        try:
            check_cost_fits(task.cost, levels := self.settings.levels(task.key))
            for level in with_rates(levels) if self.gate else ():
                check_storable(level.key)
        except (TypeError, ValueError) as error:
            return error.with_traceback(None)
        return None

    def _set_key(self, task: Task, options: TaskOptions, key: Hashable) -> None:
        options.key, options.starts = key, ()
        self._has_seen_cost |= options.cost is not ONE
        if key is None:
            key = hidden_key(key, task.retry_under(self.settings))
        else:
            self._has_seen_key = True
        account = task.fn.account if isinstance(task.fn, ServiceCall) else None
        task.queue = self.keys.queue_of(key if account is None else (key, account))

    def _enqueue(self, task: Task, ready_at: float, now: float, has_turn: bool = False) -> None:
        if self._is_stopped:
            return self._end(task, CANCELLED, None, now)
        task.ready_at = ready_at
        self.ready.put(task, now, has_turn)
        if self.slots.waits:
            self.slots.request_deadlock_check()
        self._fail_if_refused(task, now)

    def _enqueue_again(self, task: Task, ready_at: float, now: float, has_turn: bool = False) -> None:
        """Queue a task that has had a slot. Its key or its limits may have changed since it was accepted."""
        self._enqueue(task, ready_at, now, has_turn)
        if task.state is not INACTIVE:
            self._fail_if_objected(task, now)

    def _fail_if_objected(self, task: Task, now: float) -> None:
        if (error := self.objection_to(task)) is not None:
            self._give_up(task, error, now)

    def _fail_if_refused(self, task: Task, now: float) -> None:
        for queue in task.queue.path:
            if (until := queue.controller.refused_until) > now and until > task.ready_at:
                return self._give_up(task, refusal(until - now, queue.controller.reason), now)

    def _unassign(self, tasks: list[Task], now: float) -> None:
        """Queue again tasks that were about to start. They are to be given in the order chosen."""
        for task in reversed(tasks):
            self._end_attempt(task, now)
            self._enqueue_again(task, task.ready_at, now, has_turn=True)
            self.keys.reindex(task.queue, now)

    def _follow_limits(self, changes: Mapping[str, Any], now: float) -> None:
        keys, is_default = changes.get("limits", {}), "default_limit" in changes
        self.keys.follow_limits(None if is_default else keys, self.slots.counted_in_caps(), now)
        # A cost of 1 passes any limit that has no unit, so most changes need no look at the waiting tasks.
        limits = [limit for key in keys for limit in self.settings.limits_of(key)]
        limits += self.settings.default_limit if is_default else ()
        if any(limit.rate and (limit.unit or self._has_seen_cost or self.gate) for limit in limits):
            queues = filter(None, map(self.keys.find, keys))
            waiting = {task: None for queue in queues for task in queue.waiting_tasks()}
            for task in self.ready.tasks() if is_default else waiting:
                self._fail_if_objected(task, now)

    # What an attempt's end means for the other tasks of its key

    def _react(self, task: Task, failed: FailedAttempt | None, now: float) -> Decision | None:
        """`failed` and the result are None after a success. The task must still keep its key in use."""
        reactions = self.reactions.tell(task, failed, now)
        for queue, reaction in reactions:
            if reaction.pause is not None or reaction.refused_for is not None:
                self._hold_back(queue, reaction, now)
        return None if failed is None else self.reactions.decide(task, failed, reactions, now)

    def _hold_back(self, queue: KeyQueue, reaction: Reaction, now: float) -> None:
        """A pause also holds back the key's tasks that were about to start."""
        self._put_back_asks(now)
        controller = queue.controller
        if controller.refused_until > now:
            for task in list(queue.waiting_tasks()):
                self._fail_if_refused(task, now)
        self._unassign([task for task in self.slots.assigned if queue in task.queue.path], now)
        if reaction.refused_for is not None:
            for task in list(queue.waiting_tasks()):
                error = refusal(reaction.refused_for, controller.reason, RefusedTooLong, queue.public.key)
                self._give_up(task, error, now)
        for subject in self._deadlines.subjects_until(controller.paused_until):
            if isinstance(subject, Subscriber) and subject._task and queue in subject._task.queue.path:
                self._settle_if_hopeless(subject, None, now)
        self.keys.reindex(queue, now)

    def _settle_if_hopeless(self, subscriber: Subscriber, error: BaseException | None, now: float) -> None:
        """Settle a caller whose `total_timeout` would end before the pause of its waiting task does.

        `error` is that of the attempt which has just failed, if one has.
        """
        task, deadline = subscriber._task, subscriber._options and subscriber._options.deadline
        if task is None or not deadline or task.state not in (QUEUED, DELAYED):
            return
        controller = max((queue.controller for queue in task.queue.path), key=lambda its: its.paused_until)
        until = max(controller.paused_until, now if error is None else task.ready_at)
        if until <= now or until < deadline.entry[0] or (controller.is_mixed and not task.attempts):
            return
        if not isinstance(error, Provisional):
            wait = f"{until - now:,.1f} s ({controller.reason})"
            cause, error = error, TaskTimeout(f"the task has to wait for {wait}, past its total_timeout")
            error.__cause__ = cause
        self._give_up(task, error, now, only=subscriber)

    # A task ends

    def _may_keep_result(self, task: Task) -> bool:
        return self.settings.dedupe_ttl > 0 and task.options is not None and task.options.sharers is not None

    def _give_up(self, task: Task, error: BaseException, now: float, only: Subscriber | None = None) -> None:
        if isinstance(error, FailedResponse):
            mark_final(error.result)
        if isinstance(error, Provisional):
            return self._end(task, DONE, error.result, now, only)
        if isinstance(task.fn, Operation) and task.fn.failure_is_final and task.attempts:
            mark_final(error)
        unlogged_fn = None if "error" in self._hooked_events else task.fn  # a hook counts as reading it
        self._end(task, FAILED, self._new_failure(error, unlogged_fn), now, only)

    def _end(self, task: Task, status: int, value: Any, now: float, only: Subscriber | None = None) -> None:
        """Give an outcome to all of a task's subscribers, or `only` to one. The task ends with the last."""
        subscribers = task.subscribers() if only is None else [only]
        count = len((task.options and task.options.sharers) or subscribers)
        copy = count > 1 or self._may_keep_result(task)
        for subscriber in subscribers:
            self.subscriptions.settle(task, subscriber, status, value, now, copy)
        self._sink.drop_after_unlock(subscribers)
        if count == len(subscribers):
            self._withdraw(task, now)

    def _withdraw(self, task: Task, now: float) -> None:
        """Remove a task that has no subscriber left, from whatever state. One that runs is abandoned."""
        options, state = task.options, task.state
        if options is not None and options.sharers is not None:
            discard(self._dedupe.tasks, options.dedupe_key)
            options.sharers = None  # another task may take the key while this one still runs
        if state in ON_A_THREAD:
            task.state = ABANDONED
            self._deadlines.cancel(task.ensure_attempt().deadline)
            return self._signal(task, now)
        if state is ASSIGNED:
            self._end_attempt(task, now)
            self.keys.reindex(task.queue, now)
        elif state is not INACTIVE:
            self.ready.remove(task, now)
            task.state = INACTIVE
        # A tombstone may keep the task alive, but must not keep the user's objects.
        self._sink.drop_after_unlock((task.fn, task.args, task.kwargs, task.context, options))
        task.fn = task.kwargs = task.context = task.options = None
        task.args = ()

    def _signal(self, task: Task, now: float) -> None:
        """Ask a task that is on a thread to stop."""
        attempt = task.ensure_attempt()
        if attempt.signalled_at is None:
            if isinstance(task.fn, ServiceCall):
                task.fn.was_signalled = True
            if attempt.handle is not None:
                self._sink.effects().signalled.append(attempt.handle)
            attempt.signalled_at = now
        if attempt.grace_deadline is None and task.state is not RUNNING:
            attempt.grace_deadline = self._deadlines.add(task, attempt.signalled_at + GRACE)

    def _end_attempt(self, task: Task, now: float) -> AttemptState | None:
        """The caller is to `reindex` the task's key, but only once the task has been queued again."""
        if paid := task.options and task.options.paid:
            task.ensure_options().paid = None
            if task.state is ASSIGNED:
                self.adjust_cost(task.key, paid.asked_at, negated(task.cost), now)
        self.slots.vacate(task)
        attempt, task.attempt = task.attempt, None
        if attempt is not None:
            self._deadlines.cancel(attempt.deadline)
            self._deadlines.cancel(attempt.grace_deadline)
            self._sink.drop_after_unlock(attempt)
        return attempt

    def _fail_for_total_timeout(self, subscriber: Subscriber, now: float) -> None:
        assert subscriber._task is not None and subscriber._options is not None
        error = TaskTimeout(f"the task passed its total_timeout of {subscriber._options.total_timeout:g} s")
        self._give_up(subscriber._task, error, now, only=subscriber)
