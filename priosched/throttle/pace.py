"""Learning the rate that a service accepts, from its refusals.

At the first refusal, the key is slowed to what was accepted in the last second. That is only a guess, and it
may be far too low, so the rate then doubles every second. At each later refusal, the rate is measured. The
service's allowance was used up at both refusals, so what it accepted between them is close to its true rate.
The key goes on a little below that, and probes upwards slowly, in case the service would take more.

A service may also refuse at random. Then the refusals go on although the key is slower than a rate that was
measured. When slowing down has clearly not helped, the key goes back to full speed. It is then not slowed
again for a minute, unless many refusals come in a row.
"""

import math

from ..limits.limiter import LONG_AGO, WAKE_UP_ALLOWANCE

_MARGIN = 0.95  # the share that we use of the rate that was accepted
_LEAST_GUESS = 5.0  # starts a second, or in a pause that is longer than a second
_LEAST_RATE = 0.2  # below this, the pauses alone keep the key slow enough
_DOUBLING = 0.7  # adding this to the rate for each answer doubles the rate every second
_SHORTEST_MEASUREMENT = 0.5  # seconds
_LEAST_PATIENCE, _MOST_PATIENCE = 10.0, 60.0  # the seconds in which a measured rate doubles
_FEWEST_ANSWERS = 40  # in which it does, however slow it is
_FREE_RATE = 1000.0  # a key that has reached this, and ten times its estimate, is no longer slowed
_NOT_BY_CHANCE = 12  # refusals in a row
_CLEARLY_SLOWER = 0.6
IDLE = 60.0  # the seconds after which the rate of an unused key is forgotten


class Pace:
    """The spacing of one key's starts. It counts tasks, whatever they cost."""

    __slots__ = (
        "_accepted",
        "_answers",
        "_base",
        "_before_last",
        "_guessed_from",
        "_ignores_until",
        "_in_a_row",
        "_last_second",
        "_last_start",
        "_measured",
        "_patience",
        "_paused",
        "_second",
        "_since",
        "_this_second",
        "_unhelpful",
        "_was_going_at",
        "rate",
    )  # fmt: skip

    def __init__(self) -> None:
        self.rate = math.inf
        self._last_start = self._before_last = self._ignores_until = LONG_AGO
        self._in_a_row = 0  # refusals with no answer between them
        # Attempts that have started and not been refused, in the second that began at `_second` and in the
        # one before.
        self._second, self._this_second, self._last_second = LONG_AGO, 0, 0

    @property
    def is_slowed(self) -> bool:
        return self.rate < math.inf

    def ready_at(self) -> float:
        return self._last_start + 1 / self.rate if self.rate < math.inf else LONG_AGO

    def forgettable_at(self, paused_until: float) -> float:
        return max(self._last_start, self._since, paused_until) + IDLE if self.is_slowed else LONG_AGO

    def reserve(self, now: float) -> None:
        self._before_last, self._last_start = self._last_start, max(self.ready_at(), now - WAKE_UP_ALLOWANCE)
        self._count_recent(now)
        self._this_second += 1
        if self.rate < math.inf:
            self._accepted += 1

    def unreserve(self) -> None:
        self.note_not_accepted(math.inf)
        self._last_start = self._before_last

    def _count_recent(self, now: float) -> float:
        """About how many attempts were accepted in the last second."""
        if now >= self._second + 2:
            self._second, self._this_second, self._last_second = now, 0, 0
        elif now >= self._second + 1:
            self._second, self._this_second, self._last_second = self._second + 1, 0, self._this_second
        return max(0, self._this_second + self._last_second * (self._second + 1 - now))

    def note_not_accepted(self, started_at: float) -> None:
        if started_at >= self._second:
            self._this_second -= 1
        elif started_at >= self._second - 1:
            self._last_second -= 1
        if self.is_slowed and started_at > self._since:
            self._accepted -= 1
        elif self.is_slowed and self._guessed_from is not None:
            self._guess(self._guessed_from - 1)  # it was still on its way when the guess was made

    def note_answer(self, started_at: float) -> None:
        self._in_a_row = 0
        if self.is_slowed and started_at > self._since:
            self._answers += 1
            if self._patience is None:
                self.rate = self._base + self._answers * _DOUBLING
            else:
                self.rate = self._base * (
                    1 + (self._answers / max(self._base * self._patience, _FEWEST_ANSWERS)) ** 3
                )
            if self.rate > max(10 * self._base, _FREE_RATE):
                self.rate = math.inf

    def restart(self, pause: float, now: float) -> None:
        """Slow down to a guess, whatever was learned before."""
        self._ignores_until = LONG_AGO
        self._begin_measuring(pause, now)
        self._measured, self._unhelpful, self._was_going_at = 0.0, 0, 0.0
        self._patience: float | None = None  # None while the rate doubles every second
        self._guess(self._count_recent(now))

    def release(self, now: float) -> None:
        """Go back to full speed, because the failures have nothing to do with the rate."""
        self.rate, self._ignores_until = math.inf, now + IDLE

    def takes_refusals_for_random(self, now: float) -> bool:
        return now < self._ignores_until and self._in_a_row < _NOT_BY_CHANCE

    def has_not_helped(self, now: float) -> bool:
        """Whether failures have gone on although the key was slowed."""
        return now < self._ignores_until or (self.is_slowed and self._accepted <= 1 and now > self._since + 1)

    def _guess(self, recently_accepted: float) -> None:
        self._guessed_from: float | None = recently_accepted
        self.rate = self._base = max(max(recently_accepted * _MARGIN, _LEAST_GUESS) / max(self._paused, 1), 1)

    def _begin_measuring(self, pause: float, now: float) -> None:
        self._since, self._paused, self._accepted, self._answers = now, pause, 0, 0

    def note_refusal(self, started_at: float, pause: float, now: float) -> None:
        """Call this after `note_not_accepted`. `pause` is how long the key now waits."""
        self._in_a_row += pause > 0  # failures that pause nothing are left to the rule for outages
        if self.takes_refusals_for_random(now):
            return
        if not self.is_slowed:
            return self.restart(pause, now)
        if started_at <= self._since:
            return
        if self._accepted <= 0:  # the service has not recovered from the last refusal
            self._paused += pause
        elif now - self._since >= _SHORTEST_MEASUREMENT:
            self._measure(pause, now)
        else:
            self._go_on_at(self.rate, _LEAST_PATIENCE)

    def _measure(self, pause: float, now: float) -> None:
        measured, rate = self._accepted / (now - self._since), self.rate
        # Refusals below a measured rate.
        self._unhelpful = self._unhelpful + 1 if rate < self._measured else 0
        if not self._unhelpful:
            self._was_going_at = rate
        if self._unhelpful >= (2 if rate <= _CLEARLY_SLOWER * self._was_going_at else 4):
            return self.release(now)
        # The service may have had room to spare during the pause, or while the rate was rising.
        active = now - self._since - self._paused
        accepted = max(
            measured, self._accepted / max(active, self._paused, 1), self._count_recent(now) * (active > 1.5)
        )
        # A refusal that costs a long pause is risked less often.
        self._go_on_at(
            _MARGIN * min(rate, max(accepted, rate / 3)),
            min(max(30 * pause, _LEAST_PATIENCE), _MOST_PATIENCE),
        )
        self._measured = min(rate, accepted)
        self._begin_measuring(pause, now)

    def _go_on_at(self, rate: float, patience: float | None) -> None:
        self.rate = self._base = max(rate, _LEAST_RATE)
        self._patience, self._guessed_from, self._answers = patience, None, 0
