"""The tasks whose rates are shared through a store, from when they are chosen until they start.

When such a task is next, it becomes BOOKING instead of ASSIGNED. A thread of the pool takes a `Request` for
all such tasks to the store, and comes back with a reply for each. A task that is granted a start time gets
the first slot that is free from then on. If it cannot start within `margin` seconds of that time, the store's
record of it would be wrong, so its permits are refunded and it is queued again.

A slot is kept free for a task while the store is being asked. Otherwise less urgent tasks would always take
it first. But if the store fails or is slow to answer, the bookings are given up, and the keys that need the
store are held back. One task at a time then finds out whether it works again.
"""

import itertools
import math
from collections.abc import Hashable, Sequence

from ..policy import Level, Settings
from ..rules.cost import Cost, negated
from ..rules.limiter import SharedLimiter
from ..rules.rate import LONG_AGO
from ..rules.shared import PUNCTUALITY, Adjustment, Ask, Grant, Margin, Reply, Request, with_rates
from .heap import Heap, HeapItem, discard
from .key_queue import KeyQueue
from .ready_queue import ReadyQueue
from .task import BOOKING, StoreTurn, Task

LONGEST_FAILURE = 60.0  # the seconds for which tasks wait for a store that has failed
_LEAST_PATIENCE = 0.25  # the seconds after which an unanswered request counts as a failure
_LONGEST_FLUSH = 3.0  # the further seconds for which a shutdown waits to have debts and refunds recorded
_RETRY_EVERY = 0.25  # seconds
_FORGET_FAILURE_AFTER = 10.0  # the seconds for which no task has needed the store
# A task that has missed its turn for want of a slot may book this many seconds ahead, and keeps its slot
# until then. Otherwise it could miss its turn for ever, behind less urgent tasks that take a long time.
_INSISTENT_HORIZON = 0.5


class Booking(HeapItem):
    """One task's claim on the shared rates."""

    __slots__ = ("ask", "grant", "is_insistent", "task", "turn")

    def __init__(self, task: Task, turn: StoreTurn, ask: Ask, is_insistent: bool) -> None:
        self.task: Task | None = task  # None once it has been given up or used
        self.turn = turn
        self.ask = ask
        self.is_insistent = is_insistent
        self.grant: Grant | None = None
        self.entry = None


