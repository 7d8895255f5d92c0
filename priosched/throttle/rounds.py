"""What is recorded of attempts: a task's history, and a key's starts, failures, current round and stop."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..policy import Retry
from .pace import Pace
from .verdict import Kind, Verdict
from .window import Window

_MANY_SOURCES = 3
_RECENT_STARTS = 100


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
