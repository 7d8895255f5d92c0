"""A circuit breaker: when a service counts as down, and when a task may find out whether it is back."""

import math

from .rate import LONG_AGO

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