class Bookings:
    """Keeps the bookings, makes the requests for the store, and acts on its replies."""

    def __init__(self, settings: Settings, ready: ReadyQueue) -> None:
        self._settings = settings
        self._ready = ready
        self._by_task: dict[Task, Booking] = {}  # for BOOKING and ASSIGNED tasks, in the order chosen
        self._unasked: dict[Booking, None] = {}
        self._granted = Heap()  # by the time from which each may start
        self._grant_numbers = itertools.count()
        self._holding: dict[Booking, None] = {}  # those for which a slot is kept
        self._adjustments: list[Adjustment] = []
        self._margin = Margin()
        self._request: Request | None = None  # the one that is with the store
        self._asked: list[Booking] = []  # what its asks are for
        self._unanswered_since = math.inf
        self._retry_at = LONG_AGO
        self.is_failing = False
        self._error: str | None = None
        self._gives_up_at = math.inf  # when the tasks that need the failing store are to fail
        self._needed_at = LONG_AGO
        # While the store fails only by being slow, a shutdown waits for it. This is when that wait ends.
        self._flush_ends_at = math.inf

    def is_needed(self, task: Task) -> bool:
        return any(queue.limiter.rates for queue in task.queue.limiting())

    def count_kept_slots(self) -> int:
        return len(self._holding)

    def is_idle(self) -> bool:
        """Whether the store has been told of every debt and refund, or cannot be."""
        if not self.is_failing:
            return not (self._adjustments or self._request)
        has_adjustments = self._adjustments or (self._request and self._request.adjustments)
        is_worth_waiting_for = self._flush_ends_at < math.inf
        return not (has_adjustments and is_worth_waiting_for)

    # A task's way through

    def begin(self, task: Task, now: float, needs_slot: bool = True) -> None:
        """Reserve for a QUEUED task that is next, and have the store asked.

        If that fails, hold its key back.
        """
        levels = with_rates(self._settings.levels(task.key))
        if self.is_failing:
            self._note_need(now)
            if self._request or self._unasked or now < self._retry_at:
                self._hold(levels[0].key, now + _RETRY_EVERY)
                return self._ready.keys.reindex(task.queue, now)
        options = task.ensure_options()
        turn = options.store_turn = options.store_turn or StoreTurn()
        is_insistent, turn.expected_at, turn.charged_at = now > turn.expected_at + PUNCTUALITY, math.inf, now
        for level in levels:
            self._limiter(level.key).lead = self._margin.seconds / 2
        ask = Ask(
            levels,
            task.cost,
            max(self._margin.seconds, _INSISTENT_HORIZON * is_insistent),
            turn.waiting_since,
        )
        self._ready.reserve_for_booking(task, now)
        self._by_task[task] = booking = Booking(task, turn, ask, is_insistent)
        self._unasked[booking] = None
        if needs_slot and not self.is_failing:
            self._holding[booking] = None
        self._unanswered_since = min(self._unanswered_since, now)

    def _limiter(self, key: Hashable) -> SharedLimiter:
        queue = self._ready.keys.find(key)
        assert queue is not None and isinstance(queue.limiter, SharedLimiter)
        return queue.limiter

    def _hold(self, key: Hashable, until: float) -> None:
        self._limiter(key).hold_until(until)

    def next_due(self, has_free_slot: bool, now: float) -> Task | None:
        """The first granted task whose time has come. This queues again those whose time is over."""
        while (booking := self._granted.due(now)) is not None:
            task: Task = booking.task
            if now <= booking.grant.not_after:
                return task
            if has_free_slot:
                self._margin.note_missed(booking.grant)
            else:
                booking.turn.expected_at = LONG_AGO
            self._put_back([task], now)
        return None

    def start_time(self, task: Task) -> float:
        grant = self._by_task[task].grant
        return math.inf if grant is None else grant.not_before

    def note_assigned(self, task: Task, now: float) -> None:
        """A granted task has been given a slot, and so waits no longer."""
        self._unlist(self._by_task[task])
        self._ready.remove(task, now)

    def use(self, task: Task, now: float) -> bool:
        """A thread has come for an ASSIGNED task. False if it has come too late."""
        if (booking := self._by_task.get(task)) is None:
            if task.options is not None:
                task.options.store_turn = None  # an earlier attempt may have needed the store
            return True
        assert booking.grant is not None
        if now > booking.grant.not_after:
            self._margin.note_missed(booking.grant)
            return False
        discard(self._by_task, task)
        booking.task, booking.turn.waiting_since = None, math.inf
        return True

    def give_up(self, task: Task, now: float) -> None:
        """Refund a task that is not going to start on its booking, if it has one."""
        if (booking := self._by_task.get(task)) is None:
            return
        discard(self._by_task, task)
        self._unlist(booking)
        booking.task = None
        task.queue.adjust(negated(booking.ask.cost), booking.turn.charged_at, now)
        if booking.grant is not None:
            self._refund(booking, booking.grant, now)

    def put_back_under(self, queue: KeyQueue | None, now: float) -> None:
        """Queue again the BOOKING tasks of a key and the keys inside it, or with None all of them."""
        self._put_back([task for task in self._by_task if queue in (None, *task.queue.path())], now)

    def _put_back(self, tasks: list[Task], now: float) -> None:
        """The tasks are to be given in the order in which they were chosen."""
        for task in reversed(tasks):
            if task.state is BOOKING:
                self.give_up(task, now)
                task.queue.unreserve(task.cost)
                self._ready.put(task, now, has_turn=True)

    def _unlist(self, booking: Booking) -> None:
        discard(self._unasked, booking)
        discard(self._holding, booking)
        if booking.entry is not None:
            self._granted.remove(booking)

    def _refund(self, booking: Booking, grant: Grant, now: float) -> None:
        self.adjust(booking.ask.levels, negated(booking.ask.cost), grant.not_before, now)

    def adjust(self, levels: Sequence[Level], change: Cost, at: float, now: float) -> None:
        if levels:
            self._adjustments.append(Adjustment(levels, change, at))
            self._unanswered_since = min(self._unanswered_since, now)

    # Talking to the store

    def request_due_at(self) -> float:
        """When `take_request` will have something to give."""
        return self._retry_at if self._request is None and (self._unasked or self._adjustments) else math.inf

    def take_request(self, asker: str, now: float) -> Request | None:
        if self.request_due_at() > now:
            return None
        self._asked, self._unasked = list(self._unasked), {}
        adjustments, self._adjustments = self._adjustments, []
        self._request = Request(
            asker, [booking.ask for booking in self._asked], adjustments, self._margin.seconds
        )
        return self._request

    def on_replies(self, replies: list[Reply], seconds_taken: float, now: float) -> None:
        refused, waiting_keys = [], set()
        self._margin.note_exchange(seconds_taken)
        for booking, reply in zip(self._asked, replies, strict=True):
            if isinstance(reply, Grant):
                self._on_grant(booking, reply, now)
            elif booking.task is not None:
                refused.append(booking.task)
                if reply.key not in waiting_keys:
                    waiting_keys.add(reply.key)
                    booking.turn.expected_at = reply.ask_again_at
                    booking.turn.waiting_since = min(booking.turn.waiting_since, now)
                    self._hold(reply.key, reply.ask_again_at)
        # Tasks that were chosen meanwhile must not overtake a refused one that waits for the same key.
        for booking in self._unasked:
            if booking.task is not None and any(level.key in waiting_keys for level in booking.ask.levels):
                refused.append(booking.task)
        self._request, self._asked = None, []
        self.is_failing, self._error = False, None
        self._gives_up_at = self._flush_ends_at = math.inf
        self._put_back(refused, now)
        self._unanswered_since = now if self._unasked or self._adjustments else math.inf

    def _on_grant(self, booking: Booking, grant: Grant, now: float) -> None:
        if booking.task is None:
            return self._refund(booking, grant, now)
        booking.grant = grant
        self._granted.push(grant.not_before, next(self._grant_numbers), booking)
        if not booking.is_insistent:
            discard(self._holding, booking)

    def on_error(self, error: BaseException, now: float) -> None:
        """The request has failed.

        It may have been carried out all the same, so its refunds are not repeated.
        """
        if self._request is not None:
            self._adjustments += [
                each for each in self._request.adjustments if min(each.change.values()) >= 0
            ]
        self._request, self._asked, self._error = None, [], str(error)
        self._retry_at, self._flush_ends_at = now + _RETRY_EVERY, math.inf
        self._begin_failing(now)

    def _begin_failing(self, now: float) -> None:
        self.is_failing, self._unanswered_since = True, math.inf
        self._put_back([task for task, booking in self._by_task.items() if booking.grant is None], now)

    def _note_need(self, now: float) -> None:
        if self._gives_up_at == math.inf or now > self._needed_at + _FORGET_FAILURE_AFTER:
            self._gives_up_at = now + LONGEST_FAILURE
        self._needed_at = now

    # Time

    def _overdue_at(self) -> float:
        return self._unanswered_since + max(_LEAST_PATIENCE, 2 * self._margin.seconds)

    def next_wakeup(self, now: float) -> float:
        at = min(self._overdue_at(), self._gives_up_at, self._flush_ends_at)
        if not self._granted.entries:
            return at
        grant: Grant = self._granted.entries[0][2].grant
        return min(
            at, grant.not_before if grant.not_before > now else math.nextafter(grant.not_after, math.inf)
        )

    def expire(self, now: float) -> str | None:
        """Notice a store that is not answering. Once the tasks that need it are to fail, this says why."""
        if self._overdue_at() <= now:
            self._unanswered_since = math.inf
            if self._request or self._unasked or self._adjustments:
                if not self.is_failing:
                    self._flush_ends_at = now + _LONGEST_FLUSH
                self._begin_failing(now)
        if self._flush_ends_at <= now:
            self._flush_ends_at = math.inf
        if self._gives_up_at > now:
            return None
        self._gives_up_at = math.inf
        if now > self._needed_at + _FORGET_FAILURE_AFTER:
            return None
        return f"the limit_store has failed for {LONGEST_FAILURE:g} s: {self._error or 'it does not answer'}"

    def clear(self) -> None:
        """Begin a recovery: forget every booking. Their permits stay spent."""
        for booking in (*self._by_task.values(), *self._asked):
            booking.task = booking.entry = None
        for table in (self._by_task, self._unasked, self._holding):
            table.clear()
        self._granted.rebuild([])
