"""The quota that a service announces in the headers of its answers."""

import math

from ..limits.limiter import LONG_AGO
from .headers import Announcement


class Quota:
    """How many more requests one account may start before the reset."""

    def __init__(self) -> None:
        self.remaining = 0  # by the latest answer; it does not count the requests in flight
        self.reset_at = LONG_AGO
        self._heard_at = LONG_AGO
        self._largest = 1  # at least so many requests are allowed after a reset
        self._after_reset = math.inf  # unless another quota allows fewer

    def note(self, announced: Announcement, started_at: float, now: float) -> None:
        """Answers arrive out of order. One that may be older than the last counts only if it leaves less."""
        remaining, reset_in, after_reset = announced
        self._largest = max(self._largest, remaining + 1)
        if started_at >= self._heard_at or self.reset_at <= now or remaining < self.remaining:
            self.remaining, self.reset_at, self._heard_at = remaining, now + (reset_in or 0), now
            self._after_reset = max(after_reset, 1)

    def ready_at(self, in_flight: int) -> float:
        if in_flight < self.remaining:
            return LONG_AGO
        return self.reset_at if in_flight < min(self._largest, self._after_reset) else math.inf
