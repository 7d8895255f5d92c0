"""When a key's limits let its next task start: each of its rates, and all its limits together.

Each rate is a token bucket together with a sliding window. The bucket alone would let a key spend its burst
on top of a whole period's refill, which is more than a service that counts per window allows. Time is always
an argument, so the same code works on any clock.
"""

import math

from ..policy import Limit, Limits
from .cost import Cost, most_in_window

LONG_AGO = -math.inf  # a time that has always passed
_SLICES = 100  # spending within `per / _SLICES` seconds is counted together, which bounds the memory
# A bucket dates a start up to so many seconds early, so that the time that threads take to wake, or a store
# takes to answer, does not lower the rate. It is only a little, so that starts cannot bunch.
WAKE_UP_ALLOWANCE, SHARED_ALLOWANCE = 0.001, 0.01


def cap_of(limits: Limits, is_urgent: bool) -> float:
    """A task may start if fewer than so many run."""
    caps = (each.concurrency - (0 if is_urgent else each.reserve) for each in limits if each.concurrency)
    return min(caps, default=math.inf)


def time_to_look_again(seconds: float) -> float:
    """How much of a long wait to sit out before looking again, since a refund may end it early."""
    return min(seconds, max(0.25, seconds / 4))


class Rate:
    """What has been spent under one `Limit` that has a rate."""

    def __init__(
        self, limit: Limit, full_at: float = LONG_AGO, slices: list[list[float]] | None = None
    ) -> None:
        self._take_on(limit)
        self.full_at = full_at  # the bucket is kept as one number: the time at which it is full again
        # The window, as pairs of a time and an amount, the oldest first. A slice has the time of its latest
        # spending, so that counting in slices never allows more than counting each start would.
        self.slices = slices or []
        self._in_window = sum(amount for _, amount in self.slices)
        self.has_had_refund = False
        self.since = LONG_AGO  # what started before this was not charged here, and so is not refunded

    def _take_on(self, limit: Limit) -> None:
        assert limit.rate is not None
        self.limit, self.unit, self.per, self.burst = limit, limit.unit, limit.per, limit.burst
        self.interval = limit.per / limit.rate  # the seconds in which one permit comes back
        self.most = most_in_window(limit)

    def change(self, limit: Limit, is_in_use: bool, now: float) -> None:
        """Go on under another limit.

        A bucket that has been used keeps the permits, or the debt, that it has.
        """
        permits = self.permits(now)
        self._take_on(limit)
        if is_in_use or self.full_at > LONG_AGO:
            self.full_at = now + max(0.0, self.burst - permits) * self.interval

    def permits(self, now: float) -> float:
        """What the bucket holds. A debt is negative."""
        return self.burst - max(0.0, self.full_at - now) / self.interval

    def available(self, now: float) -> float:
        """How much the bucket and the window together would allow now."""
        in_window = sum(amount for at, amount in self.slices if at + self.per > now)
        return min(self.permits(now), self.most - in_window)

    def needed_for(self, cost: Cost, is_urgent: bool) -> float:
        """The permits that must be free for a task to start, which for most tasks include the reserve."""
        amount = cost.get(self.unit, 0)
        if is_urgent or not self.limit.reserve:
            return amount
        return max(amount, min(amount + self.limit.reserve, self.most))

    def ready_at(self, amount: float, set_aside: float = 0) -> float:
        """When `amount` may be spent, if `set_aside` is about to be spent first.

        An amount that is larger than the bucket may be spent when the bucket is full, and leaves a debt.
        """
        needed = set_aside + min(amount, self.burst)
        if needed > self.burst:
            return math.inf  # it depends on when the other amount is spent
        in_bucket_at = self.full_at - (self.burst - needed) * self.interval
        return max(in_bucket_at, self._fits_window_at(set_aside + amount))

    def ready_after(self, amount: float, earlier: float, now: float) -> float:
        """When `amount` may be spent, if `earlier` is spent first and as soon as it can be."""
        missing = earlier + min(amount, self.burst) - self.burst
        if amount > self.most:
            return LONG_AGO  # it is going to be refused, and need not wait for that
        fits_at = self._fits_window_at(earlier + amount) if earlier + amount <= self.most else now + self.per
        return max(max(self.full_at, now) + missing * self.interval, fits_at)

    def _fits_window_at(self, amount: float) -> float:
        if amount > self.most:
            return math.inf
        excess, at = self._in_window + amount - self.most, LONG_AGO
        for spent_at, spent in self.slices:
            if excess <= 0:
                break
            excess, at = excess - spent, spent_at + self.per
        return at

    def spend(self, amount: float, bucket_time: float, window_time: float) -> None:
        """Record a start whose time is known to lie between `bucket_time` and `window_time`."""
        if not amount:
            return
        self.full_at = max(self.full_at, bucket_time) + amount * self.interval
        self._in_window += amount
        slices = self.slices
        fits_last_slice = len(slices) > 1 and window_time - slices[-2][0] <= self.per / _SLICES
        if fits_last_slice or (slices and window_time <= slices[-1][0]):
            slices[-1] = [max(slices[-1][0], window_time), slices[-1][1] + amount]
        else:
            slices.append([window_time, amount])

    def refund(self, amount: float, spent_at: float, now: float) -> None:
        """Undo spending. Once it has left the window, the time in which it could be used again is over."""
        if spent_at < self.since or spent_at + self.per <= now:
            return
        self.full_at, self.has_had_refund = self.full_at - amount * self.interval, True
        for each in self.slices:
            if each[0] >= spent_at:
                part = min(amount, each[1])
                each[1], amount, self._in_window = each[1] - part, amount - part, self._in_window - part

    def adjust(self, amount: float, at: float, now: float) -> None:
        """Correct a charge, by a debt or by a negative refund of what was spent at `at`."""
        if amount < 0:
            self.refund(-amount, at, now)
        else:
            self.spend(amount, now, now)

    def trim(self, now: float) -> None:
        """Drop the slices that have left the window."""
        slices = self.slices
        while slices and slices[0][0] + self.per <= now:
            self._in_window -= slices.pop(0)[1]
        if not slices:
            self._in_window = 0  # which also clears the rounding errors of fractional costs

    def forgettable_at(self) -> float:
        """When a new `Rate` would behave just as this one does."""
        return max(self.full_at, self.slices[-1][0] + self.per) if self.slices else self.full_at


