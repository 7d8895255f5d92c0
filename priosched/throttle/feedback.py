"""What the end of an attempt does to one key: what it learns, how long it pauses, and when it gives up."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ..limits.limiter import LONG_AGO
from ..policy import Retry, Settings
from .controller import LONGEST_MIXED_HOLD, Controller
from .headers import Announcement
from .history import History
from .outage import Outage
from .quota import Quota
from .retry import Blame, FailedAttempt
from .rounds import Evidence, Start
from .verdict import Kind, Verdict

_SHORT_WAIT = 5.0  # seconds; a longer one may be about one task alone
_PERSISTENT = 15  # failures of one task
_CLEARLY_EARLIER = 0.25  # seconds
# These are multiples of `Retry.base`.
_BASES_FOR_OVERLOAD = 12
_BASES_UNTIL_DOWN = 4


@dataclass(slots=True)
class Reaction:
    """What has happened to one key."""

    blame: Blame = Blame.TASK
    pause: float | None = None  # how long its service has told it to wait
    refused_for: float | None = None  # if set, its waiting tasks are to fail with `RefusedTooLong`
    reason: str = ""  # for either of those
    warning: str | None = None  # it follows the key's name, and {waiting} stands for its number of tasks


class Source(NamedTuple):
    """The task, or the inner key, through which a failure has reached a key."""

    number: int
    is_inner: bool
    priority: float  # of the task
    history: History  # likewise


def on_failure(
    controller: Controller,
    start: Start,
    failed: FailedAttempt,
    source: Source,
    settings: Settings,
    count_at_stake: Callable[[Outage], None],
    now: float,
) -> Reaction:
    """The service has refused an attempt, or was unavailable. `count_at_stake` updates an outage's count."""
    verdict, history, reaction = failed.verdict, source.history, Reaction()
    assert verdict is not None
    if controller.is_mixed and (verdict.seconds or 0) > settings.max_pause:
        # The task fails, and so will each other one of its service when it is tried.
        controller.discount(start)
        return reaction
    follows_failure, is_probe = controller.outage is not None, controller.is_probe(start)
    outage = controller.outage = controller.outage or Outage(now)
    controller.has_had_trouble = True
    outage.priority, controller.reason = max(outage.priority, source.priority), verdict.reason
    is_passed_by = controller.has_passed_by(history) and history.total > history.refusals
    outage.is_about_service |= not is_passed_by or (controller.sheds_load and controller.has_recovered)
    if seconds := _pause_of_key(controller, outage, failed, source):
        pause(controller, reaction, seconds, verdict.reason, settings, now)
    evidence = _evidence(controller, outage, failed, source, follows_failure, seconds > 0)
    if verdict.is_until_reset:  # a quota that is reset all at once may be spent at any rate
        controller.discount(start)
    elif controller.note_failure(start, evidence, now):
        reaction.blame = Blame.KEY
    if failed.is_throttled:
        # The refusal must be about the key, or one task that is always refused could fail all the others.
        is_out_of_quota = seconds > 0 and verdict.is_quota_used_up and not controller.in_flight
        if is_out_of_quota or (is_probe and start.is_sample):
            _give_up_after_max_pause(controller, outage, reaction, settings, now)
    elif controller.stop is not None or outage.is_over:
        count_at_stake(outage)
        seconds = outage.longest_wait(verdict, controller.succeeded_at > LONG_AGO, settings, evidence.retry)
        outage.ends_at = outage.waits_from + seconds
        if not seconds and settings.max_outage is None and verdict.may_be_throttling:
            overload = _BASES_FOR_OVERLOAD * evidence.retry.base
            outage.ends_at = _last_sign_of_life(controller, start, now) + overload
        if now < outage.ends_at:
            _wait_for_outage(controller, outage, seconds, evidence.retry, now)
        else:
            is_counted = outage.is_counted_in_store or not settings.is_batch
            _stop_waiting(controller, outage, reaction, seconds, is_probe and is_counted, now)
    return reaction


def _evidence(
    controller: Controller,
    outage: Outage,
    failed: FailedAttempt,
    source: Source,
    follows_failure: bool,
    has_paused_key: bool,
) -> Evidence:
    verdict, retry, history = failed.verdict, failed.policy or Retry(), source.history
    assert verdict is not None
    is_passed_by = controller.has_passed_by(history)
    if controller.has_recovered:
        is_short = failed.is_throttled and 0 < (verdict.seconds or 0) <= _SHORT_WAIT
        states_wait = has_paused_key or (is_short and not source.is_inner)
    else:  # the first task that is told to wait may be a broken one
        states_wait = has_paused_key and outage.first_told_to_wait != source.number
    has_no_retry = history.failures >= retry.retries
    return Evidence(
        verdict=verdict,
        retry=retry,
        source=source.number,
        is_inner=source.is_inner,
        is_suspect=failed.is_suspect(history, controller),
        follows_failure=follows_failure,
        is_repeat=history.blamed_at < math.inf and not is_passed_by,
        states_wait=states_wait,
        is_persistent=is_passed_by and history.total >= _PERSISTENT,
        is_last_chance=verdict.may_be_throttling and has_no_retry and not source.is_inner,
    )


