"""The learned rate of one key. It follows CUBIC, with which TCP finds the rate of a network.

After a cut, the rate starts a little below the estimated limit. It takes one *cycle* of calls to reach the
estimate, and grows as a cube, so that a limit which has gone up is soon found. The first estimate is only a
guess, which may be far too low, so from there the rate goes up by one with each call.

Rates count calls of average cost, and a call's `weight` is its cost as a multiple of that average.
"""

import math

from ..limits.limiter import LONG_AGO, WAKE_UP_ALLOWANCE

_MARGIN = 0.95  # the share of the estimated limit at which a cycle starts
_TRUST = 0.6  # the weight of the accepted rate in that estimate, against the rate that was refused
_PUSH = 1.05  # the factor by which `push` raises the rate
CALLS_IN_A_CYCLE = 50
# Each try of a limit costs a wait, so tries are at least this many such waits apart.
WAITS_BETWEEN_TRIES = 20
_SHORT_STOP = 5  # seconds
_LOWEST_RATE = 1 / 30  # below this, the probes alone keep the key slow enough
FEW_CALLS = 10  # a round with fewer is too short to measure


class Pace:
    """Spaces one key's starts. Only the calls that the service accepts count towards the rate."""

    __slots__ = ("_base", "_cycle", "_made", "_pushed", "next_at", "proven", "rate")

    def __init__(self, rate: float = math.inf, cycle: float = 0) -> None:
        self.rate = self._base = rate  # now, and at the start of the cycle
        self.next_at = LONG_AGO
        self._cycle = cycle  # its length in calls, or 0 while the rate is a guess
        self._made = 0.0  # the calls in it that the rate has held back
        self._pushed = 1.0  # the factor by which `push` has raised the rate
        self.proven = 0.0  # the highest rate that the service has lately been seen to accept

    @property
    def is_measured(self) -> bool:
        return self._cycle > 0

    @property
    def is_near_limit(self) -> bool:
        """Whether the cycle has gone on for long enough that a refusal is no surprise."""
        return self.is_measured and self._made >= max(self._cycle, CALLS_IN_A_CYCLE) / 3

    @property
    def is_past_limit(self) -> bool:
        """Whether the rate has grown beyond the estimated limit."""
        return self.is_measured and self._made >= max(self._cycle, CALLS_IN_A_CYCLE)

    def start(self, weight: float, now: float) -> bool:
        """Count a start, and return whether it was the rate that held it back."""
        if self.rate == math.inf:
            return False
        was_paced = now <= self.next_at + 1 / self.rate + WAKE_UP_ALLOWANCE
        self._grow(weight if was_paced else 0)
        self.next_at = max(self.next_at, now - WAKE_UP_ALLOWANCE) + weight / self.rate
        return was_paced

    def refund(self, weight: float, was_paced: bool) -> None:
        """Undo a start. The next one may follow at once, which shows whether the service is at its limit."""
        self.next_at -= weight / self.rate
        self._grow(-weight if was_paced else 0)

    def push(self) -> None:
        """Go a little faster after a failure that may be chance. If it is not, more failures soon follow."""
        self._base, self._pushed = self._base * _PUSH, self._pushed * _PUSH
        self._grow(0)

    def _grow(self, calls: float) -> None:
        self._made = max(0, self._made + calls)
        if self._cycle:
            self.rate = self._base * (1 + (1 / _MARGIN - 1) * (self._made / self._cycle) ** 3)
        else:
            self.rate = self._base + self._made

    def after_cut(self, calls: float, seconds: float, stopped_for: float, is_rounded: bool) -> "Pace":
        """The pace to go on at, when the service has accepted so many calls in so many seconds.

        `is_rounded` says that the stop was for a wait in whole seconds, so half a second too long on average.
        """
        calls = max(calls, 1)
        if self.rate == math.inf:
            rate = calls / max(seconds, 0.001)
            # A guess would soon overshoot, and another wait in whole seconds would then be mostly wasted.
            if is_rounded and stopped_for < _SHORT_STOP and calls >= FEW_CALLS:
                return Pace(_MARGIN * rate, cycle=2 * (calls + 2))
            return Pace(max(1, rate))
        accepted = calls / max(seconds - (0.5 if is_rounded else 0), 0.001)
        refused = max(self.rate / self._pushed, min(self.rate, accepted))
        # A rate that has risen slowly is refused close to the limit, and so counts for more.
        trust = _TRUST / 2 if self.is_near_limit else _TRUST
        limit = accepted**trust * refused ** (1 - trust)
        if self.is_measured:  # an outage, a ban or a very short round makes the accepted rate far too low
            limit = max(limit, refused / 2)
        rate = max(_MARGIN * min(self.rate, limit), _LOWEST_RATE)
        cycle = max(CALLS_IN_A_CYCLE, WAITS_BETWEEN_TRIES * stopped_for * rate)
        # A short round gives a poor estimate, which is soon tried again.
        pace = Pace(rate, min(cycle, 3 * (calls + 2)))
        pace.proven = max(self.proven, accepted * min(1, calls / FEW_CALLS))
        return pace
