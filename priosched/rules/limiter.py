"""When a key may start its next task. Time is always an argument, so the same code works on any clock."""

import math

from ..policy import Limit

LONG_AGO = -math.inf  # a time that has always passed
WAKE_UP_ALLOWANCE = 0.001  # seconds


class TokenBucket:
    """A token bucket that is kept as one number: the time at which it will be full again."""

    __slots__ = ("burst", "full_at", "interval")

    def __init__(self, limit: Limit, full_at: float = LONG_AGO) -> None:
        assert limit.rate is not None
        self.interval = limit.per / limit.rate  # the seconds in which one token comes back
        self.burst = limit.burst
        self.full_at = full_at

    def tokens(self, now: float) -> float:
        return max(0.0, self.burst - max(0.0, self.full_at - now) / self.interval)

    def ready_at(self, count: int = 1) -> float:
        """When the bucket will hold `count` tokens."""
        return math.inf if count > self.burst else self.full_at - (self.burst - count) * self.interval

    def spend(self, now: float) -> None:
        self.full_at = max(self.full_at, now) + self.interval

    def set_tokens(self, tokens: float, now: float) -> None:
        self.full_at = now + max(0.0, self.burst - tokens) * self.interval


class Limiter:
    """One key's rate limit, concurrency cap and pauses.

    A task calls `reserve` when it is given a slot, `commit` when a thread starts it, and `release` when its
    function returns. If it never starts, it calls `refund` in place of the last two.
    """

    __slots__ = (
        "_bucket", "_cap", "_has_rate", "_paused_until", "_refused_until", "_reserved", "_reserved_at",
        "_running",
    )  # fmt: skip

    def __init__(self, limit: Limit | None) -> None:
        # The bucket outlasts the removal of the rate, so that setting a rate again grants no free burst.
        self._bucket: TokenBucket | None = None
        self._running = 0  # tasks that have a place in the cap, the reserved ones included
        self._reserved = 0  # tasks that have a token set aside and have not started
        self._reserved_at = LONG_AGO
        self._paused_until = LONG_AGO
        self._refused_until = LONG_AGO
        self._has_rate = False
        self.set_limit(limit, 0.0)

    def set_limit(self, limit: Limit | None, now: float) -> None:
        """Change the limit. A bucket that has been used keeps the tokens that it has."""
        old = self._bucket
        is_used = old is not None and (old.full_at > LONG_AGO or (self._reserved > 0 and self._has_rate))
        self._cap = limit.concurrency if limit and limit.concurrency else math.inf
        self._has_rate = bool(limit and limit.rate)
        if limit and limit.rate:
            bucket = TokenBucket(limit)
            if old is not None and is_used:
                bucket.set_tokens(old.tokens(now), now)
            self._bucket = bucket

    def set_usage(self, running: int, reserved: int) -> None:
        """Replace the counts of tasks, which the caller has counted afresh."""
        self._running, self._reserved = running, reserved

    @property
    def is_unlimited(self) -> bool:
        return not self._has_rate and self._cap == math.inf

    @property
    def cap(self) -> float:
        return self._cap

    @property
    def running(self) -> int:
        return self._running

    def tokens(self, now: float) -> float | None:
        """The tokens that are neither spent nor set aside, or None if the key has no rate."""
        if self._bucket is None or not self._has_rate:
            return None
        return max(0, self._bucket.tokens(now) - self._reserved)

    def ready_at(self) -> float:
        """When another task may start. This is infinity if the passing of time alone will not allow it."""
        if self._running >= self._cap:
            return math.inf
        if self._bucket is None or not self._has_rate:
            return self._paused_until
        return max(self._paused_until, self._bucket.ready_at(self._reserved + 1))

    def forgettable_at(self) -> float:
        """When a new limiter would behave just as this one does."""
        if self._running:
            return math.inf
        full_at = LONG_AGO if self._bucket is None else self._bucket.full_at
        return max(full_at, self._paused_until, self._refused_until)

    def reserve(self, now: float) -> None:
        self._running += 1
        self._reserved += 1
        self._reserved_at = now

    def commit(self, now: float) -> None:
        self._reserved -= 1
        if self._bucket is not None and self._has_rate:
            # The token is dated from its reservation, so that the time a worker takes to wake does not lower
            # the rate. After a longer wait it is dated from the start, so that starts cannot bunch.
            self._bucket.spend(max(self._reserved_at, now - WAKE_UP_ALLOWANCE))

    def refund(self) -> None:
        self._reserved -= 1
        self._running -= 1

    def release(self) -> None:
        self._running -= 1

    def pause_until(self, until: float) -> None:
        """Let no task start before `until`. A pause never shortens another."""
        self._paused_until = max(self._paused_until, until)

    def refuse_until(self, until: float) -> None:
        """Note that the service has asked for so long a wait that the key's tasks are to fail instead."""
        self._refused_until = max(self._refused_until, until)

    @property
    def refused_until(self) -> float:
        return self._refused_until

    def resume(self) -> None:
        self._paused_until = self._refused_until = LONG_AGO
