"""What follows a failed attempt. Tasks, requests and batch jobs on either store all use this one decision."""

import random
from collections.abc import Hashable
from enum import Enum, auto
from typing import NamedTuple

from ..errors import Requeue, RetryAfter
from ..keys import canonical, path_of
from ..policy import Retry

MOST_RETRY_AFTERS = 10
LONGEST_PAUSE = 600.0  # if a service asks for a longer one, the key's tasks fail at once

_random = random.SystemRandom()  # it neither disturbs a user's seeded generator nor repeats after a fork


class Action(Enum):
    """What is to become of the task."""

    GIVE_UP = auto()
    RETRY = auto()
    MOVE = auto()  # run again under another key


class RetryCounts(NamedTuple):
    """What a task has used so far of its two budgets."""

    failures: int = 0
    retry_afters: int = 0


class Decision(NamedTuple):
    """What is to become of a task whose attempt has failed, and of its key."""

    action: Action
    counts: RetryCounts  # with this attempt included
    delay: float = 0  # how long the task itself waits before it runs again
    pause: float | None = None  # how long its key waits, whatever becomes of the task
    paused_key: Hashable = None  # the key that waits, which is the task's own unless the error names another
    new_key: Hashable = None  # for MOVE


def decide(error: BaseException, policy: Retry | None, counts: RetryCounts, key: Hashable) -> Decision:
    """Decide what follows an attempt that raised `error`.

    Args:
        error: What the attempt raised.
        policy: The policy that applies to this error, or None if it is not to be retried.
        counts: What the task had used before this attempt.
        key: The task's key, or None.
    """
    if isinstance(error, Requeue):
        return Decision(Action.MOVE, counts, new_key=error.key)
    if isinstance(error, RetryAfter):
        counts = counts._replace(retry_afters=counts.retry_afters + 1)
        again = (
            policy is not None and counts.retry_afters <= MOST_RETRY_AFTERS and error.seconds <= LONGEST_PAUSE
        )
        action = Action.RETRY if again else Action.GIVE_UP
        paused_key = canonical(key if error.key is None else error.key)
        if paused_key is None:
            return Decision(action, counts, error.seconds)
        delay = 0 if paused_key in path_of(key) else error.seconds  # another key's pause would not hold it
        return Decision(action, counts, delay, error.seconds, paused_key)
    spent, counts = counts.failures, counts._replace(failures=counts.failures + 1)
    if policy is None or spent >= policy.retries:
        return Decision(Action.GIVE_UP, counts)
    return Decision(Action.RETRY, counts, policy.backoff(spent, _random.random()))


def refusal(refused_until: float, now: float) -> RetryAfter:
    """The error of a task whose key is in a pause longer than `LONGEST_PAUSE`."""
    # Rounded, as adding and then subtracting `now` can give a little more than the service asked for.
    return RetryAfter(round(refused_until - now, 6))
