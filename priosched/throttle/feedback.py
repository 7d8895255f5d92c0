"""What the end of an attempt does to one key: what it learns, how long it pauses, and when it gives up."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

from ..limits.limiter import LONG_AGO
from ..policy import Retry, Settings
from .controller import LONGEST_MIXED_HOLD, Controller
from .headers import Announcement, Quota
from .records import Evidence, History, Outage, Start
from .retry import Blame, FailedAttempt
from .verdict import Kind, Verdict

_SHORT_WAIT = 5.0  # seconds; a longer one may be about one task alone
_PERSISTENT = 15  # failures of one task
_CLEARLY_EARLIER = 0.25  # seconds
# These are multiples of `Retry.base`.
_BASES_FOR_OVERLOAD = 12
_BASES_UNTIL_DOWN = 4
_Recount = Callable[[Outage], None]  # it brings the number of tasks at stake up to date


class Source(NamedTuple):
    """The task, or the inner key, through which a failure has reached a key."""

    number: int
    is_inner: bool
    priority: float  # of the task
    history: History  # likewise


class Reaction:
    """Applies one piece of news to one key's controller. Its fields then say what has happened to the key."""

    blame = Blame.TASK
    pause: float | None = None  # how long its service has told it to wait
    refused_for: float | None = None  # if set, its waiting tasks are to fail with `RefusedTooLong`
    reason = ""  # for either of those
    warning: str | None = None  # it follows the key's name, and {waiting} stands for its number of tasks

    def __init__(self, controller: Controller, settings: Settings, now: float) -> None:
        self._controller, self._settings, self._now = controller, settings, now

    def on_failure(self, start: Start, failed: FailedAttempt, source: Source, recount: _Recount) -> None:
        """The service has refused an attempt, or was unavailable."""
        controller, verdict, history = self._controller, failed.verdict, source.history
        assert verdict is not None
        if controller.is_mixed and (verdict.seconds or 0) > self._settings.max_pause:
            # The task fails, and so will each other one of its service when it is tried.
            return controller.discount(start)
        follows_failure, is_probe = controller.outage is not None, controller.is_probe(start)
        outage = controller.outage = controller.outage or Outage(self._now)
        controller.has_had_trouble = True
        outage.priority, controller.reason = max(outage.priority, source.priority), verdict.reason
        is_passed_by, retry = controller.has_passed_by(history), failed.policy or Retry()
        may_be_broken = is_passed_by and history.total > history.refusals
        outage.is_about_service |= not may_be_broken or (controller.sheds_load and controller.has_recovered)

        if seconds := self._pause_of_key(outage, verdict, failed, source):
            self.pause_key(seconds, verdict.reason)
        if controller.has_recovered:
            is_short = failed.is_throttled and 0 < (verdict.seconds or 0) <= _SHORT_WAIT
            states_wait = seconds > 0 or (is_short and not source.is_inner)
        else:  # the first task that is told to wait may be a broken one
            states_wait = seconds > 0 and outage.first_told_to_wait != source.number
        has_no_retry = history.failures >= retry.retries
        evidence = Evidence(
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
        if verdict.is_until_reset:  # a quota that is reset all at once may be spent at any rate
            controller.discount(start)
        elif controller.note_failure(start, evidence, self._now):
            self.blame = Blame.KEY

        if failed.is_throttled:
            # The refusal must be about the key, or one task that is always refused could fail all the others.
            if is_probe and start.is_sample:
                self._give_up_after_max_pause(outage)
            elif verdict.is_quota_used_up and 0 < seconds <= self._settings.max_pause:
                outage.has_outlasted_a_reset |= start.at > outage.began_at  # the key was paused in between
                self._on_used_up_quota(outage, source)
        elif controller.stop is not None or outage.is_over:
            recount(outage)
            self._wait_or_give_up(outage, start, evidence, is_probe)

    # Waits that the service states

    def _pause_of_key(self, outage: Outage, verdict: Verdict, failed: FailedAttempt, source: Source) -> float:
        """For how long a wait that is stated to one task holds the whole key."""
        if not (failed.is_throttled and verdict.seconds) or source.is_inner:
            return 0
        if failed.is_demanded or verdict.is_quota_used_up:
            return verdict.seconds
        if failed.is_suspect(source.history, self._controller):
            return 0
        if outage.first_told_to_wait is None:
            outage.first_told_to_wait = source.number
        is_second = outage.first_told_to_wait != source.number
        return verdict.seconds if is_second or verdict.seconds <= _SHORT_WAIT else 0

    def pause_key(self, seconds: float, reason: str) -> Self:
        controller, now = self._controller, self._now
        seconds = min(seconds, LONGEST_MIXED_HOLD) if controller.is_mixed else seconds
        controller.has_had_trouble = True
        self.pause, self.reason, controller.reason = seconds, reason, reason
        if seconds <= self._settings.max_pause:
            controller.paused_until = max(controller.paused_until, now + seconds)
            return self
        if controller.refused_until <= now:
            wait = f"a wait of {seconds:,.0f} s, which is over max_pause"
            self.warning = f"asks for {wait}; {{waiting}} waiting tasks fail"
        controller.refused_until = max(controller.refused_until, now + seconds)
        return self

    def _on_used_up_quota(self, outage: Outage, source: Source) -> None:
        """A task that is refused again may be at fault itself, so another is tried after the next reset."""
        controller, is_too_long = self._controller, self._now - outage.waits_from >= self._settings.max_pause
        controller.ask_for_sample(source.history.refusals > 0 or outage.has_outlasted_a_reset)
        outage.out_of_quota.add(source.number)
        if len(outage.out_of_quota) == 1:
            self.blame = Blame.HOPELESS if is_too_long else Blame.TASK
        elif is_too_long and not controller.in_flight:
            self._give_up_after_max_pause(outage)
        elif not is_too_long and not controller.has_passed_by(source.history):
            self.blame = Blame.KEY

    def _give_up_after_max_pause(self, outage: Outage) -> None:
        controller, waited = self._controller, self._now - outage.waits_from
        if waited >= self._settings.max_pause and controller.is_mixed:
            self.blame, outage.is_over = Blame.HOPELESS, True
            controller.stop_waiting()
        elif waited >= self._settings.max_pause:
            self.blame, self.refused_for, self.reason = Blame.HOPELESS, waited, controller.reason
            self.warning = f"has refused everything for {waited:,.0f} s; {{waiting}} waiting tasks fail"
            controller.forget()

    def follow_quota(self, sent_at: float, announced: Announcement | None, verdict: Verdict | None) -> Self:
        """Follow what an answer's headers say about the account's quota, or that they say nothing."""
        controller, quota, now = self._controller, self._controller.quota, self._now
        if announced is not None and 0 < (announced.reset_in or 0) <= self._settings.max_pause:
            quota = controller.quota = quota or Quota()
            controller.has_had_trouble = True
            quota.note(announced, sent_at, now)
            if verdict is not None and verdict.kind is Kind.THROTTLED:
                # `Retry-After` outranks the reset, which may only be when the quota is full again.
                quota.reset_at = min(quota.reset_at, now + (verdict.seconds or 0))
            elif quota.remaining <= 0:
                self.pause_key(quota.reset_at - now, "quota used up")
        elif quota is not None and verdict is not None and verdict.kind in (Kind.UNAVAILABLE, Kind.UNKNOWN):
            quota.remaining -= 1  # the service may have counted it
        elif quota is not None and quota.reset_at <= now and announced is None:
            controller.quota = None
        return self

    # Outages

    def _wait_or_give_up(self, outage: Outage, start: Start, evidence: Evidence, is_probe: bool) -> None:
        controller, settings, now, retry = self._controller, self._settings, self._now, evidence.retry
        seconds = outage.longest_wait(evidence.verdict, controller.succeeded_at > LONG_AGO, settings, retry)
        outage.ends_at = outage.waits_from + seconds
        if not seconds and settings.max_outage is None and evidence.verdict.may_be_throttling:
            # A service that answers some calls, or is at work on them, is overloaded and not down.
            is_at_work = any(each.at < start.at - _CLEARLY_EARLIER for each in controller.in_flight)
            alive_at = now if is_at_work else controller.answered_at
            outage.ends_at = alive_at + _BASES_FOR_OVERLOAD * retry.base
        if now < outage.ends_at:
            outage.is_over = False  # more tasks may have arrived since it was given up
            # A key that has learned a low rate may have to wait for a few of its intervals when all is well.
            has_lasted = now - outage.began_at > _BASES_UNTIL_DOWN * retry.base + 3 / controller.pace.rate
            outage.is_down |= has_lasted and seconds > 0
            return
        # After a wait, each task gets one attempt. If there was none, each gets its own retries.
        is_counted = outage.is_counted_in_store or not settings.is_batch
        if is_probe and is_counted and (seconds or not controller.in_flight):
            outage.is_over = True
            controller.stop_waiting()
        if not seconds:
            outage.waits_from = now
        self.blame = Blame.HOPELESS if seconds and outage.is_over else Blame.TASK
