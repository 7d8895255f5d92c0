"""Giving a quota that sibling keys share to the more urgent one.

Nothing says whether two keys share a quota, so that is tried out. When the more urgent key is refused, the
less urgent ones wait for a moment, and it goes on at nearly the rate that all of them had together. If it is
refused again, the quota is its own. If not, and it has a backlog, the others wait while that gets through.
"""

import math
from itertools import islice, pairwise
from typing import Any

from ..throttle.records import BACKLOG

# These are seconds.
_MOMENT = 2.0
_LONGEST_HOLD = 30.0  # after this, the others go on, and it is tried out afresh
_BETWEEN_MOMENTS, _BETWEEN_TRIALS = 5.0, 60.0  # once the quota has turned out to be the key's own

_SHARE_OF_TOTAL = 0.9
_CLEARLY_FASTER = 1.3
_MANY_FAILURES = 8
_MOST_SIBLINGS = 100  # that are looked at


class RightOfWay:
    """A time in which the tasks below one priority wait for a more urgent key."""

    def __init__(self, queue: Any, priority: float, is_for_backlog: bool, now: float) -> None:
        self.queue, self.priority, self._began_at = queue, priority, now
        self._until = now + (_LONGEST_HOLD if is_for_backlog else _MOMENT)
        self._failures = 0
        self._rest = _BETWEEN_TRIALS if is_for_backlog else _BETWEEN_MOMENTS
        self.next_at = self._until  # before this, the key is not given way again

    def holds_until(self) -> float:
        got_through_at = self.queue.controller.answered_at if self.queue.size else self._began_at
        return min(self._until, max(got_through_at, self._began_at) + _MOMENT)

    def note_failure(self, has_stopped: bool, now: float) -> None:
        self._failures += 1
        if now < self._began_at + _MOMENT and (has_stopped or self._failures >= _MANY_FAILURES):
            self._until, self.next_at = now, now + self._rest


def _is_limited(queue: Any) -> bool:
    """The rate of a request's key is learned by the hidden key of its account."""
    controllers = (each.controller for each in (queue, *islice(queue.inner, _MOST_SIBLINGS)))
    return any(each.pace.rate < math.inf or each.stop is not None for each in controllers)


def make_way(refused: Any, priority: float, has_stopped: bool, now: float) -> None:
    """A `KeyQueue` has been refused. If that has stopped it, have the siblings wait that may be the cause."""
    controller, stop = refused.controller, refused.controller.stop
    for inner, outer in pairwise(refused.path):
        if (earlier := outer.right_of_way) and earlier.queue is refused and now < earlier.next_at:
            earlier.note_failure(has_stopped, now)
            return
        if not has_stopped:
            continue
        # A sibling that shares the quota has been refused too, and so has a rate.
        siblings = (each for each in islice(outer.inner, _MOST_SIBLINGS) if each is not inner and each.size)
        limited = (each for each in siblings if _is_limited(each))
        if any(next(each.waiting_tasks()).priority < priority for each in limited):
            rate = _SHARE_OF_TOTAL * outer.controller.recent_rate(now)
            is_for_backlog = refused.size >= BACKLOG
            # A rate that is no faster than the one that was refused would prove nothing.
            if not is_for_backlog or rate > _CLEARLY_FASTER * stop.pace.rate:
                begins_at = max(now, min(controller.paused_until, now + _MOMENT))
                outer.right_of_way = RightOfWay(refused, priority, is_for_backlog, begins_at)
                stop.least_rate = rate
            return
