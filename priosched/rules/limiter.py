"""When a key's limits let its next task start."""

import math

from ..policy import Limit, Limits
from .cost import Cost
from .rate import LONG_AGO, Rate

# A bucket dates a start up to so many seconds early, so that the time that threads take to wake, or a store
# takes to answer, does not lower the rate. It is only a little, so that starts cannot bunch.
WAKE_UP_ALLOWANCE, SHARED_ALLOWANCE = 0.001, 0.01


def cap_of(limits: Limits) -> float:
    return min((limit.concurrency for limit in limits if limit.concurrency), default=math.inf)


def time_to_look_again(seconds: float) -> float:
    """How much of a long wait to sit out before looking again, since a refund may end it early."""
    return min(seconds, max(1, seconds / 4))


class Limiter:
    """One key's rate limits and concurrency cap. A task spends from all the rates together, or from none.

    A task calls `reserve` when it is given a slot, `commit` when a thread starts it, and `release` when its
    function returns. If it never starts, it calls `unreserve` in place of the last two.
    """

    __slots__ = ("_reserved", "_reserving", "cap", "rates", "running")

    def __init__(self, limits: Limits) -> None:
        self.rates: tuple[Rate, ...] = ()
        self.cap = math.inf
        self.clear_usage()
        if limits:
            self.set_limits(limits, LONG_AGO)

    def clear_usage(self) -> None:
        """Forget the tasks, which the caller is going to count afresh with `count`."""
        self.running = 0  # tasks that have a place in the cap, the reserving ones included
        self._reserving = 0  # tasks that have permits set aside and have not started
        self._reserved: dict[str | None, float] = {}  # those permits, by unit

    def count(self, reserved: Cost | None) -> None:
        """Count a task that has a place in the cap, and the permits that are set aside for it, if any are."""
        self.running += 1
        if reserved is not None:
            self._reserving += 1
            for unit, amount in reserved.items():
                self._reserved[unit] = self._reserved.get(unit, 0) + amount

    def set_limits(self, limits: Limits, now: float) -> None:
        """Change the limits. Each new rate goes on from an old one with the same unit, if there is one."""
        wanted, old = [limit for limit in limits if limit.rate], list(self.rates)
        found = [_take(old, limit, same_period=True) for limit in wanted]
        rates = []
        for limit, rate in zip(wanted, found, strict=True):
            if (rate := rate or _take(old, limit, same_period=False)) is None:
                rate = Rate(limit)
                rate.since = now
            else:
                rate.change(limit, self._reserving > 0, now)
            rates.append(rate)
        self.rates, self.cap = tuple(rates), cap_of(limits)

    @property
    def is_unlimited(self) -> bool:
        return not self.rates and self.cap == math.inf

    def permits(self, now: float) -> float | None:
        """The permits that are neither spent nor set aside, of the rate that has the fewest.

        Rates with a unit count only if the key has no others. It is None if the key has no rate.
        """
        rates = [rate for rate in self.rates if rate.unit is None] or self.rates
        return min(
            (max(0, rate.available(now) - self._reserved.get(rate.unit, 0)) for rate in rates), default=None
        )

    def ready_at(self, cost: Cost) -> float:
        """When a task may start. This is infinity if the passing of time alone will not allow it."""
        if self.running >= self.cap:
            return math.inf
        at = LONG_AGO
        for rate in self.rates:
            at = max(at, self._rate_ready_at(rate, cost.get(rate.unit, 0)))
        return at

    def _rate_ready_at(self, rate: Rate, amount: float) -> float:
        return rate.ready_at(amount, self._reserved.get(rate.unit, 0))

    def ready_after(self, cost: Cost, earlier: Cost, now: float) -> float:
        """About when the rates would allow a task, if tasks that cost `earlier` together go first."""
        times = (
            rate.ready_after(cost.get(rate.unit, 0), earlier.get(rate.unit, 0), now) for rate in self.rates
        )
        return max(times, default=LONG_AGO)

    def forgettable_at(self) -> float:
        """When a new limiter would behave just as this one does."""
        if self.running:
            return math.inf
        return max(map(Rate.forgettable_at, self.rates), default=LONG_AGO)

    def reserve(self, cost: Cost, now: float) -> None:
        self.count(cost)

    def commit(self, cost: Cost, waiting_since: float, now: float) -> None:
        self._end_reservation(cost)
        self._spend(cost, max(waiting_since, now - WAKE_UP_ALLOWANCE), now)

    def _spend(self, cost: Cost, bucket_time: float, now: float) -> None:
        for rate in self.rates:
            rate.trim(now)
            rate.spend(cost.get(rate.unit, 0), bucket_time, now)

    def unreserve(self, cost: Cost) -> None:
        self._end_reservation(cost)
        self.running -= 1

    def _end_reservation(self, cost: Cost) -> None:
        self._reserving -= 1
        if not self._reserving:
            return self._reserved.clear()
        for unit, amount in cost.items():
            self._reserved[unit] -= amount

    def release(self) -> None:
        self.running -= 1

    def adjust(self, change: Cost, at: float, now: float) -> None:
        for rate in self.rates:
            rate.adjust(change.get(rate.unit, 0), at, now)


def _take(rates: list[Rate], limit: Limit, same_period: bool) -> Rate | None:
    for rate in rates:
        if rate.unit == limit.unit and (rate.per == limit.per or not same_period):
            rates.remove(rate)
            return rate
    return None


class SharedLimiter(Limiter):
    """A limiter whose rates are enforced by a store: see `shared.py`.

    Its own rates know only this process's spending, and keep the process from asking the store for what it
    certainly cannot get. So a task spends here when it reserves, and is refunded if the store refuses it.
    """

    __slots__ = ("held_until", "refused_since", "worth_asking_at")

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self.held_until = LONG_AGO  # the store has said that it is of no use to ask before this
        self.worth_asking_at = LONG_AGO  # the same, for a task that would have no place in line to keep
        self.refused_since = math.inf  # the first refusal since the store last granted permits

    def _rate_ready_at(self, rate: Rate, amount: float) -> float:
        return max(rate.ready_at(amount), self.held_until)

    def ready_after(self, cost: Cost, earlier: Cost, now: float) -> float:
        return max(super().ready_after(cost, earlier, now), self.worth_asking_at)

    def forgettable_at(self) -> float:
        return max(super().forgettable_at(), self.held_until, self.worth_asking_at)

    def reserve(self, cost: Cost, now: float) -> None:
        self.count(cost)
        self._spend(cost, now - SHARED_ALLOWANCE, now)

    def commit(self, cost: Cost, waiting_since: float, now: float) -> None:
        self._end_reservation(cost)
