"""The learned concurrency of one key: how many of its calls may be in flight. TCP calls this a window.

A service may refuse the calls beyond a cap. The window then tries one more call now and then, and steps back
if that fails. The tries come twice as often after each one that works, and four times as seldom after each
one that does not.

Or a service may queue the calls, until they time out. Once that has happened, the window grows only while
the answers take less than a third of the time-out, and shrinks while they take more.
"""

import math

from ..limits.limiter import LONG_AGO
from .pace import WAITS_BETWEEN_TRIES

# The service may refuse another call than the extra one, so a try consists of this many full-window starts.
_STARTS_IN_A_TRY = 3
_CALLS_BETWEEN_TRIES = 16  # at the most, unless a try costs a stated wait
_SLOW = 1 / 3  # an answer that takes more than this share of the time-out shows that calls are queued


class Window:
    """Holds back a key's starts while too many calls are in flight."""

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
