"""What follows a failed attempt. Tasks, requests and batch jobs on either store all use this one decision.

It depends on the task alone, and is made outside the scheduler's lock. `feedback.py` then applies it to the
task's key, and may amend it by what is known of the service.

A failure that has had its retries is marked as final, so that a job which fails with it is not retried too.
"""

import random
import time
from collections.abc import Hashable
from concurrent.futures import Future
from contextvars import ContextVar
from enum import Enum, auto
from typing import Any, NamedTuple

from ..errors import Requeue, RetryAfter
from ..keys import canonical, path_of
from ..policy import Operation, Retry
from .headers import Announcement
from .verdict import UNKNOWN, Kind, Verdict, answer_in, causes, judge, judge_error, without_effect

MOST_REFUSALS = 10  # how often a task runs again after it was throttled
_RETRIED_CLIENT_ERRORS = (408, 409, 425)
_MARK = "_priosched_final"

_random = random.SystemRandom()  # it neither disturbs a user's seeded generator nor repeats after a fork
_watcher: ContextVar["LatestRequest | None"] = ContextVar("latest_request", default=None)


class Action(Enum):
    """What is to become of the task."""

    GIVE_UP = auto()
    RETRY = auto()
    MOVE = auto()  # run again under another key


class RetryCounts(NamedTuple):
    """What a task has used so far of its two budgets."""

    failures: int = 0
    refusals: int = 0


class Decision(NamedTuple):
    """What is to become of a task whose attempt has failed, and what its key is to be told."""

    action: Action
    counts: RetryCounts  # with this attempt included
    delay: float = 0  # how long the task itself waits before it runs again
    new_key: Hashable = None  # for MOVE
    verdict: Verdict | None = None
    paused_key: Hashable = None  # the key that is throttled: the task's own, unless the error names another
    backoff: Retry = Retry()  # for the length of that key's pause, if the service has not said
    # `react` uses this in place of `delay` if it takes a refusal for a random one and does not pause the key,
    # or if it takes a 503 for a refusal. With None, it may do neither.
    refusal_delay: float | None = None
    is_last_retry: bool = False  # whether this decision spends the task's last retry

    @property
    def is_throttled(self) -> bool:
        return self.verdict is not None and self.verdict.kind is Kind.THROTTLED


# For an attempt that was signalled to stop.
CUT_SHORT = Decision(Action.GIVE_UP, RetryCounts(), verdict=UNKNOWN)


class Account(NamedTuple):
    """The last part of a hidden key, which holds those tasks of a key that use the same credentials."""

    digest: bytes


class ServiceCall(Operation):
    """An operation that judges its own errors, and may report on its account's quota."""

    account: Account | None = None  # this needs a scheduler whose `default_limit_covers_inner_keys`
    announcement: Announcement | None = None  # from the latest attempt
    # Whether the task ends where it would be retried, with the `Reaction` as its result. Its owner is then to
    # schedule the next attempt, and to bring the `earlier_counts`.
    is_retried_by_owner = False
    reaction: Any = None  # the `Reaction` to the latest attempt
    earlier_counts = RetryCounts()

    def verdict_on(self, error: BaseException, policy: Retry | None) -> Verdict | None:
        """`policy` is what `retry_policy` has returned."""
        return verdict_for_callable(error, policy)

    def is_retry_free(self) -> bool:
        """Whether the attempt that has failed got further than any before it, so that it spends no retry."""
        return False

    def on_giving_up(self) -> None:
        """No retry is going to follow, and the future is about to settle. Not every ending calls this."""


def verdict_for_callable(error: BaseException, policy: Retry | None) -> Verdict | None:
    """An SDK's error acts on the key only if the task has retries, and its policy selects the error."""
    verdict = judge_error(error, policy.statuses if policy else (), time.time())
    return (
        verdict if isinstance(error, RetryAfter) or (policy and policy.retries) else without_effect(verdict)
    )


def has_listed_status(error: BaseException, retry: Retry | None) -> bool:
    """Whether `Retry.statuses` selects an error, whatever `Retry.on` says."""
    if retry is None or not retry.statuses:
        return False
    return (answer := answer_in(error)) is not None and answer.status in retry.statuses


def is_worth_retrying(error: BaseException, retry: Retry) -> bool:
    """Whether an error of a user's function is retried, when it is part of a job or of a request.

    Most are. A lasting 4xx is not, and nor is the failure of a request that has had its own retries.
    """
    if is_final_failure(error):
        return False
    answer = answer_in(error)
    if answer is not None and 400 <= answer.status < 500:
        return (
            answer.status in _RETRIED_CLIENT_ERRORS or judge(answer, retry.statuses, time.time()) is not None
        )
    return isinstance(error, Exception)


