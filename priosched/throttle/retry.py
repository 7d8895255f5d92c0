"""What follows a failed attempt. Tasks, requests and batch jobs on either store all use this one decision.

There are two steps. Outside the scheduler's lock, an error becomes a `FailedAttempt`, which says what it
means. Under the lock, the task's keys say who is to blame, and `decide` says what happens to the task.

A failure that has had its retries is marked as final, so that a job which fails with it is not retried too.
"""

import math
import random
import time
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple

from ..errors import RetryAfter
from ..policy import Operation, Retry
from .controller import Controller
from .headers import Announcement
from .records import BACKLOG, NO_HISTORY, History
from .verdict import UNKNOWN, Kind, Verdict, answer_in, causes, judge, judge_error, without_effect

MOST_REFUSALS = 10  # how often a throttled task runs again, unless there is reason to wait for longer
_OFTEN = 3  # failures; load seldom picks the same task so often
_DOUBLINGS_IN_AN_OUTAGE = 2  # of a task's backoff, at the most; it is the key that waits the outage out
_RETRIED_CLIENT_ERRORS = (408, 409, 425)
_MARK = "_priosched_final"

_random = random.SystemRandom()  # it neither disturbs a user's seeded generator nor repeats after a fork
_watcher: ContextVar["LatestRequest | None"] = ContextVar("latest_request", default=None)


class Action(Enum):
    """What is to become of the task."""

    GIVE_UP = auto()
    RETRY = auto()
    MOVE = auto()  # run again under another key


class Blame(IntEnum):
    """What explains a failure, as far as the task's keys can tell."""

    TASK = auto()  # nothing but the task itself
    KEY = auto()  # a key's load, or an outage
    HOPELESS = auto()  # an outage or a refusal that has been waited for long enough


class FailedAttempt(NamedTuple):
    """What an attempt's error means. Working that out may run user code."""

    verdict: Verdict | None
    policy: Retry | None = None  # None if the error is not to be retried
    key: Hashable = None  # the one that a `Requeue` or a `RetryAfter` names
    is_move: bool = False  # whether it is a `Requeue`
    is_demanded: bool = False  # whether it is a `RetryAfter` that the user has raised
    has_advanced: bool = False  # whether it got further than any attempt before it, and so spends no retry
    is_last: bool = False  # whether the task must not run again, whatever its policy says

    @property
    def is_throttled(self) -> bool:
        return self.verdict is not None and self.verdict.kind is Kind.THROTTLED

    def is_suspect(self, history: History, key: Controller) -> bool:
        """Whether the task has been blamed for such a failure before, and others have succeeded since."""
        has_failed = history.refusals if self.is_throttled else history.failures or history.excused >= _OFTEN
        return bool(has_failed) and key.has_passed_by(history) and not self.is_demanded


CUT_SHORT = FailedAttempt(UNKNOWN)  # for an attempt that was signalled to stop


class Decision(NamedTuple):
    """What is to become of a task whose attempt has failed."""

    action: Action
    history: History  # with this attempt included
    delay: float = 0  # how long the task itself waits before it runs again
    new_key: Hashable = None  # for MOVE


class Account(NamedTuple):
    """The last part of a hidden key, which holds those tasks of a key that use the same credentials."""

    digest: bytes
    quota: str = ""  # the name of one of the account's quotas, if it has several


class ServiceCall(Operation):
    """An operation that judges its own errors, and may report on its account's quota."""

    account: Account | None = None  # this needs a scheduler whose `default_limit_covers_inner_keys`
    announcement: Announcement | None = None  # from the latest attempt
    was_answered = True  # whether a `Requeue` from the latest attempt shows that the service is up
    # Whether the task ends where it would be retried, with the `Decision` as its result. Its owner is then to
    # schedule the next attempt, and to bring the `earlier_history`.
    is_retried_by_owner = False
    decision: Decision | None = None  # on the latest attempt
    reactions: Sequence[tuple[Hashable, Any]] = ()  # to that attempt: keys, each with its `Reaction`
    earlier_history = NO_HISTORY
    is_repeatable = True
    was_signalled = False  # whether any of its attempts has been asked to stop

    def retry_policy(self, retry: Retry | None, error: BaseException) -> Retry | None:
        if retry is None:
            return super().retry_policy(retry, error)
        if retry.on is None:
            return retry if self.is_retried_by_default(error, retry) else None
        is_selected = isinstance(error, RetryAfter) or has_listed_status(error, retry) or retry.selects(error)
        return retry if is_selected else None

    def is_retried_by_default(self, error: BaseException, retry: Retry) -> bool:
        """Whether an error is retried under a policy that has no `on`."""
        return isinstance(error, Exception)

    def verdict_on(self, error: BaseException, policy: Retry | None) -> Verdict | None:
        """An SDK's error acts on the key only if the `policy` that has been chosen for it has retries."""
        verdict = judge_error(error, policy.statuses if policy else (), time.time())
        has_effect = isinstance(error, RetryAfter) or (policy and policy.retries)
        return verdict if has_effect else without_effect(verdict)

    def is_retry_free(self) -> bool:
        """Whether the attempt that has failed got further than any before it, so that it spends no retry."""
        return False

    def on_giving_up(self) -> None:
        """The task has no retry left, so it is probably about to end. Not every ending calls this."""


def is_unheeded_refusal(error: BaseException) -> bool:
    """Whether the error of a task with no retry policy is a refusal, which a policy would wait out."""
    with suppress(Exception):  # reading another library's error may raise anything
        verdict = None if isinstance(error, RetryAfter) else judge_error(error, (), time.time())
        return verdict is not None and verdict.kind is Kind.THROTTLED and not is_final_failure(error)
    return False


