"""What is known of the service behind one key: its pause, its rate, its outage and its quota."""

import math

from ..limits.limiter import LONG_AGO
from ..policy import Retry
from .pace import IDLE, Pace

FAILURES_IN_A_ROW = 10
FAILED_TASKS = 5
BACKLOG = 50  # with fewer unfinished tasks, failing quickly serves the caller better than waiting
_FIRST_WAIT, _LONGEST_WAIT = 0.25, 4.0  # the seconds between two probes
_LONGEST_PROBE = 65.0  # a probe that hangs for longer than this no longer holds up the next
BRIEF = 5.0  # an outage that ends within so many seconds may have been a false alarm
# The first five probes are usually untried tasks. Five is enough for them to take longer than `BRIEF`.
_UNTRIED_PROBES = 5
_SECOND_ATTEMPT_EVERY = 4  # after those, every fourth probe is a task that has failed once
_STALE = 120.0  # an attempt that starts so many seconds after the last failure begins a new run
# The seconds after a pause within which the next attempt starts, unless something else holds it back.
_PROMPTLY = 10.0


class Outage:
    """A run of "unavailable" failures. Its owner drops it at any other outcome."""

    def __init__(self, false_alarms: int) -> None:
        # A run of broken tasks looks like an outage, until a probe soon succeeds. Each such false alarm
        # makes the next one harder to raise.
        self._threshold = FAILURES_IN_A_ROW * 2 ** min(false_alarms, 4)
        self._failures = 0
        self.has_fresh_failure = False  # whether a task has failed in it that had never failed before
        self.failed_probes = 0
        self.may_be_throttling = False  # whether its failures are those with which nginx throttles
        self.slowing_has_not_helped = False  # whether it began although the key was slowed
        self._tasks: set[int] = set()  # the first few that have failed
        self.queued_at = math.inf  # when the oldest of the failed tasks was scheduled
        self._last_failure_at = math.inf
        self.down_since: float | None = None
        self._gives_up_at = math.inf
        self._wait = _FIRST_WAIT
        self._probed_at = self._next_probe_at = LONG_AGO

    def is_stale(self, next_start: float) -> bool:
        return next_start > self._last_failure_at + _STALE

    def note_failure(self, task: int, scheduled_at: float, is_fresh: bool, now: float) -> None:
        self.has_fresh_failure |= is_fresh
        self._failures += 1
        if len(self._tasks) < FAILED_TASKS:
            self._tasks.add(task)
        self.queued_at, self._last_failure_at = min(self.queued_at, scheduled_at), now

    @property
    def is_long_enough(self) -> bool:
        return self._failures >= self._threshold and len(self._tasks) >= FAILED_TASKS

    def declare(self, now: float) -> None:
        self.down_since, self._probed_at, self._next_probe_at = now, math.inf, now + self._wait

    def set_patience(self, seconds: float) -> None:
        """The tasks wait for at most so long from when the service went down."""
        assert self.down_since is not None
        self._gives_up_at = self.down_since + seconds

    def has_given_up(self, now: float) -> bool:
        """Whether the wait is over, so that each task gets one attempt."""
        return now >= self._gives_up_at

    def wants_second_attempt(self, retries_succeed: bool) -> bool:
        """Whether the next probe should be a task that has failed once, instead of an untried one.

        Some services fail the first request for each thing, for example while they fill a cache. Untried
        tasks would keep such a service down, so some probes are second attempts, and so is the last
        one before the wait is over. But if the failed tasks are broken, only an untried one can show that
        the outage is a false alarm. So the first probes are all untried, unless the service has lately
        accepted a retry.
        """
        since_first = self.failed_probes - (1 if retries_succeed else _UNTRIED_PROBES)
        is_last = self._next_probe_at + self._next_wait() >= self._gives_up_at
        return is_last or (since_first >= 0 and since_first % _SECOND_ATTEMPT_EVERY == 0)

    def _next_wait(self) -> float:
        return min(2 * self._wait, _LONGEST_WAIT)

    def ready_at(self) -> float:
        return min(self._next_probe_at, self._gives_up_at)

    def reserve(self, now: float) -> None:
        if self.down_since is not None:
            self._probed_at, self._next_probe_at = now, now + _LONGEST_PROBE

    def unreserve(self) -> None:
        if self._probed_at < math.inf:
            self._probed_at, self._next_probe_at = math.inf, LONG_AGO

    def end_probe(self, started_at: float, now: float) -> bool:
        """An attempt has ended with no answer. Returns whether it was the probe."""
        if self.down_since is None or started_at < self._probed_at:
            return False
        self.failed_probes += 1
        self._wait = self._next_wait()
        self._probed_at, self._next_probe_at = math.inf, now + self._wait
        return True


class Quota:
    """How many more requests one account may start before the reset."""

    def __init__(self) -> None:
        self.remaining = 0  # by the latest answer; it does not count the requests in flight
        self.reset_at = LONG_AGO
        self._heard_at = LONG_AGO
        self._largest = 1  # at least so many requests are allowed after a reset
        self._after_reset = math.inf  # unless another quota allows fewer

    def note(
        self, remaining: int, reset_at: float, started_at: float, now: float, after_reset: float = math.inf
    ) -> None:
        """Answers arrive out of order. One that may be older than the last counts only if it leaves less."""
        self._largest = max(self._largest, remaining + 1)
        if started_at >= self._heard_at or self.reset_at <= now or remaining < self.remaining:
            self.remaining, self.reset_at, self._heard_at = remaining, reset_at, now
            self._after_reset = max(after_reset, 1)

    def note_unanswered(self) -> None:
        """A request has failed with no answer, and the service may have counted it."""
        self.remaining -= 1

    def ready_at(self, in_flight: int) -> float:
        if in_flight < self.remaining:
            return LONG_AGO
        return self.reset_at if in_flight < min(self._largest, self._after_reset) else math.inf


class Service:
    """Says when the service will take the key's next task.

    `feedback.py` tells it how the attempts have ended.
    """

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
