"""The step between choosing a task and starting it, when its rates are shared through a `limit_store`.

Such a task is set aside, and keeps its slot and its place in its key's cap while the store is asked for its
permits. If they are refused, it is queued again, and its key waits for as long as the store has said.

A store that fails or is slow must delay only the tasks that need it. So those are then all queued again, and
wait until a request that spends nothing has shown that the store works.
"""

import math
from collections.abc import Callable, Hashable, Sequence

from ..limits.cost import Cost, negated
from ..limits.limiter import LONG_AGO, SharedLimiter, time_to_look_again
from ..limits.shared import MOST_LATENESS, Adjustment, Refusal, Reply, Request, Spend, with_rates
from ..policy import Level, is_urgent
from .key_queue import KeyQueue
from .ready_queue import ReadyQueue
from .task import DELAYED, Payment, Task

LONGEST_FAILURE = 60.0  # the seconds for which tasks wait for a store that has failed
_NOTABLE_FAILURE = 3.0  # after so many seconds, a failure is logged and a shutdown stops waiting for it
_LEAST_TIMEOUT = 0.25  # the seconds after which an unanswered request counts as a failure
_RETRY_EVERY = 0.25  # seconds
# Spending is dated later by a margin, within which the task must start. That costs a little of the quota, so
# the margin grows only as far as a slow store or a busy process needs.
_LEAST_MARGIN, _MOST_MARGIN = 0.02, 5.0
# A task that has missed its turn for want of a slot keeps its slot through a wait of up to so many seconds.
# Otherwise less urgent tasks that take a long time could make it miss every turn.
_LONGEST_WAIT_IN_A_SLOT = 0.5


class _Ask:
    """One task's request for its permits."""

    def __init__(self, task: Task, spend: Spend, keeps_slot: bool, now: float) -> None:
        self.task, self.queue, self.spend = task, task.queue, spend
        self.starts = task.starts
        self.keeps_slot = keeps_slot  # an awaited task needs none, as it borrows its waiter's
        self.asked_at = self.due_at = now
        self.keeps_slot_until = LONG_AGO  # if it may ask again by then, a refusal does not queue it again


