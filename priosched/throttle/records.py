"""What is recorded of attempts: a task's history, and a key's starts, failures, round, stop and outage."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..policy import Retry, Settings
from .learned import Pace, Window
from .verdict import Kind, Verdict

_MANY_SOURCES = 3
_RECENT_STARTS = 100
BACKLOG = 50  # with fewer tasks at stake, failing quickly usually serves the caller better than waiting
_SECONDS_FOR_EACH = 6  # each task can then pay for one probe, if probes spend retries
_LONGEST_WAIT = 3600
_WAIT_IF_NEVER_UP = 120  # the address may be wrong
_BASES_IN_A_BATCH = 120  # as a multiple of `Retry.base`
MOST_AT_STAKE = _LONGEST_WAIT // _SECONDS_FOR_EACH  # more tasks than this make no difference
_PROMPTLY = 10  # the seconds within which a key sends its next attempt, unless something else holds it back


class History(NamedTuple):
    """How a task's earlier attempts have failed."""

    failures: int = 0  # those that have spent a retry
    refusals: int = 0  # those that were throttled
    excused: int = 0  # the others, which a key's load or an outage has explained
    blamed_at: float = math.inf  # when it first failed in a way that may have been its own fault
    is_on_last_retry: bool = False

    @property
    def total(self) -> int:
        return self.failures + self.refusals + self.excused


NO_HISTORY = History()


class Start:
    """One attempt, as one key sees it."""

    was_paced = False  # whether it was the learned rate that held it back
    widens = False  # whether it goes beyond the learned concurrency
    is_trial = False  # whether it does that, or has closely followed one that did
    is_sample = False  # whether its task was picked at random

    def __init__(
        self, controller: Any, number: int, at: float, weight: float, in_flight: int, successes: int
    ) -> None:
        self.controller = controller
        self.number, self.at, self.weight = number, at, weight
        self.in_flight = in_flight  # with this one
        self.successes = successes  # of the key, before this one


class Evidence(NamedTuple):
    """A failed attempt, with what bears on how far a key is to believe it."""

    verdict: Verdict
    retry: Retry  # it sets the scale of the waits
    source: int  # identifies the task, or the inner key, that it comes from
    is_inner: bool  # whether that is an inner key
    is_suspect: bool  # whether the task has failed before, and others have succeeded since
    follows_failure: bool  # whether no attempt has succeeded since the key's previous failure
    is_repeat: bool  # whether the task has failed before, and nothing has succeeded since
    states_wait: bool  # whether it comes with a wait that is probably about the whole key
    is_persistent: bool  # whether it has failed so often that load cannot be the cause
    is_last_chance: bool  # whether it is a 502 or a 503 for a task that has no retry left

    @property
    def is_throttled(self) -> bool:
        return self.verdict.kind is Kind.THROTTLED


@dataclass(slots=True)
class Round:
    """The attempts since the key last went on after a stop."""

    first: int  # the number of its first start
    began_at: float
    accepted: float = 0  # the weight of its starts that have not failed
    failures: int = 0
    refusals: int = 0  # its failures that are about the key
    recoveries: int = 0  # its successes of tasks that had failed, other than by a refusal
    samples: int = 0
    failed_samples: int = 0
    _failed: deque[int] = field(default_factory=lambda: deque(maxlen=32))  # the numbers of the latest
    _sources: dict[int, int] = field(default_factory=dict)  # the latest few, each with its latest failure

    def add_failure(self, start: Start, source: int, is_refusal: bool) -> None:
        """`source` identifies the task, or the inner key, that the failure comes from."""
        self.refusals += is_refusal
        self._failed.append(start.number)
        self._sources.pop(source, None)
        self._sources[source] = start.number
        if len(self._sources) > _MANY_SOURCES:
            del self._sources[next(iter(self._sources))]

    def has_failed(self, failures: int, of_starts: int) -> bool:
        """Whether so many of some run of consecutive starts have failed."""
        numbers = sorted(self._failed)
        return any(last - numbers[n] < of_starts for n, last in enumerate(numbers[failures - 1 :]))

    def confirms(self, verdict: Verdict) -> bool:
        """Whether failures like this one are about the key, and not about a run of broken tasks."""
        have_samples_failed = self.failed_samples > max(1, self.samples / 3)
        return verdict.kind is Kind.THROTTLED or have_samples_failed or self.recoveries > 1

    def has_many_sources(self, latest: Start) -> bool:
        return sum(latest.number - each < _RECENT_STARTS for each in self._sources.values()) >= _MANY_SOURCES


