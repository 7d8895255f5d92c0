"""What is known of the service behind one key: its pause, its rate, its outage and its quota."""

import math

from ..policy import Retry
from .outage import Outage
from .pace import IDLE, Pace
from .quota import Quota
from .rate import LONG_AGO

# The seconds after a pause within which the next attempt starts, unless something else holds it back.
_PROMPTLY = 10.0


class Service:
    """Says when the service will take the key's next task.

    `feedback.py` tells it how the attempts have ended.
    """

    __slots__ = (
        "_paused_at",
        "_pauses_in_a_row",
        "_refused_since",
        "answered_at",
        "false_alarms",
        "outage",
        "pace",
        "paused_until",
        "quota",
        "refused_for",
        "refused_until",
        "retries_succeed",
    )  # fmt: skip

    def __init__(self) -> None:
        self.answered_at = LONG_AGO  # the latest outcome other than "unavailable"
        self.forget()

    def forget(self) -> None:
        """Start afresh, as `resume` asks."""
        self.paused_until = LONG_AGO
        self.refused_until = LONG_AGO  # the service has asked for so long a wait that tasks fail instead
        self._refused_since = math.inf  # the first refusal since the last success
        # The seconds since then, without those in which nothing was tried for other reasons.
        self.refused_for = 0.0
        self._paused_at, self._pauses_in_a_row = LONG_AGO, 0
        self.pace = Pace()
        self.retries_succeed = False  # whether a task that had failed has succeeded since the last outage
        self.outage: Outage | None = None
        self.false_alarms = 0  # outages in a row that were brief
        self.quota: Quota | None = None

    @property
    def is_down(self) -> bool:
        return self.outage is not None and self.outage.down_since is not None

    def needs_probes(self, now: float) -> bool:
        """Whether the next task may come from anywhere in the backlog, as the first ones may be the cause."""
        if self.outage is not None and self.is_down:
            return not self.outage.has_given_up(now)
        return self._pauses_in_a_row >= 2

    def wants_second_attempt(self) -> bool:
        """Whether the next probe should be a task that has failed once, and can afford to fail again."""
        outage = self.outage
        return outage is not None and self.is_down and outage.wants_second_attempt(self.retries_succeed)

    def has_refused_for(self, seconds: float) -> bool:
        """Whether it has refused every attempt for so long, a probe included."""
        return self._pauses_in_a_row > 2 and self.refused_for >= seconds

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
        if started_at > self._refused_since:
            self._pauses_in_a_row, self._refused_since, self.refused_for = 0, math.inf, 0

    def pause_length(self, asked: float | None, backoff: Retry, started_at: float, now: float) -> float:
        """How long a refusal pauses the key.

        One of an attempt from before the last pause belongs to that pause.
        """
        self._refused_since = min(self._refused_since, now)
        if started_at <= self._paused_at:
            return max(0.0, self.paused_until - now) if asked is None else asked
        if self._pauses_in_a_row:
            self.refused_for += (
                min(started_at, max(self.paused_until, self._paused_at) + _PROMPTLY)
                - self._paused_at
                + now
                - started_at
            )
        self._paused_at, self._pauses_in_a_row = now, self._pauses_in_a_row + 1
        return backoff.backoff(self._pauses_in_a_row - 1, roll=0.5) if asked is None else asked
