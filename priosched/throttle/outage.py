"""A run of failures with no success, and how long a key's tasks wait for it to end."""

import math

from ..policy import Retry, Settings
from .rounds import History
from .verdict import Verdict

BACKLOG = 50  # with fewer tasks at stake, failing quickly usually serves the caller better than waiting
_SECONDS_FOR_EACH = 6  # each task can then pay for one probe, if probes spend retries
_LONGEST_WAIT = 3600
_WAIT_IF_NEVER_UP = 120  # the address may be wrong
_BASES_IN_A_BATCH = 120  # as a multiple of `Retry.base`
MOST_AT_STAKE = _LONGEST_WAIT // _SECONDS_FOR_EACH  # more tasks than this make no difference
_PROMPTLY = 10  # the seconds within which a key sends its next attempt, unless something else holds it back


class Outage:
    """It begins with any failure, and its key drops it when an attempt that started later has succeeded."""

    def __init__(self, now: float) -> None:
        self.began_at = now
        self.waits_from = now  # later, by the time in which nothing was tried for other reasons
        self.ends_at = now  # when the tasks stop waiting for it
        self.is_over = False  # whether they have
        self.is_down = False  # whether it has lasted for long enough to be reported
        self.priority = -math.inf  # of the most urgent task that has failed
        self.is_about_service = False  # whether a task has failed in it that others had not passed by
        self.first_told_to_wait: int | None = None  # a task
        self.out_of_quota: set[int] = set()  # the first two tasks that were told that the quota is used up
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