@dataclass(slots=True)
class Stop:
    """A time in which a key sends only one probe at a time, as a circuit breaker does."""

    since: float
    cause: Evidence  # the failure that began it, or that of the latest probe
    pace: Pace  # as it was then; each probe is sent at a pace that is derived from this one
    window: Window  # likewise
    width: float = math.inf  # the calls that were in flight and not refused, if their number may be the cause
    was_expected: bool = False  # whether one failure was enough, because the key was known to be near a limit
    is_for_limit: bool = False  # whether it is put down to a limit, as opposed to an outage or a false alarm
    least_rate: float = 0  # at which the key is to go on
    until: float = 0  # when the next probe may go, or when the one in flight counts as accepted
    probe: Start | None = None  # the one in flight
    failed_probes: int = 0


class Outage:
    """A run of failures with no success, and how long a key's tasks wait for it to end.

    It begins with any failure, and its key drops it when an attempt that started later has succeeded.
    """

    def __init__(self, now: float) -> None:
        self.began_at = now
        self.waits_from = now  # later, by the time in which nothing was tried for other reasons
        self.ends_at = now  # when the tasks stop waiting for it
        self.is_over = False  # whether they have
        self.is_down = False  # whether it has lasted for long enough to be reported
        self.priority = -math.inf  # of the most urgent task that has failed
        self.is_about_service = False  # whether a task has failed in it that others had not passed by
        self.first_told_to_wait: int | None = None  # a task
        self.out_of_quota: set[int] = set()  # the tasks that have been told that the quota is used up
        self.has_outlasted_a_reset = False  # whether a task was told so after waiting for the quota's reset
        # The tasks at stake are the key's unfinished ones that had not failed before the outage.
        self.at_stake = 0
        self.counted_among = -1  # how many unfinished tasks there were at the last count
        # A batch counts in its store too, and may know that the key has succeeded in another process.
        self.is_counted_in_store = self.has_succeeded = False
        self.stored: int | None = None

    @property
    def holds_last_retries_until(self) -> float:
        """Until then, no task's last retry is spent on a probe."""
        return min(self.ends_at, self.waits_from + _LONGEST_WAIT)

    def is_at_stake(self, history: History) -> bool:
        return history.blamed_at >= self.began_at or history.total == history.refusals

    def note_idle(self, seconds: float) -> None:
        self.waits_from += max(0, seconds - _PROMPTLY)

    def note_stored(self, at_stake: int | None, has_succeeded: bool) -> None:
        """Give the count from a batch's store, or None if that has no job with the key. It needs no lock."""
        self.stored, self.has_succeeded = at_stake, has_succeeded
        self.is_counted_in_store = True

    def longest_wait(self, verdict: Verdict, has_succeeded: bool, settings: Settings, retry: Retry) -> float:
        if settings.max_outage is not None:
            return settings.max_outage
        has_succeeded |= self.has_succeeded
        if not self.is_about_service or (verdict.is_unresolved and not has_succeeded):
            return 0
        at_stake = self.at_stake if self.stored is None else self.stored
        if at_stake >= BACKLOG and (self.is_counted_in_store or not settings.is_batch):
            return min(at_stake, MOST_AT_STAKE) * _SECONDS_FOR_EACH if has_succeeded else _WAIT_IF_NEVER_UP
        return _BASES_IN_A_BATCH * retry.base if settings.is_batch and has_succeeded else 0
