"""What is known of the service behind one key: its pause, its rate, its outage and its quota."""

import math

from ..policy import Retry
from .outage import Outage
from .pace import IDLE, Pace
from .quota import Quota
from .rate import LONG_AGO


class Service:
    """Says when the service will take the key's next task. `feedback.py` tells it how the attempts have ended."""

    __slots__ = (
        "_paused_at", "_pauses_in_a_row", "answered_at", "false_alarms", "outage", "pace", "paused_until", "quota", "refused_since",
        "refused_until", "retries_succeed",
    )  # fmt: skip

    def __init__(self) -> None:
        self.answered_at = LONG_AGO  # the latest outcome other than "unavailable"
        self.forget()

    def forget(self) -> None:
        """Start afresh, as `resume` asks."""
        self.paused_until = LONG_AGO
        self.refused_until = LONG_AGO  # the service has asked for so long a wait that tasks fail instead
        self.refused_since = math.inf  # the first refusal since the last success
        self._paused_at, self._pauses_in_a_row = LONG_AGO, 0
        self.pace = Pace()
        self.retries_succeed = False  # whether a task that had failed has succeeded since the last outage
        self.outage: Outage | None = None
        self.false_alarms = 0  # outages in a row that were brief
        self.quota: Quota | None = None

    @property
    def is_down(self) -> bool:
        return self.outage is not None and self.outage.down_since is not None

    def ready_at(self, in_flight: int = 0) -> float:
        at = max(self.paused_until, self.pace.ready_at())
        if self.outage is not None:
            at = max(at, self.outage.ready_at())
        return at if self.quota is None else max(at, self.quota.ready_at(in_flight))

    def forgettable_at(self) -> float:
        """When an idle key may be forgotten."""
        at = max(self.paused_until, self.refused_until, self.pace.forgettable_at(self.paused_until))
        return at if self.quota is None else max(at, self.quota.reset_at + IDLE)

    def reserve(self, now: float) -> None:
        self.pace.reserve(now)
        if self.outage is not None:
            self.outage.reserve(now)

    def unreserve(self) -> None:
        self.pace.unreserve()
        if self.outage is not None:
            self.outage.unreserve()

    def note_accepted(self, started_at: float) -> None:
        self.pace.note_answer(started_at)
        if started_at > self.refused_since:
            self._pauses_in_a_row, self.refused_since = 0, math.inf

    def pause_length(self, asked: float | None, backoff: Retry, started_at: float, now: float) -> float:
        """How long a refusal pauses the key. One of an attempt from before the last pause belongs to that pause."""
        self.refused_since = min(self.refused_since, now)
        if started_at <= self._paused_at:
            return max(0.0, self.paused_until - now) if asked is None else asked
        self._paused_at, self._pauses_in_a_row = now, self._pauses_in_a_row + 1
        return backoff.backoff(self._pauses_in_a_row - 1, roll=0.5) if asked is None else asked
