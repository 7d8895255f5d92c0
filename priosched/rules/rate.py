"""One rate limit: a token bucket that spaces the starts, and a sliding window that bounds their sum.

The bucket alone would let a key spend its burst on top of a whole period's refill, which is more than a
service that counts per window allows. Time is always an argument, so the same code works on any clock.
"""

import math

from ..policy import Limit
from .cost import most_in_window

LONG_AGO = -math.inf  # a time that has always passed
_SLICES = 100  # spending within `per / _SLICES` seconds is counted together, which bounds the memory


class Rate:
    """What has been spent under one `Limit` that has a rate."""

    __slots__ = ("_in_window", "burst", "full_at", "interval", "most", "per", "since", "slices", "unit")

    def __init__(
        self, limit: Limit, full_at: float = LONG_AGO, slices: list[list[float]] | None = None
    ) -> None:
        self._take_on(limit)
        self.full_at = full_at  # the bucket is kept as one number: the time at which it is full again
        # The window, as pairs of a time and an amount, the oldest first. A slice has the time of its latest
        # spending, so that counting in slices never allows more than counting each start would.
        self.slices = slices or []
        self._in_window = sum(amount for _, amount in self.slices)
        self.since = LONG_AGO  # what started before this was not charged here, and so is not refunded

    def _take_on(self, limit: Limit) -> None:
        assert limit.rate is not None
        self.unit, self.per, self.burst = limit.unit, limit.per, limit.burst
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

    def ready_at(self, amount: float, reserved: float = 0) -> float:
        """When `amount` may be spent, if `reserved` is about to be spent first.

        An amount that is larger than the bucket may be spent when the bucket is full, and leaves a debt.
        """
        needed = reserved + min(amount, self.burst)
        if needed > self.burst:
            return math.inf  # it depends on when the reserved amount is spent
        return max(
            self.full_at - (self.burst - needed) * self.interval, self._fits_window_at(reserved + amount)
        )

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
        if slices and (
            window_time <= slices[-1][0]
            or (len(slices) > 1 and window_time - slices[-2][0] <= self.per / _SLICES)
        ):
            slices[-1] = [max(slices[-1][0], window_time), slices[-1][1] + amount]
        else:
            slices.append([window_time, amount])

    def refund(self, amount: float, spent_at: float, now: float) -> None:
        """Undo spending. Once it has left the window, the time in which it could be used again is over."""
        if spent_at < self.since or spent_at + self.per <= now:
            return
        self.full_at -= amount * self.interval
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