# Waits that the service states


def _pause_of_key(controller: Controller, outage: Outage, failed: FailedAttempt, source: Source) -> float:
    """For how long a wait that is stated to one task holds the whole key."""
    verdict = failed.verdict
    assert verdict is not None
    if not (failed.is_throttled and verdict.seconds) or source.is_inner:
        return 0
    if failed.is_demanded or verdict.is_quota_used_up:
        return verdict.seconds
    if failed.is_suspect(source.history, controller):
        return 0
    if outage.first_told_to_wait is None:
        outage.first_told_to_wait = source.number
    is_second = outage.first_told_to_wait != source.number
    return verdict.seconds if is_second or verdict.seconds <= _SHORT_WAIT else 0


def pause(
    controller: Controller, reaction: Reaction, seconds: float, reason: str, settings: Settings, now: float
) -> Reaction:
    seconds = min(seconds, LONGEST_MIXED_HOLD) if controller.is_mixed else seconds
    controller.has_had_trouble = True
    reaction.pause, reaction.reason, controller.reason = seconds, reason, reason
    if seconds > settings.max_pause:
        if controller.refused_until <= now:
            reaction.warning = (
                f"asks for a wait of {seconds:,.0f} s, which is over max_pause; "
                "{waiting} waiting tasks fail"
            )
        controller.refused_until = max(controller.refused_until, now + seconds)
    else:
        controller.paused_until = max(controller.paused_until, now + seconds)
    return reaction


def _give_up_after_max_pause(
    controller: Controller, outage: Outage, reaction: Reaction, settings: Settings, now: float
) -> None:
    waited = now - outage.waits_from
    if waited >= settings.max_pause and controller.is_mixed:
        reaction.blame, outage.is_over = Blame.HOPELESS, True
        controller.stop_waiting()
    elif waited >= settings.max_pause:
        reaction.blame, reaction.refused_for, reaction.reason = Blame.HOPELESS, waited, controller.reason
        reaction.warning = f"has refused everything for {waited:,.0f} s; {{waiting}} waiting tasks fail"
        controller.forget()


def follow_quota(
    controller: Controller,
    started_at: float,
    announced: Announcement | None,
    verdict: Verdict | None,
    settings: Settings,
    now: float,
) -> Reaction:
    """Follow what an answer's headers say about the account's quota, or that they say nothing."""
    reaction, quota = Reaction(), controller.quota
    if announced is not None and 0 < (announced.reset_in or 0) <= settings.max_pause:
        quota = controller.quota = quota or Quota()
        controller.has_had_trouble = True
        quota.note(announced, started_at, now)
        if verdict is not None and verdict.kind is Kind.THROTTLED:
            # `Retry-After` outranks the reset, which for some services is only when the quota is full again.
            quota.reset_at = min(quota.reset_at, now + (verdict.seconds or 0))
        elif quota.remaining <= 0:
            pause(controller, reaction, quota.reset_at - now, "quota used up", settings, now)
    elif quota is not None and verdict is not None and verdict.kind in (Kind.UNAVAILABLE, Kind.UNKNOWN):
        quota.remaining -= 1  # the service may have counted it
    elif quota is not None and quota.reset_at <= now and announced is None:
        controller.quota = None
    return reaction


# Outages


def _last_sign_of_life(controller: Controller, failed: Start, now: float) -> float:
    """A service that answers some calls, or is at work on them, is overloaded and not down."""
    is_at_work = any(each.at < failed.at - _CLEARLY_EARLIER for each in controller.in_flight)
    return now if is_at_work else controller.answered_at


def _wait_for_outage(
    controller: Controller, outage: Outage, seconds: float, retry: Retry, now: float
) -> None:
    outage.is_over = False  # more tasks may have arrived since it was given up
    # A key that has learned a low rate may have to wait for a few of its intervals when all is well.
    has_lasted = now - outage.began_at > _BASES_UNTIL_DOWN * retry.base + 3 / controller.pace.rate
    outage.is_down |= has_lasted and seconds > 0


def _stop_waiting(
    controller: Controller, outage: Outage, reaction: Reaction, seconds: float, is_final: bool, now: float
) -> None:
    """After a wait, each task gets one attempt. If there was none, each gets its own retries."""
    if is_final and (seconds or not controller.in_flight):
        outage.is_over = True
        controller.stop_waiting()
    if not seconds:
        outage.waits_from = now
    reaction.blame = Blame.HOPELESS if seconds and outage.is_over else Blame.TASK
