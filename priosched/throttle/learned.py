"""The two limits that a key learns: its rate, and how many of its calls may be in flight."""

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
# The service may refuse another call than the extra one, so a try consists of this many full-window starts.
_STARTS_IN_A_TRY = 3
_CALLS_BETWEEN_TRIES = 16  # at the most, unless a try costs a stated wait
_SLOW = 1 / 3  # an answer that takes more than this share of the time-out shows that calls are queued


class Pace:
    """The learned rate of one key. It follows CUBIC, with which TCP finds the rate of a network.

    After a cut, the rate starts a little below the estimated limit. It takes one *cycle* of calls to reach
    the estimate, and grows as a cube, so that a limit which has gone up is soon found. The first estimate is
    only a guess, which may be far too low, so from there the rate goes up by one with each call.

    Rates count accepted calls of average cost, and a call's `weight` is its cost as a multiple of that
    average.
    """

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


class Window:
    """The learned concurrency of one key: how many of its calls may be in flight. TCP calls this a window.

    A service may refuse the calls beyond a cap. The window then tries one more call now and then, and steps
    back if that fails. The tries come twice as often after each one that works, and four times as seldom
    after each one that does not.

    Or a service may queue the calls, until they time out. Once that has happened, the window grows only while
    the answers take less than a third of the time-out, and shrinks while they take more.
    """

    __slots__ = ("_gap", "_timeout", "_trial_starts", "_widens_at", "size")

    def __init__(self, size: float = math.inf, timeout: float = math.inf) -> None:
        self.size, self._timeout = max(1, size), timeout
        self._widens_at = LONG_AGO if timeout == math.inf else math.inf
        self._gap = 0.0  # the seconds between two tries
        self._trial_starts = 0  # what is left of the latest try

    def is_full(self, in_flight: int) -> bool:
        return in_flight + 1 > self.size

    def ready_at(self, in_flight: int) -> float:
        return self._widens_at if self.is_full(in_flight) else LONG_AGO

    def start(self, in_flight: int, time_to_fail: float, now: float) -> bool:
        """Count a start that makes so many calls in flight, and return whether it is part of a try."""
        if in_flight > self.size:
            self.size, self._gap, self._trial_starts = in_flight, self._gap / 2, _STARTS_IN_A_TRY
            # At its fastest, the window doubles in the time that a refusal takes to arrive.
            self._widens_at = now + max(self._gap, time_to_fail / in_flight)
        is_trial = in_flight == self.size and self._trial_starts > 0
        self._trial_starts -= is_trial
        return is_trial

    def step_back(self, seconds_per_call: float, time_to_fail: float, stated_wait: float, now: float) -> None:
        """A try has failed."""
        gap = min(4 * self._gap, _CALLS_BETWEEN_TRIES * seconds_per_call)
        if self._gap > time_to_fail:  # an earlier try has failed too
            gap = max(gap, WAITS_BETWEEN_TRIES * stated_wait)
        self.size, self._trial_starts = max(1, self.size - 1), 0
        self._gap = max(gap, time_to_fail)
        self._widens_at = now + self._gap

    def note_success(self, seconds: float, in_flight: int) -> None:
        if seconds > _SLOW * self._timeout:
            self.size = max(1, self.size - 0.5)
        elif self._timeout < math.inf and self.is_full(in_flight):
            self.size += 0.5