def decide(
    error: BaseException,
    verdict: Verdict | None,
    policy: Retry | None,
    counts: RetryCounts,
    key: Hashable,
    max_pause: float,
    is_free: bool = False,
) -> Decision:
    """Decide what follows an attempt that raised `error`.

    Args:
        error: What the attempt raised.
        verdict: What that says about the service.
        policy: The policy that applies to this error, or None if it is not to be retried.
        counts: What the task had used before this attempt.
        key: The task's key, or None.
        max_pause: The longest wait that a service may ask for.
        is_free: Whether a retry is to spend nothing.
    """
    if isinstance(error, Requeue):
        return Decision(Action.MOVE, counts, new_key=error.key)
    backoff, asked = policy or Retry(), verdict.seconds if verdict else None
    if (asked or 0) > max_pause or (verdict and verdict.kind is Kind.PERMANENT):
        policy = None
    if verdict and verdict.kind is Kind.THROTTLED:
        named = error.key if isinstance(error, RetryAfter) else None
        paused_key = canonical(key if named is None else named)
        wait = _wait_after_refusal(policy, counts, asked)
        action = Action.GIVE_UP if wait is None else Action.RETRY
        counts = counts._replace(refusals=counts.refusals + 1)
        decision = Decision(action, counts, verdict=verdict, paused_key=paused_key, backoff=backoff)
        if paused_key is not None and paused_key in path_of(key):  # the key's pause holds the task back
            return decision._replace(refusal_delay=wait or 0)
        return decision._replace(delay=wait or 0)
    if is_free and policy is not None:
        return Decision(Action.RETRY, counts, policy.backoff(0, _random.random()), verdict=verdict)
    wait = _wait_after_refusal(policy, counts, None) if verdict and verdict.may_be_throttling else None
    spent, counts = counts.failures, counts._replace(failures=counts.failures + 1)
    if policy is None or spent >= policy.retries:
        return Decision(Action.GIVE_UP, counts, verdict=verdict, refusal_delay=wait)
    delay = max(policy.backoff(spent, _random.random()), asked or 0)
    is_last = counts.failures == policy.retries
    return Decision(Action.RETRY, counts, delay, verdict=verdict, refusal_delay=wait, is_last_retry=is_last)


def _wait_after_refusal(policy: Retry | None, counts: RetryCounts, asked: float | None) -> float | None:
    """How long a task waits after a refusal, or None if it may not run again."""
    if policy is None or counts.refusals >= MOST_REFUSALS:
        return None
    return policy.backoff(counts.refusals, _random.random()) if asked is None else asked


def refusal(refused_until: float, now: float) -> RetryAfter:
    """The error of a task whose key is in a pause longer than `max_pause`."""
    # Rounded, as adding and then subtracting `now` can give a little more than the service asked for.
    return RetryAfter(round(refused_until - now, 6))


def mark_final(outcome: object) -> None:
    """Note on an error or a response that the scheduler is not going to retry it."""
    vars(outcome)[_MARK] = True


def is_final_failure(error: BaseException) -> bool:
    """Whether an error has that mark, has a response that has, or was raised while handling such an error."""
    links = [
        link
        for cause in causes(error, implicit_too=True)
        for link in (cause, getattr(cause, "response", None))
    ]
    return any(getattr(link, _MARK, False) is True for link in links)


class LatestRequest:
    """The latest request that one attempt of a job has scheduled.

    An error need not point to the response that caused it: `response.json()` fails on an error page with no
    word of the status. So an error that follows a failed request is put down to that request.
    """

    def __init__(self) -> None:
        self._future: Future[Any] | None = None

    def watch(self) -> None:
        """Begin an attempt, in the calling context."""
        self._future = None
        _watcher.set(self)

    def has_failed(self) -> bool:
        future = self._future
        if future is None or not future.done() or future.cancelled():
            return False
        if (error := future.exception()) is not None:
            return is_final_failure(error)
        return bool(future.result().status_code >= 500 or future.result().status_code in (408, 429))

    @staticmethod
    def note(future: Future[Any]) -> None:
        """Tell whoever watches the calling context of a new request."""
        if (watcher := _watcher.get()) is not None:
            watcher._future = future