class Limiter:
    """One key's rate limits and concurrency cap. A task spends from all the rates together, or from none.

    A task calls `admit` when it is given a slot, `commit` when a thread starts it, and `release` when its
    function returns. If it never starts, it calls `withdraw` in place of the last two.
    """

    __slots__ = ("_set_aside", "caps", "limits", "rates", "refusal", "running", "starting")

    def __init__(self, limits: Limits) -> None:
        self.rates: tuple[Rate, ...] = ()
        self.limits: Limits = ()
        self.refusal: tuple[float, Limit | None] = (LONG_AGO, None)  # a store's latest: until when, and why
        self.caps = {False: math.inf, True: math.inf}  # by whether a task is urgent
        self.clear_usage()
        if limits:
            self.set_limits(limits, LONG_AGO)

    def clear_usage(self) -> None:
        """Forget the tasks, which the caller is going to count afresh with `count`."""
        self.running = 0  # tasks that have a place in the cap, the starting ones included
        self.starting = 0  # tasks that have permits set aside and have not started
        self._set_aside: dict[str | None, float] = {}  # those permits, by unit

    def count(self, set_aside: Cost | None) -> None:
        """Count a task that has a place in the cap, and the permits that are set aside for it, if any are."""
        self.running += 1
        if set_aside is not None:
            self.starting += 1
            for unit, amount in set_aside.items():
                self._set_aside[unit] = self._set_aside.get(unit, 0) + amount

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
                rate.change(limit, self.starting > 0, now)
            rates.append(rate)
        self.limits, self.rates = limits, tuple(rates)
        self.caps = {is_urgent: cap_of(limits, is_urgent) for is_urgent in (False, True)}

    @property
    def is_unlimited(self) -> bool:
        return not any(limit.rate or limit.concurrency for limit in self.limits)

    def permits(self, now: float) -> float | None:
        """The permits that are neither spent nor set aside, of the rate that has the fewest.

        Rates with a unit count only if the key has no others. It is None if the key has no rate.
        """
        rates = [rate for rate in self.rates if rate.unit is None] or self.rates
        free = (max(0, rate.available(now) - self._set_aside.get(rate.unit, 0)) for rate in rates)
        return min(free, default=None)

    def ready_at(self, cost: Cost, is_urgent: bool) -> float:
        """When a task may start. This is infinity if the passing of time alone will not allow it."""
        if self.running >= self.caps[is_urgent]:
            return math.inf
        at = LONG_AGO
        for rate in self.rates:
            at = max(at, self._rate_ready_at(rate, cost, is_urgent))
        return at

    def _rate_ready_at(self, rate: Rate, cost: Cost, is_urgent: bool) -> float:
        return rate.ready_at(rate.needed_for(cost, is_urgent), self._set_aside.get(rate.unit, 0))

    def binding(self, cost: Cost, is_urgent: bool, now: float) -> tuple[float, Limit | None]:
        """Until when a task is held back, and by which limit. A rate goes before a cap."""
        rates = ((rate.ready_at(rate.needed_for(cost, is_urgent)), rate.limit) for rate in self.rates)
        caps = ((math.inf, each) for each in self.limits if self.running >= cap_of((each,), is_urgent))
        by_rate = max((self.refusal, *rates), key=lambda each: each[0])
        return by_rate if by_rate[0] > now else next(caps, by_rate)

    def ready_after(self, cost: Cost, is_urgent: bool, earlier: Cost, now: float) -> float:
        """About when the rates would allow a task, if tasks that cost `earlier` together go first."""
        times = (
            rate.ready_after(rate.needed_for(cost, is_urgent), earlier.get(rate.unit, 0), now)
            for rate in self.rates
        )
        return max(times, default=LONG_AGO)

    def forgettable_at(self) -> float:
        """When a new limiter would behave just as this one does."""
        if self.running:
            return math.inf
        return max(map(Rate.forgettable_at, self.rates), default=LONG_AGO)

    def admit(self, cost: Cost, now: float) -> None:
        self.count(cost)

    def commit(self, cost: Cost, waiting_since: float, now: float) -> None:
        self._end_setting_aside(cost)
        self._spend(cost, max(waiting_since, now - WAKE_UP_ALLOWANCE), now)

    def _spend(self, cost: Cost, bucket_time: float, now: float) -> None:
        for rate in self.rates:
            rate.trim(now)
            rate.spend(cost.get(rate.unit, 0), bucket_time, now)

    def withdraw(self, cost: Cost) -> None:
        self._end_setting_aside(cost)
        self.running -= 1

    def _end_setting_aside(self, cost: Cost) -> None:
        self.starting -= 1
        if not self.starting:
            return self._set_aside.clear()
        for unit, amount in cost.items():
            self._set_aside[unit] -= amount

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
    certainly cannot get. So a task spends here when it is admitted, and is refunded if the store refuses it.
    """

    __slots__ = ("held_until", "refused_since", "spares_urgent", "worth_asking_at")

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self.held_until = LONG_AGO  # the store has said that it is of no use to ask before this
        self.worth_asking_at = LONG_AGO  # the same, for a task that would have no place in line to keep
        self.spares_urgent = False  # whether those two times are only for tasks that have to leave a reserve
        self.refused_since = math.inf  # the first refusal since the store last granted permits

    def _rate_ready_at(self, rate: Rate, cost: Cost, is_urgent: bool) -> float:
        at = rate.ready_at(rate.needed_for(cost, is_urgent))
        return at if is_urgent and self.spares_urgent else max(at, self.held_until)

    def ready_after(self, cost: Cost, is_urgent: bool, earlier: Cost, now: float) -> float:
        at = super().ready_after(cost, is_urgent, earlier, now)
        return at if is_urgent and self.spares_urgent else max(at, self.worth_asking_at)

    def forgettable_at(self) -> float:
        """A batch comes back with a job at about `worth_asking_at`, and must not have lost its turn."""
        return max(super().forgettable_at(), self.held_until, self.worth_asking_at + 1)

    def admit(self, cost: Cost, now: float) -> None:
        self.count(cost)
        self._spend(cost, now - SHARED_ALLOWANCE, now)

    def commit(self, cost: Cost, waiting_since: float, now: float) -> None:
        self._end_setting_aside(cost)
