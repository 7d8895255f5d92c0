"""The dispatcher: every change of a task's state begins here.

    add -> DELAYED -> QUEUED -> ASSIGNED -> RUNNING -> (ended)
              ^          ^                   |  |  |
              +----------+---- a retry ------+  |  +-> ABANDONED -> (ended)
              +----------+---- TIMED_OUT <------+

`task.py` explains the states, and `queueing.py`, `reactions.py` and `endings.py` have the steps into the
queue, after an attempt, and at the end. The dispatcher is not thread-safe, and it reads no clock: the pool
calls it under one lock, with the time as an argument. After any change the pool calls `dispatch`, releases
the lock, and then carries out the effects that have collected in the `EffectSink`.

An exception from a signal handler can cut short any call that the main thread makes, which is any but those
of the workers and the timer. In those calls a task is put in its new place before it is taken from its old
one. So no task is lost, and `recover` can work out everything else again.
"""

import math
from collections.abc import Callable, Container, Hashable, Mapping
from concurrent.futures import CancelledError
from typing import Any

from ..errors import TaskTimeout
from ..metrics import Metrics
from ..policy import Operation, Settings
from ..rules.cost import Charge, Cost
from ..rules.feedback import Reaction
from ..rules.retry import CUT_SHORT, Action, Decision
from ..rules.shared import with_rates
from ..rules.verdict import Kind
from . import dedupe
from .bookings import Bookings
from .counters import Counters
from .deadlines import Deadlines
from .effects import EffectSink
from .endings import GRACE, Endings
from .nested import NestedWait
from .queueing import Queueing
from .reactions import Reactions
from .ready_queue import ReadyQueue
from .slots import Slots
from .subscriptions import NewFailure, Subscriptions
from .task import (
    ABANDONED,
    ASSIGNED,
    CANCELLED,
    DELAYED,
    DONE,
    FAILED,
    INACTIVE,
    ON_A_THREAD,
    RUNNING,
    TIMED_OUT,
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
        new_failure: NewFailure = Failure,
    ) -> None:
        self._settings = settings
        self._sink = sink
        self._hooked_events = hooked_events
        self._counters = Counters()
        self._deadlines = Deadlines()
        self._subscriptions = Subscriptions(sink, self._deadlines, self._counters, hooked_events, new_failure)
        self._dedupe = dedupe.Dedupe(settings, sink)
        self._ready = ReadyQueue(settings, sink)
        self._keys = self._ready.keys
        self.bookings = Bookings(settings, self._ready) if settings.shares_rates else None
        self._slots = Slots(settings, self._ready, self.bookings, sink)
        self._endings = Endings(
            settings, sink, self._deadlines, self._subscriptions, self._dedupe, self._ready, self._slots,
            self.bookings,
        )  # fmt: skip
        self._queueing = Queueing(settings, self._ready, self._slots, self.bookings, self._endings)
        self._reactions = Reactions(
            settings, sink, self._deadlines, self._ready, self._slots, self._queueing, self._endings
        )
        self.objection_to = self._queueing.objection_to
        self._serial = 0

    # Questions

    def count_waiting(self) -> int:
        return self._ready.size

    def count_running(self) -> int:
        return self._slots.count_running()

    def count_unfinished(self) -> int:
        """How many tasks wait or run, apart from the abandoned ones."""
        return self._ready.size + sum(task.state is not ABANDONED for task in self._slots.tasks)

    def has_assigned(self) -> bool:
        return bool(self._slots.assigned)

    def count_waits(self) -> int:
        return self._slots.count_waits()

    def is_idle(self) -> bool:
        """Whether nothing waits, and nothing runs but abandoned tasks."""
        return (
            not self._ready.size
            and self._slots.are_idle()
            and (self.bookings is None or self.bookings.is_idle())
        )

    def has_unused_limits(self) -> bool:
        """Whether tasks have run, and `limits` cannot have applied to any because none had a key."""
        return (
            bool(self._settings.limits) and not self._queueing.has_seen_key and self._counters.has_run_tasks()
        )

    def has_indefinite_pause(self) -> bool:
        """Whether there is a pause with no end."""
        return self._ready.has_indefinite_pause()

    def is_stalled(self) -> bool:
        """Whether a pause with no end holds tasks back, and no task or callback is left to resume it."""
        ready = self._ready
        if self._queueing.is_stopped or not ready.has_indefinite_pause() or not self.count_waiting():
            return False
        return self._slots.are_all_waiting() and ready.indefinite_pause_blocks_tasks()

    def find(self, id: Hashable) -> Subscriber | None:
        return self._subscriptions.find(id)

    def can_share(self, dedupe_key: Hashable, now: float) -> bool:
        """Whether a task with this key would join a live one or get a kept result, and so need no room."""
        return self._dedupe.live_task(dedupe_key) is not None or self._dedupe.has_result(dedupe_key, now)

    def has_accepted(self, subscriber: Subscriber) -> bool:
        """Whether `add` has taken effect for this subscriber. It may have, even if it was cut short."""
        return subscriber._task is None or subscriber._task.state is not INACTIVE

    def open_subscribers(self) -> list[Subscriber]:
        tasks = (*self._ready.tasks(), *self._slots.tasks)
        return [subscriber for task in tasks for subscriber in task.subscribers()]

    def running_subscribers(self) -> list[Subscriber]:
        tasks = (task for task in self._slots.tasks if task.state in (ASSIGNED, RUNNING))
        return [subscriber for task in tasks for subscriber in task.subscribers()]

    def next_wakeup(self, now: float) -> float:
        """When `expire` must next be called."""
        at = self._dedupe.next_expiry
        if self._slots.next_loan_at < at:
            at = self._slots.next_loan_at
        if self.bookings is not None:
            at = min(at, self.bookings.next_wakeup(now))
        if wakeups := self._ready.wakeups.entries:
            at = min(at, wakeups[0][0])
        if deadlines := self._deadlines.entries:
            at = min(at, deadlines[0][0])
        return at

    def metrics(self, now: float) -> Metrics:
        return self._counters.snapshot(
            self.count_waiting(), self.count_running(), self._keys.metrics(self._slots.counted_in_caps(), now)
        )

    # A task arrives

    def add(self, task: Task, now: float) -> None:
        self._counters.scheduled += 1
        task.serial = self._serial = self._serial + 1
        task.scheduled_at = task.ready_at = now
        options = task.options
        if options is None:
            if self._hooked_events:
                self._subscriptions.emit("queued", task, now)
            task.queue = self._ready.keyless
            if not self._slots.assign_if_free(task):
                self._ready.put(task, now)
            return
        (subscriber,) = task.subscribers()
        if self._subscribe(task, options, now):
            self._queueing.set_key(task, options.key)
            self._queueing.enqueue(task, now + options.delay, now)
        self._reactions.settle_if_hopeless(subscriber, None, now)

    def reject(self, task: Task, error: BaseException, now: float) -> None:
        """Fail a new task that may not be added, if its caller cannot be given the error to raise."""
        (subscriber,) = task.subscribers()
        subscriber._options = None  # its id may be another task's
        self._counters.scheduled += 1
        task.serial, task.scheduled_at = 0, now
        self._subscriptions.settle(task, subscriber, FAILED, self._subscriptions.failure(task, error), now)

    def _subscribe(self, task: Task, options: TaskOptions, now: float) -> bool:
        """Open a new task's subscription. False if it has joined another task, or has its outcome already."""
        (subscriber,), subscriptions, key = task.subscribers(), self._subscriptions, options.dedupe_key
        subscriptions.open(subscriber)
        if key is not None and (shared := self._dedupe.live_task(key)) is not None:
            self._counters.deduped += 1
            dedupe.add_subscriber(shared, subscriber)
            subscriber._task, task.subscriber = shared, None
            subscriptions.emit("queued", shared, now, subscriber)
            if task.priority > shared.priority:
                self._ready.set_priority(shared, task.priority, now)
            return False
        subscriptions.emit("queued", task, now, subscriber, delay=options.delay or None)
        deadline = subscriber._options and subscriber._options.deadline
        if deadline and deadline.entry[0] <= now:  # the caller has waited that long for room
            subscriptions.settle(task, subscriber, FAILED, self._endings.total_timeout(task, subscriber), now)
            return False
        if key is not None and self._dedupe.has_result(key, now):
            self._counters.deduped += 1
            subscriptions.settle(task, subscriber, DONE, self._dedupe.result(key), now, copy=True)
            return False
        if key is not None:
            self._dedupe.share(task, [subscriber])
        return True

    # A task starts

    def dispatch(self, now: float) -> int:
        """Fill the free slots, and return how many tasks wait for a worker to `take` them."""
        return self._slots.fill(now)

    def take(self, now: float, worker: str) -> Task | None:
        """Start the next task on the calling worker, if there is one."""
        slots = self._slots
        if not slots.assigned and not slots.fill(now):
            return None
        if self.bookings is not None and not self._drop_late_bookings(self.bookings, now):
            return None
        task = slots.assigned.popleft()
        task.state = RUNNING
        task.attempts += 1
        task.started_at = now
        self._counters.add_queue_time(now - task.ready_at)
        if not task.queue.bypasses_limiter and task.queue.commit(task.cost, task.ready_at, now):
            self._keys.reindex(task.queue, now)
        if task.options is not None and task.options.attempt_timeout is not None:
            task.ensure_attempt().deadline = self._deadlines.add(task, now + task.options.attempt_timeout)
        if self._hooked_events:
            self._subscriptions.emit("sent", task, now, worker=worker)
        return task

    def _drop_late_bookings(self, bookings: Bookings, now: float) -> bool:
        """Queue again the first assigned tasks while their booked time is over. False if no task is left."""
        while self._slots.assigned and not bookings.use(task := self._slots.assigned[0], now):
            self._queueing.unassign([task], now)
        return bool(self._slots.assigned)

    def set_cost(self, key: Hashable, charge: Charge, cost: Cost, now: float) -> None:
        """Replace what an attempt under `key` has been charged."""
        queue = self._keys.queue_of(key)
        for at, change in charge.replace(cost, now):
            queue.adjust(change, at, now)
            if self.bookings is not None:
                self.bookings.adjust(with_rates(self._settings.levels(key)), change, at, now)
        self._keys.reindex(queue, now)

    def attach_handle(self, task: Task, new_handle: Callable[[bool], Any]) -> Any:
        """Return the handle that signals a running task. `new_handle` is told if it is signalled already."""
        attempt = task.ensure_attempt()
        if attempt.handle is None:
            attempt.handle = new_handle(attempt.signalled_at is not None)
        return attempt.handle

    def begin_wait(self, wait: NestedWait) -> None:
        self._slots.begin_wait(wait)

    def end_wait(self, wait: NestedWait) -> None:
        self._slots.end_wait(wait)

    def hold_slot(self) -> None:
        """Keep a slot for a worker that has callbacks to run, as it can take no task until `release_slot`."""
        self._slots.hold_for_callbacks()

    def release_slot(self) -> None:
        self._slots.release_from_callbacks()

    # A task's function returns

    def finish(self, task: Task, result: Any, now: float) -> None:
        """A task's function has returned `result`."""
        if task.attempt is not None or task.options is not None:
            self._finish_attempt(task, result, None, None, now)
            return
        # A plain task that has never been signalled, as most are, needs much less.
        self._counters.add_run_time(now - task.started_at)
        self._slots.vacate(task)
        assert task.subscriber is not None
        self._subscriptions.settle(task, task.subscriber, DONE, result, now)
        if not task.queue.bypasses_limiter:
            self._keys.reindex(task.queue, now)

    def fail(self, task: Task, error: BaseException, decision: Decision, now: float) -> None:
        """A task's function has raised `error`."""
        self._finish_attempt(task, None, error, decision, now)

    def _finish_attempt(
        self, task: Task, result: Any, error: BaseException | None, decision: Decision | None, now: float
    ) -> None:
        self._counters.add_run_time(now - task.started_at)
        queue, was = task.queue, task.state
        is_throttled = (
            decision is not None and decision.verdict is not None and decision.verdict.kind is Kind.THROTTLED
        )
        reaction = self._reactions.on_attempt_end(
            task, error, decision if was is RUNNING or is_throttled else CUT_SHORT, now
        )
        decision = reaction.decision
        attempt = self._endings.end_attempt(task, now)
        if was is ABANDONED:
            self._endings.end(task, CANCELLED, None, now)
        elif was is TIMED_OUT:
            assert attempt is not None
            # If the retry has not been decided yet, the task sleeps until `resolve_timeout` is called.
            self._queueing.enqueue_again(
                task, math.inf if attempt.retry_at is None else max(attempt.retry_at, now), now
            )
        elif error is None or decision is None:
            self._endings.succeed(task, result, now)
        elif attempt is not None and attempt.signalled_at is not None and isinstance(error, CancelledError):
            self._endings.end(task, CANCELLED, None, now)
        elif self._retry_or_end(task, error, reaction, now):
            if decision.action is Action.MOVE:
                self._sink.drop_after_unlock(task.key)
                self._queueing.set_key(task, decision.new_key)
            self._queueing.enqueue_again(task, now + decision.delay, now)
            for subscriber in task.subscribers():
                self._reactions.settle_if_hopeless(subscriber, error if is_throttled else None, now)
        self._keys.reindex(queue, now)

    def _retry_or_end(self, task: Task, error: BaseException, reaction: Reaction, now: float) -> bool:
        """Count a retry, or else end the task and return False."""
        decision = reaction.decision
        assert decision is not None
        is_resumable = (
            decision.action is Action.RETRY and isinstance(task.fn, Operation) and task.fn.is_resumable
        )
        if self._queueing.is_stopped and (decision.action is Action.MOVE or is_resumable):
            self._endings.end(task, CANCELLED, None, now)
            return False
        if self._queueing.is_stopped or decision.action is Action.GIVE_UP:
            self._endings.give_up(task, error, now)
            return False
        options = task.ensure_options()
        options.retry_counts, options.is_on_last_retry = decision.counts, decision.is_last_retry
        self._counters.add_retry()
        self._subscriptions.emit("retry", task, now, error=error, delay=reaction.pause or decision.delay)
        return True

    # Time passes

    def expire(self, now: float) -> list[tuple[Task, BaseException]]:
        """Act on all that was due by now. Call `resolve_timeout` for each timed-out attempt returned."""
        self._ready.promote_due(now)
        self._dedupe.trim(now)
        if self.bookings is not None and (why := self.bookings.expire(now)) is not None:
            self._queueing.fail_for_want_of_store(self.bookings, why, now)
        timed_out: list[tuple[Task, BaseException]] = []
        while (deadline := self._deadlines.due(now)) is not None:
            subject = deadline.subject
            self._deadlines.cancel(deadline)
            if isinstance(subject, Subscriber):
                task = subject._task
                assert task is not None
                self._endings.unsubscribe(
                    task, subject, FAILED, self._endings.total_timeout(task, subject), now
                )
            elif deadline is subject.attempt.grace_deadline:
                self._slots.note_unresponsive(subject)
            elif subject.state is TIMED_OUT:  # its retry is due, and attempts must not overlap
                self._endings.give_up(subject, subject.attempt.timeout_error, now)
            else:
                timed_out.append((subject, self._time_out(subject, now)))
        return timed_out

    def _time_out(self, task: Task, now: float) -> BaseException:
        kind = task.fn.timeout_error if isinstance(task.fn, Operation) else TaskTimeout
        error = kind.__new__(kind)  # a subclass's `__init__` would be user code
        error.args = (
            f"attempt {task.attempts} passed its limit of {task.ensure_options().attempt_timeout:g} s",
        )
        task.ensure_attempt().timeout_error = error
        task.state = TIMED_OUT
        self._endings.signal(task, now)
        return error

    def resolve_timeout(self, task: Task, error: BaseException, decision: Decision, now: float) -> None:
        """Say what follows an attempt that has timed out. Its function may have returned by now."""
        if task.state not in (TIMED_OUT, DELAYED):
            return
        reaction = self._reactions.on_attempt_end(task, error, decision, now)
        self._keys.reindex(task.queue, now)
        if not self._retry_or_end(task, error, reaction, now):
            return
        if task.state is DELAYED:
            self._queueing.enqueue(task, now + decision.delay, now)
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
        self._endings.unsubscribe(task, subscriber, CANCELLED, None, now)
        return True

    def reprioritize(self, subscriber: Subscriber, priority: float, now: float) -> bool:
        task = subscriber._task
        if task is None or task.state in (ASSIGNED, RUNNING):
            return False
        self._ready.set_priority(task, dedupe.set_priority(task, subscriber, priority), now)
        return True

    def pause(self, key: Hashable, seconds: float | None, now: float) -> None:
        self._ready.pause(key, seconds, now)
        self._queueing.put_back_bookings(None if key is None else self._keys.find(key), now)

    def resume(self, key: Hashable, now: float) -> None:
        self._ready.resume(key, now)

    def configure(self, changes: Mapping[str, Any], now: float) -> None:
        self._dedupe.trim(now)  # a longer `dedupe_ttl` must not revive what has expired
        self._sink.drop_after_unlock(self._settings.retry)
        if changes.get("limits") or "default_limit" in changes:
            self._queueing.put_back_bookings(None, now)
        self._settings.update(changes)
        self._queueing.follow_limits(changes, now)
        self._dedupe.trim(now)
        self._slots.request_deadlock_check()

    def end_indefinite_pauses(self, now: float) -> None:
        self._ready.end_indefinite_pauses(now)

    def cancel_indefinitely_paused(self, now: float) -> None:
        """Cancel the tasks that wait in a pause with no end."""
        self._cancel_all(
            [task for task in self._not_started() if self._ready.is_paused_indefinitely(task)], now
        )

    def stop(self, now: float) -> None:
        """Cancel the tasks that wait, and retry nothing from now on."""
        self._queueing.is_stopped = True
        self._cancel_all(self._not_started(), now)

    def interrupt(self, abandon: bool, now: float) -> None:
        """Start nothing more, and signal the running tasks. With `abandon`, cancel those too."""
        self._queueing.is_stopped = True
        self.pause(None, None, now)
        for task in list(self._slots.tasks):
            is_expendable = abandon or (isinstance(task.fn, Operation) and task.fn.abandon_on_interrupt)
            if task.state is ASSIGNED or is_expendable:
                self._endings.end(task, CANCELLED, None, now)
            else:
                self._endings.signal(task, now)

    def fail_waiting(self, error: BaseException, now: float) -> None:
        """Fail every task that no thread has taken."""
        for task in [*self._slots.assigned, *self._ready.tasks()]:
            self._endings.end(task, FAILED, self._subscriptions.failure(task, error), now)

    def fail_awaited(self, error: BaseException, free_threads: int, now: float) -> bool:
        """Fail the awaited, assigned tasks that no free thread will take. Return whether there were any."""
        awaited = self._slots.awaited()
        tasks = (
            [task for task in list(self._slots.assigned)[free_threads:] if task in awaited] if awaited else []
        )
        for task in tasks:
            self._endings.end(task, FAILED, self._subscriptions.failure(task, error), now)
        return bool(tasks)

    def _not_started(self) -> list[Task]:
        """The tasks whose next attempt has not been given a slot."""
        return self._ready.tasks() + [task for task in self._slots.tasks if task.state is TIMED_OUT]

    def _cancel_all(self, tasks: list[Task], now: float) -> None:
        for task in reversed(tasks):  # the last entries of a heap are the cheapest to remove
            self._endings.end(task, CANCELLED, None, now)

    def recover(self, now: float) -> None:
        """Rebuild every heap, table and count, after a call that was cut short.

        A task that was being added stays if it had reached a heap.
        """
        tasks = dict.fromkeys([*self._ready.tasks(removed_too=True), *self._slots.tasks])
        self._ready.clear(now)
        if self.bookings is not None:
            self.bookings.clear()
        self._slots.recover()
        self._deadlines.rebuild([e for e in self._deadlines.entries if isinstance(e[2].subject, Task)])
        self._subscriptions.forget_all()
        self._dedupe.unshare_all()
        waiting = [task for task in tasks if self._recover_task(task, now)]
        for task in sorted(waiting, key=lambda task: task.serial):
            self._ready.put(task, now)
        self._keys.apply_all_limits(self._slots.counted_in_caps(), now)
        self._dedupe.trim(now)
        if self._queueing.is_stopped:
            self.stop(now)

    def _recover_task(self, task: Task, now: float) -> bool:
        """Record a task's subscribers again, and say whether it is to wait."""
        subscribers = self._subscriptions.recover(task)
        options = task.ensure_options()
        if options.subscribers is not None:
            self._dedupe.share(task, subscribers)
        elif not subscribers:
            task.subscriber = None
        if task.state in ON_A_THREAD:
            if not subscribers:
                options.subscribers = None
                self._endings.withdraw(task, now)
            return False
        task.state, task.entry, task.attempt = INACTIVE, None, None
        return bool(subscribers)