class StoreGate:
    """Collects what the store is to be asked, and acts on its replies."""

    def __init__(self, ready: ReadyQueue) -> None:
        self._settings, self._ready, self._sink = ready.settings, ready, ready.sink
        self._asks: dict[_Ask, None] = {}  # in the order in which their tasks were chosen
        self.kept_slots = 0
        self._adjustments: list[Adjustment] = []
        self._margin = _LEAST_MARGIN
        # The request that is with the store, the asks that it is for, and when it was taken there.
        self._request: Request | None = None
        self._asked: list[_Ask] = []
        self._requested_at = math.inf
        self._end_failure()

    def _end_failure(self) -> None:
        self._failing_since, self._retry_at = math.inf, LONG_AGO
        self._probe: list[Adjustment] = []
        self._is_failure_logged = False
        self._cause = "it does not answer. Another process may have been suspended while it held the lock"

    @property
    def is_failing(self) -> bool:
        return self._failing_since < math.inf

    def is_needed(self, task: Task) -> bool:
        return any(queue.limiter.rates for queue in task.queue.limiting)

    def is_idle(self) -> bool:
        """Whether the store has been told of every debt and refund, or is no longer waited for."""
        if not self.is_failing:
            return not (self._adjustments or self._request)
        untold = [*self._adjustments, *(self._request.adjustments if self._request else ())]
        return self._is_failure_logged or not any(each.change for each in untold)

    def _limiter(self, key: Hashable) -> SharedLimiter:
        limiter = self._ready.keys.queue_of(key).limiter
        assert isinstance(limiter, SharedLimiter)
        return limiter

    def ask(self, task: Task, keeps_slot: bool, now: float) -> None:
        """Have the store asked for a QUEUED task that is next. While the store fails, hold its key back."""
        levels = with_rates(self._settings.levels(task.key))
        limiters = [self._limiter(level.key) for level in levels]
        if self.is_failing:
            limiters[0].held_until, limiters[0].spares_urgent = now + _RETRY_EVERY, False
            return self._ready.keys.reindex(task.queue, now)
        refused_since = min(each.refused_since for each in limiters)
        spend = Spend(levels, task.cost, is_urgent(task.priority), task.ready_at, refused_since)
        self._ready.set_aside(task, now)
        self._asks[ask := _Ask(task, spend, keeps_slot, now)] = None
        self.kept_slots += keeps_slot
        ask.queue.active += 1  # it must outlast the ask, even if the task is cancelled
        if any(each.refused_since < math.inf and now > each.held_until + MOST_LATENESS for each in limiters):
            ask.keeps_slot_until = now + _LONGEST_WAIT_IN_A_SLOT

    def put_back_all(self, now: float) -> None:
        """Queue again every task that is set aside. Permits that are granted for them later are refunded."""
        self._put_back(list(self._asks), now)

    def _put_back(self, asks: list[_Ask], now: float) -> None:
        for ask in reversed(asks):
            self._close(ask)
            ask.queue.adjust(negated(ask.spend.cost), ask.asked_at, now)
            ask.queue.withdraw(ask.spend.cost, ask.starts)
            if ask.task.state is DELAYED:  # otherwise it has been cancelled, or has timed out
                self._ready.put(ask.task, now, has_turn=True)
            else:
                self._ready.keys.reindex(ask.queue, now)

    def _close(self, ask: _Ask) -> None:
        del self._asks[ask]
        self.kept_slots -= ask.keeps_slot
        ask.queue.active -= 1

    def adjust(self, levels: Sequence[Level], change: Cost, at: float) -> None:
        if levels := with_rates(levels):
            self._adjustments.append(Adjustment(levels, change, at))

    def look_again(self, queue: KeyQueue) -> None:
        """After a refund, what the store has said about these keys may no longer hold."""
        for each in queue.limiting:
            self._limiter(each.key).worth_asking_at = LONG_AGO

    def note_late_start(self, seconds: float) -> None:
        """A task has not started until so many seconds after it asked for its permits."""
        self._margin = min(max(self._margin, 2 * seconds), _MOST_MARGIN)

    def clear(self) -> None:
        """Begin a recovery, in which the tasks that were set aside are queued again."""
        self._asks.clear()
        self.kept_slots = 0

    # The thread that talks to the store calls these.

    def request_due_at(self) -> float:
        """When `take_request` will have something to give."""
        if self._request is not None:
            return math.inf
        if self._adjustments or self._probe:
            return self._retry_at
        return min((ask.due_at for ask in self._asks), default=math.inf)

    def take_request(self, _: None, now: float) -> Request | None:
        if self.request_due_at() <= now:
            self._asked, self._requested_at = [ask for ask in self._asks if ask.due_at <= now], now
            spends, adjustments = [ask.spend for ask in self._asked], self._adjustments + self._probe
            self._request, self._adjustments = Request(spends, adjustments, self._margin), []
            return self._request
        return None

    def on_replies(self, replies: list[Reply], start: Callable[[Task, bool], bool], now: float) -> None:
        """`start` gives a task its kept or a borrowed slot, and returns False if there is none after all."""
        # The margin moves towards three times this request's duration. It may double, or fall by a tenth.
        needed = max(3 * (now - self._requested_at), 0.9 * self._margin, _LEAST_MARGIN)
        self._margin = min(needed, 2 * self._margin, _MOST_MARGIN)
        self._request, self._requested_at = None, math.inf
        self._end_failure()
        refusing_keys, to_put_back = set(), set()
        for ask, reply in zip(self._asked, replies, strict=True):
            if isinstance(reply, Refusal):
                if ask in self._asks:
                    limiter = self._limiter(reply.key)
                    limiter.held_until = ask.due_at = reply.ask_again_at
                    limiter.worth_asking_at = now + time_to_look_again(reply.ready_at - now)
                    limiter.refusal = reply.ready_at, reply.limit
                    limiter.spares_urgent = reply.spares_urgent
                    self._ready.keys.note_wait(self._ready.keys.queue_of(reply.key), reply.ready_at, now)
                    limiter.refused_since = min(limiter.refused_since, now)
                    refusing_keys.add(reply.key)
            elif ask in self._asks and ask.task.state is DELAYED and start(ask.task, ask.keeps_slot):
                self._close(ask)
                ask.task.ensure_options().paid = Payment(ask.asked_at, reply)
                for level in ask.spend.levels:
                    limiter = self._limiter(level.key)
                    limiter.refused_since, limiter.refusal = math.inf, (LONG_AGO, None)
            else:
                self.adjust(ask.spend.levels, negated(ask.spend.cost), ask.asked_at)
                to_put_back.add(ask)
        self._asked = []
        # Tasks that were chosen meanwhile go back too, or they would overtake a refused one.
        refused = {ask for ask in self._asks if any(each.key in refusing_keys for each in ask.spend.levels)}
        to_put_back |= {ask for ask in refused if ask.due_at > ask.keeps_slot_until}
        self._put_back([ask for ask in self._asks if ask in to_put_back], now)

    def on_error(self, error: BaseException, now: float) -> None:
        """The request may have been carried out although it failed, so only its debts are repeated."""
        sent = self._request.adjustments if self._request else ()
        self._adjustments += [each for each in sent if each.change and min(each.change.values()) >= 0]
        self._begin_failure(now)
        self._request, self._asked, self._requested_at = None, [], math.inf
        self._cause, self._retry_at = str(error), now + _RETRY_EVERY

    def _begin_failure(self, now: float) -> None:
        self._failing_since = min(self._failing_since, now)
        # The probe writes the same records without a change, so that it fails for whatever reason they did.
        levels = [ask.spend.levels for ask in self._asks] or [()]
        self._probe = self._probe or [Adjustment(each, {}, now) for each in levels]
        self.put_back_all(now)

    # Time

    def _overdue_at(self) -> float:
        return self._requested_at + max(_LEAST_TIMEOUT, 2 * self._margin)

    def next_wakeup(self) -> float:
        if not self.is_failing:
            return self._overdue_at()
        return self._failing_since + (LONGEST_FAILURE if self._is_failure_logged else _NOTABLE_FAILURE)

    def expire(self, now: float) -> str | None:
        """Notice a store that is not answering. Once the tasks that need it are to fail, this says why."""
        if now < self.next_wakeup():
            return None
        if not self.is_failing:
            self._begin_failure(now)
        elif not self._is_failure_logged:
            self._is_failure_logged = True
            self._sink.effects().warnings.append(f"tasks with a rate wait for the limit_store: {self._cause}")
        else:
            why = f"the limit_store has failed for {LONGEST_FAILURE:g} s: {self._cause}"
            self._end_failure()
            return why
        return None