def has_listed_status(error: BaseException, retry: Retry) -> bool:
    """Whether `Retry.statuses` selects an error, whatever `Retry.on` says."""
    answer = answer_in(error) if retry.statuses else None
    return answer is not None and answer.status in retry.statuses


def is_worth_retrying(error: BaseException, retry: Retry) -> bool:
    """Whether an error of a user's function is retried, when it is part of a job or of a request.

    Most are. A lasting 4xx is not, and nor is the failure of a request that has had its own retries.
    """
    if is_final_failure(error):
        return False
    answer = answer_in(error)
    if answer is None or not 400 <= answer.status < 500 or answer.status in _RETRIED_CLIENT_ERRORS:
        return isinstance(error, Exception)
    return judge(answer, retry.statuses, time.time()) is not None


def decide(
    failed: FailedAttempt,
    history: History,
    blame: Blame,
    keys: Sequence[Controller],
    waiting: int,
    max_pause: float,
    now: float,
) -> Decision:
    """Decide what follows a failed attempt.

    Args:
        failed: What its error means.
        history: That of its task, before this attempt.
        blame: What the task's keys have made of the failure.
        keys: Their controllers, the innermost first.
        waiting: How many tasks wait under the innermost.
        max_pause: The longest wait that a service may ask for.
        now: The time.
    """
    if failed.is_last:
        return Decision(Action.GIVE_UP, history)
    if failed.is_move:
        return Decision(Action.MOVE, history, new_key=failed.key)
    verdict, policy = failed.verdict or UNKNOWN, failed.policy
    stated = verdict.seconds or 0
    if policy is None or blame is Blame.HOPELESS or verdict.kind is Kind.PERMANENT or stated > max_pause:
        return Decision(Action.GIVE_UP, history)
    is_passed_by, may_retry = keys[0].has_passed_by(history), True
    doublings: float | None  # of the backoff, or None for no backoff
    if failed.is_demanded:
        may_retry, doublings = history.refusals < MOST_REFUSALS, None
        after = history._replace(refusals=history.refusals + 1)
    elif failed.is_throttled:
        refusals_pass = _refusals_pass(keys, policy, is_passed_by, max_pause, now)
        has_backlog = blame is Blame.KEY and waiting >= BACKLOG
        may_retry = history.refusals < MOST_REFUSALS or refusals_pass or has_backlog
        if refusals_pass:
            # The task backs off slowly, and only if nothing else holds it or it may be at fault.
            is_held = (stated or blame is Blame.KEY) and not is_passed_by
            doublings = None if is_held else history.refusals / 2
        else:
            doublings = None if stated else history.refusals
        after = history._replace(refusals=history.refusals + 1)
    elif failed.has_advanced:
        doublings, after = 0, history
    elif blame is Blame.KEY and not verdict.may_have_had_effect:
        doublings = history.excused / 2 if is_passed_by else min(history.excused / 2, _DOUBLINGS_IN_AN_OUTAGE)
        after = history._replace(excused=history.excused + 1)
    else:
        may_retry, doublings = history.failures < policy.retries, history.failures
        after = history._replace(failures=history.failures + 1)
    # Only a refusal that the key's load explains is surely not about the task, unless that keeps happening.
    is_blamed = blame is Blame.TASK or not failed.is_throttled or stated or after.refusals >= _OFTEN
    after = after._replace(
        blamed_at=min(history.blamed_at, now if is_blamed else math.inf),
        is_on_last_retry=0 < after.failures == policy.retries,
    )
    backoff = 0 if doublings is None else policy.backoff(doublings, _random.random())
    is_held_by_key = any(key.paused_until >= now + stated for key in keys)
    delay = max(backoff, 0 if is_held_by_key else stated)
    return Decision(Action.RETRY if may_retry else Action.GIVE_UP, after, delay)


def _refusals_pass(
    keys: Sequence[Controller], policy: Retry, is_passed_by: bool, max_pause: float, now: float
) -> bool:
    """Whether a refused task has got through, and the service has answered recently enough to go on hoping.

    A task that others have passed by may be at fault itself, so it is given less time: as much as its first
    refusals take, or twice the longest that the key has had to stop for.
    """
    patience = max_pause
    if is_passed_by:
        backoffs = sum(policy.backoff(n, 0.5) for n in range(MOST_REFUSALS))
        patience = max(backoffs, *(2 * key.longest_stop for key in keys))
    return any(key.has_recovered and now - key.answered_at < patience for key in keys)


class ServiceRefusal(RetryAfter):
    """A service's own answer. Unlike a user's `RetryAfter`, it may be about one task alone."""


class RefusedTooLong(RetryAfter):
    """The error of a waiting task whose key has been refused for `max_pause` seconds, with no success."""

    def __str__(self) -> str:
        return f"the service has refused every attempt for {self.seconds:,.0f} s ({self.reason})"


def refusal(
    seconds: float, reason: str, kind: type[RetryAfter] = RetryAfter, key: Hashable = None
) -> RetryAfter:
    """The error of a waiting task that fails because its key has been told to wait for too long."""
    # Rounded, as adding and then subtracting the time can give a little more than the service asked for.
    error = kind(round(seconds, 6), key=key)
    error.reason = reason
    return error


def mark_final(outcome: object) -> None:
    """Note on an error or a response that the scheduler is not going to retry it."""
    vars(outcome)[_MARK] = True


def is_final(outcome: object) -> bool:
    return getattr(outcome, _MARK, False) is True


def is_final_failure(error: BaseException) -> bool:
    """Whether an error has that mark, has a response that has, or was raised while handling such an error."""
    links = causes(error, implicit_too=True)
    return any(is_final(link) or is_final(getattr(link, "response", None)) for link in links)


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
