"""How an attempt ends, how a task ends, and how one that still runs is told to stop."""

from ..errors import Provisional, TaskTimeout
from ..policy import Operation, Settings
from . import dedupe
from .bookings import Bookings
from .deadlines import Deadlines
from .effects import EffectSink
from .ready_queue import ReadyQueue
from .slots import Slots
from .subscriptions import Subscriptions
from .task import (
    ABANDONED,
    ASSIGNED,
    BOOKING,
    DONE,
    FAILED,
    INACTIVE,
    ON_A_THREAD,
    RUNNING,
    AttemptState,
    Failure,
    Subscriber,
    Task,
)

GRACE = 1.0  # the seconds that a signalled attempt has to return


class Endings:
    """Gives a task's subscribers their outcome, and takes the task out of whatever holds it."""

    def __init__(
        self,
        settings: Settings,
        sink: EffectSink,
        deadlines: Deadlines,
        subscriptions: Subscriptions,
        shared: dedupe.Dedupe,
        ready: ReadyQueue,
        slots: Slots,
        bookings: Bookings | None,
    ) -> None:
        self._settings = settings
        self._sink = sink
        self._deadlines = deadlines
        self._subscriptions = subscriptions
        self._dedupe = shared
        self._ready = ready
        self._keys = ready.keys
        self._slots = slots
        self._bookings = bookings

    def give_up(self, task: Task, error: BaseException, now: float) -> None:
        if isinstance(error, Provisional):
            self.end(task, DONE, error.result, now)
        else:
            self.end(task, FAILED, self._subscriptions.failure(task, error), now)

    def give_up_for(self, task: Task, subscriber: Subscriber, error: BaseException, now: float) -> None:
        """Like `give_up`, for one of the subscribers."""
        if not isinstance(error, Provisional):
            return self.unsubscribe(task, subscriber, FAILED, self._subscriptions.failure(task, error), now)
        self._subscriptions.settle(
            task, subscriber, DONE, error.result, now, copy=len(task.subscribers()) > 1
        )
        self._after_unsubscribing(task, subscriber, now)

    def end(self, task: Task, status: int, value: object, now: float, copy: bool = False) -> None:
        """Give all of a task's subscribers the same outcome, and withdraw the task."""
        subscribers = task.subscribers()
        for subscriber in subscribers:
            self._subscriptions.settle(task, subscriber, status, value, now, copy or len(subscribers) > 1)
        self._sink.drop_after_unlock(subscribers)
        self.withdraw(task, now)

    def unsubscribe(self, task: Task, subscriber: Subscriber, status: int, value: object, now: float) -> None:
        """Give one subscriber its outcome. The task goes on if it has another."""
        self._subscriptions.settle(task, subscriber, status, value, now)
        self._after_unsubscribing(task, subscriber, now)

    def _after_unsubscribing(self, task: Task, subscriber: Subscriber, now: float) -> None:
        self._sink.drop_after_unlock(subscriber)
        if not task.has_subscribers():
            self.withdraw(task, now)

    def withdraw(self, task: Task, now: float) -> None:
        """Remove a task that has no subscriber left, from whatever state. One that runs is abandoned."""
        options, state = task.options, task.state
        if options is not None and options.subscribers is not None:
            self._dedupe.unshare(options.dedupe_key)
            options.subscribers = None  # another task may take the key while this one still runs
        if state in ON_A_THREAD:
            task.state = ABANDONED
            self._deadlines.cancel(task.ensure_attempt().deadline)
            return self.signal(task, now)
        if state is ASSIGNED:
            self.end_attempt(task, now)
            self._keys.reindex(task.queue, now)
        elif state is not INACTIVE:
            if state is BOOKING and self._bookings is not None:
                self._bookings.give_up(task, now)
                task.queue.unreserve(task.cost)
            self._ready.remove(task, now)
            task.state = INACTIVE
        # A tombstone may keep the task alive, but must not keep the user's objects.
        self._sink.drop_after_unlock((task.fn, task.args, task.kwargs, task.context, options))
        task.fn = task.kwargs = task.context = task.options = None
        task.args = ()

    def signal(self, task: Task, now: float) -> None:
        """Ask a task that is on a thread to stop."""
        attempt = task.ensure_attempt()
        if attempt.signalled_at is None:
            if attempt.handle is not None:
                self._sink.effects().signalled.append(attempt.handle)
            attempt.signalled_at = now
        if attempt.grace_deadline is None and task.state is not RUNNING:
            attempt.grace_deadline = self._deadlines.add(task, attempt.signalled_at + GRACE)

    def end_attempt(self, task: Task, now: float) -> AttemptState | None:
        if self._bookings is not None:
            self._bookings.give_up(task, now)
        self._slots.vacate(task)
        attempt, task.attempt = task.attempt, None
        if attempt is not None:
            self._deadlines.cancel(attempt.deadline)
            self._deadlines.cancel(attempt.grace_deadline)
            self._sink.drop_after_unlock(attempt)
        return attempt

    def total_timeout(self, task: Task, subscriber: Subscriber) -> Failure:
        assert subscriber._options is not None
        error = TaskTimeout(f"the task passed its total_timeout of {subscriber._options.total_timeout:g} s")
        return self._subscriptions.failure(task, error)

    def succeed(self, task: Task, result: object, now: float) -> None:
        key = task.options and task.options.dedupe_key
        may_be_kept = key is not None and self._settings.dedupe_ttl > 0
        if may_be_kept and (not isinstance(task.fn, Operation) or task.fn.cacheable):
            self._dedupe.keep(key, result, now)
        self.end(task, DONE, result, now, copy=may_be_kept)
