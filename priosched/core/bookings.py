"""The tasks whose rates are shared through a store, from when they are chosen until they start.

When such a task is next, it becomes BOOKING instead of ASSIGNED. A thread of the pool takes a `Request` for
all such tasks to the store, and comes back with a reply for each. A task that is granted a start time gets
the first slot that is free from then on. If it cannot start within `margin` seconds of that time, the store's
record of it would be wrong, so its permits are refunded and it is queued again.

A slot is kept free for a task while the store is being asked. Otherwise less urgent tasks would always take
it first. But if the store is slow to answer or has failed, no slot is kept.
"""

import itertools
import math
from collections.abc import Iterable, Sequence

from ..policy import Level, Settings
from ..rules.cost import Cost, negated
from ..rules.limiter import SharedLimiter
from ..rules.rate import LONG_AGO
from ..rules.shared import PUNCTUALITY, Adjustment, Ask, Grant, Refusal, Reply, Request, with_rates
from .heap import Heap, HeapItem, discard
from .ready_queue import ReadyQueue
from .task import BOOKING, Task

LONGEST_FAILURE = 60.0  # the seconds for which tasks wait for a store that has failed
_LEAST_MARGIN, _MOST_MARGIN = 0.02, 5.0  # seconds
_LEAST_PATIENCE = 0.25  # the seconds after which an unanswered request counts as a failure
_RETRY_EVERY = 0.25  # seconds
# A task that has missed its turn for want of a slot may book this many seconds ahead, and keeps its slot
# until then. Otherwise it could miss its turn for ever, behind less urgent tasks that take a long time.
_INSISTENT_HORIZON = 0.5


class Booking(HeapItem):
    """One task's claim on the shared rates."""

    __slots__ = ("ask", "grant", "is_insistent", "made_at", "margin", "task")

    def __init__(self, task: Task, ask: Ask, is_insistent: bool, now: float) -> None:
        self.task: Task | None = task  # None once it has been given up or used
        self.ask = ask
        self.is_insistent = is_insistent
        self.made_at = now
        self.margin = 0.0
        self.grant: Grant | None = None
        self.entry = None


class Bookings:
    """Keeps the bookings, makes the requests for the store, and acts on its replies."""

    def __init__(self, settings: Settings, ready: ReadyQueue) -> None:
        self._settings = settings
        self._ready = ready
        self.by_task: dict[Task, Booking] = {}  # for BOOKING and ASSIGNED tasks, in the order chosen
        self._unasked: dict[Booking, None] = {}
        self._granted = Heap()  # by the time from which each may start
        self._grant_numbers = itertools.count()
        self._holding: dict[Booking, None] = {}  # those for which a slot is kept
        self._adjustments: list[Adjustment] = []
        self._margin = _LEAST_MARGIN
        self._request: Request | None = None  # the one that is with the store
        self._asked: list[Booking] = []  # what its asks are for
        self._unanswered_since = math.inf
        self._retry_at = LONG_AGO
        self._failing_since: float | None = None
        self._error: str | None = None

    def is_needed(self, task: Task) -> bool:
        return any(queue.limiter.rates for queue in task.queue.limiting())

    def count_kept_slots(self) -> int:
        return len(self._holding) if self._failing_since is None else 0

    def is_idle(self) -> bool:
        """Whether the store has been told of every debt and refund, or cannot be."""
        return self._failing_since is not None or not (self._adjustments or self._request)

    @property
    def is_failing(self) -> bool:
        return self._failing_since is not None

    # A task's way through

    def begin(self, task: Task, now: float, needs_slot: bool = True) -> None:
        """Reserve for a QUEUED task that is next, and have the store asked."""
        options = task.ensure_options()
        is_insistent, options.expected_at = now > options.expected_at + PUNCTUALITY, math.inf
        for queue in task.queue.limiting():
            assert isinstance(queue.limiter, SharedLimiter)
            queue.limiter.lead = self._margin / 2
        horizon = max(self._margin, _INSISTENT_HORIZON * is_insistent)
        ask = Ask(with_rates(self._settings.levels(options.key)), task.cost, horizon)
        if self._failing_since is not None and not self.by_task:
            self._failing_since = now  # nothing has been waiting for the store until now
        self._ready.reserve_for_booking(task, now)
        self.by_task[task] = booking = Booking(task, ask, is_insistent, now)
        self._unasked[booking] = None
        if needs_slot:
            self._holding[booking] = None
        self._unanswered_since = min(self._unanswered_since, now)

    def next_due(self, has_free_slot: bool, now: float) -> Task | None:
        """The first granted task whose time has come. This queues again those whose time is over."""
        while (booking := self._granted.due(now)) is not None:
            task: Task = booking.task
            if now <= booking.grant.not_after:
                return task
            if has_free_slot:
                self._widen_margin(booking)
            else:
                task.ensure_options().expected_at = LONG_AGO
            self.put_back([task], now)
        return None

    def start_time(self, task: Task) -> float:
        grant = self.by_task[task].grant
        return math.inf if grant is None else grant.not_before

    def note_assigned(self, task: Task, now: float) -> None:
        """A granted task has been given a slot, and so waits no longer."""
        self._unlist(self.by_task[task])
        self._ready.remove(task, now)

    def use(self, task: Task, now: float) -> bool:
        """A thread has come for an ASSIGNED task. False if it has come too late."""
        if (booking := self.by_task.get(task)) is None:
            return True
        assert booking.grant is not None
        if now > booking.grant.not_after:
            self._widen_margin(booking)
            return False
        discard(self.by_task, task)
        booking.task = None
        return True

    def give_up(self, task: Task, now: float) -> None:
        """Refund a task that is not going to start on its booking, if it has one."""
        if (booking := self.by_task.get(task)) is None:
            return
        discard(self.by_task, task)
        self._unlist(booking)
        booking.task = None
        task.queue.adjust(negated(booking.ask.cost), booking.made_at, now)
        if booking.grant is not None:
            self._refund(booking, booking.grant, now)

    def put_back(self, tasks: Iterable[Task], now: float) -> None:
        """Queue again those of these tasks that are BOOKING. They are to be given in the order chosen."""
        for task in reversed([task for task in tasks if task.state is BOOKING]):
            self.give_up(task, now)
            task.queue.unreserve(task.cost)
            self._ready.put(task, now, has_turn=True)

    def _unlist(self, booking: Booking) -> None:
        discard(self._unasked, booking)
        discard(self._holding, booking)
        if booking.entry is not None:
            self._granted.remove(booking)

    def _widen_margin(self, missed: Booking) -> None:
        self._margin = min(max(self._margin, 2 * missed.margin), _MOST_MARGIN)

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
        # After a failure, the first request only finds out whether the store is back.
        self._asked = [] if self._failing_since is not None else list(self._unasked)
        for booking in self._asked:
            booking.margin = self._margin
            discard(self._unasked, booking)
        adjustments, self._adjustments = self._adjustments, []
        self._request = Request(asker, [booking.ask for booking in self._asked], adjustments, self._margin)
        return self._request

    def on_replies(self, replies: list[Reply], seconds_taken: float, now: float) -> None:
        asked, refused, waiting_keys = self._asked, [], set()
        self._margin = min(
            max(3 * seconds_taken, 0.9 * self._margin, _LEAST_MARGIN), 2 * self._margin, _MOST_MARGIN
        )
        for booking, reply in zip(asked, replies, strict=True):
            if isinstance(reply, Grant):
                self._on_grant(booking, reply, now)
            elif booking.task is not None:
                refused.append(booking.task)
                if reply.key not in waiting_keys:
                    waiting_keys.add(reply.key)
                    self._on_refusal(booking.task, reply)
        # Tasks that were chosen meanwhile must not overtake a refused one that waits for the same key. After
        # a failure, all are chosen afresh, since more urgent ones may have come.
        behind = [
            booking.task
            for booking in self._unasked
            if booking.task
            and (self.is_failing or any(level.key in waiting_keys for level in booking.ask.levels))
        ]
        self._request, self._asked, self._failing_since, self._error = None, [], None, None
        self.put_back(refused + behind, now)
        self._unanswered_since = now if self._unasked or self._adjustments else math.inf

    def _on_grant(self, booking: Booking, grant: Grant, now: float) -> None:
        if booking.task is None:
            return self._refund(booking, grant, now)
        booking.grant = grant
        self._granted.push(grant.not_before, next(self._grant_numbers), booking)
        if not booking.is_insistent:
            discard(self._holding, booking)

    def _on_refusal(self, task: Task, refusal: Refusal) -> None:
        task.ensure_options().expected_at = refusal.ask_again_at
        queue = self._ready.keys.find(refusal.key)
        assert queue is not None and isinstance(queue.limiter, SharedLimiter)
        queue.limiter.hold_until(refusal.ask_again_at)

    def on_error(self, error: BaseException, now: float) -> None:
        """The request has failed. It may have been carried out all the same, so its refunds are not repeated."""
        if self._request is not None:
            self._adjustments += [
                each for each in self._request.adjustments if min(each.change.values()) >= 0
            ]
        self._unasked.update(dict.fromkeys(booking for booking in self._asked if booking.task is not None))
        self._request, self._asked, self._error = None, [], str(error)
        self._retry_at = now + _RETRY_EVERY
        if self._failing_since is None:
            self._failing_since = now

    # Time

    def _overdue_at(self) -> float:
        if self._failing_since is not None:
            return self._failing_since + LONGEST_FAILURE if self.by_task else math.inf
        return self._unanswered_since + max(_LEAST_PATIENCE, 2 * self._margin)

    def next_wakeup(self, now: float) -> float:
        if not self._granted.entries:
            return self._overdue_at()
        grant: Grant = self._granted.entries[0][2].grant
        at = grant.not_before if grant.not_before > now else math.nextafter(grant.not_after, math.inf)
        return min(at, self._overdue_at())

    def expire(self, now: float) -> str | None:
        """Notice a store that is not answering. Once the tasks that need it are to fail, this says why."""
        if self._overdue_at() > now:
            return None
        if self._failing_since is None:
            is_waiting = self._request is not None or self.request_due_at() < math.inf
            self._failing_since, self._unanswered_since = now if is_waiting else None, math.inf
            return None
        self._failing_since = now
        return f"the limit_store has failed for {LONGEST_FAILURE:g} s: {self._error or 'it does not answer'}"

    def clear(self) -> None:
        """Begin a recovery: forget every booking. Their permits stay spent."""
        for booking in (*self.by_task.values(), *self._asked):
            booking.task = booking.entry = None
        for table in (self.by_task, self._unasked, self._holding):
            table.clear()
        self._granted.rebuild([])
