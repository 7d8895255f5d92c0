"""What the end of an attempt teaches us about its service, and what follows from that.

The dispatcher calls `react` for every attempt that has a key, and then carries out the `Reaction`.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..errors import RetryAfter
from ..limits.limiter import LONG_AGO
from ..policy import Patience
from .headers import Announcement
from .retry import Action, Decision, RetryCounts
from .service import BACKLOG, BRIEF, Outage, Quota, Service
from .verdict import Kind, Verdict

_WORTH_A_WARNING = 5.0  # the seconds of a pause


class RefusedTooLong(RetryAfter):
    """The error of a waiting task whose key has been refused for `max_pause` seconds, with no success."""

    def __str__(self) -> str:
        return f"the service has refused every attempt for {self.seconds:,.0f} s"


class Attempt(NamedTuple):
    """An attempt that has ended."""

    task: int  # a number that identifies its task
    scheduled_at: float  # when its task was
    started_at: float
    earlier_failures: int  # of its task
    announcement: Announcement | None = None


class Notice(NamedTuple):
    """A warning about a key.

    It becomes text only when it is logged, since a key's `repr` may be user code.
    """

    template: str
    key: Hashable
    waiting: int

    def __str__(self) -> str:
        return self.template.format(key=repr(self.key), waiting=f"{self.waiting:,}")


@dataclass(slots=True)
class Reaction:
    """What the caller of `react` is to do."""

    decision: Decision | None  # it replaces the one that was given
    # These are about the service that was throttled. Its own fields have been set already.
    pause: float | None = None  # how long it waits from now
    is_refusing: bool = False  # whether that is so long that its tasks fail instead
    refused_for: float | None = None  # if set, its waiting tasks are to fail with `RefusedTooLong`
    probes_throttled: bool = False  # whether a task from anywhere in its backlog is to go next
    pause_warning: str | None = None  # the template of a `Notice`
    # These are about the outermost key.
    probes_outermost: bool = False
    outage_warning: str | None = None


def react(
    path: Sequence[Service],
    throttled: Service,
    attempt: Attempt,
    decision: Decision | None,
    patience: Patience,
    count_unfinished: Callable[[], int],
    now: float,
) -> Reaction:
    """Update the services, and say what else follows.

    Args:
        path: The service of the task's key, and those of the keys that it is inside, the outermost last.
        throttled: The service that is to pause, if the attempt was throttled or has used up a quota.
        attempt: The attempt.
        decision: What `decide` has made of its error, or None after a success.
        patience: The bounds on the waits.
        count_unfinished: It counts the tasks that wait or run under the outermost key.
        now: The time.
    """
    reaction, outermost = Reaction(decision), path[-1]
    verdict = None if decision is None else decision.verdict
    if verdict is not None and verdict.kind in (Kind.THROTTLED, Kind.UNAVAILABLE):
        for service in path:
            service.pace.note_not_accepted(attempt.started_at)
    # The service has answered, unless the attempt failed in one of these two ways.
    if decision is None or verdict is None or verdict.kind not in (Kind.UNAVAILABLE, Kind.UNKNOWN):
        _on_answer(reaction, outermost, attempt, now)
        if decision is not None and verdict is not None and verdict.kind is Kind.THROTTLED:
            _on_refusal(reaction, throttled, attempt, decision, verdict, patience, count_unfinished, now)
        else:
            for service in path:
                service.note_accepted(attempt.started_at)
            outermost.retries_succeed |= decision is None and attempt.earlier_failures > 0
    else:
        reaction.probes_outermost = outermost.outage is not None and outermost.outage.end_probe(
            attempt.started_at, now
        )
        if verdict.kind is Kind.UNAVAILABLE and patience.max_outage:
            _on_unavailable(reaction, outermost, attempt, decision, verdict, patience, count_unfinished, now)
    if attempt.announcement is not None or path[0].quota is not None:
        _follow_quota(reaction, path[0], attempt, verdict, patience, now)
    return reaction


def _on_answer(reaction: Reaction, service: Service, attempt: Attempt, now: float) -> None:
    outage, service.answered_at = service.outage, now
    if outage is None or outage.down_since is None:
        service.outage = None
    elif attempt.started_at >= outage.down_since:  # an answer to an earlier attempt is no news
        service.outage = None
        is_brief = now < outage.down_since + BRIEF
        service.false_alarms = service.false_alarms + 1 if is_brief else 0
        if is_brief and (
            outage.slowing_has_not_helped or not (outage.failed_probes or outage.may_be_throttling)
        ):
            service.pace.release(now)
        else:
            service.pace.restart(0, now)
        service.retries_succeed = False
        reaction.outage_warning = (
            f"{{key}} is back after {now - outage.down_since:,.1f} s; {{waiting}} tasks go on"
        )


def _on_refusal(
    reaction: Reaction,
    service: Service,
    attempt: Attempt,
    decision: Decision,
    verdict: Verdict,
    patience: Patience,
    count_unfinished: Callable[[], int],
    now: float,
) -> None:
    if (
        verdict.seconds is None
        and decision.refusal_delay is not None
        and service.pace.takes_refusals_for_random(now)
    ):
        service.pace.note_refusal(attempt.started_at, decision.backoff.base, now)
        reaction.decision = decision._replace(delay=decision.refusal_delay)
        return
    seconds = service.pause_length(verdict.seconds, decision.backoff, attempt.started_at, now)
    if verdict.seconds is not None and seconds > patience.max_pause:
        if service.refused_until <= now:
            reaction.pause_warning = (
                f"{{key}} asks for a wait of {seconds:,.0f} s, which is over max_pause; "
                "{waiting} waiting tasks fail"
            )
        service.refused_until = max(service.refused_until, now + seconds)
        reaction.pause, reaction.is_refusing = seconds, True
    elif service.has_refused_for(patience.max_pause):
        reaction.refused_for, reaction.decision = (
            service.refused_for,
            decision._replace(action=Action.GIVE_UP),
        )
        reaction.pause_warning = (
            f"{{key}} has refused everything for {reaction.refused_for:,.0f} s; "
            "{waiting} waiting tasks fail"
        )
        service.forget()
    else:
        _pause(reaction, service, min(seconds, patience.max_pause), now)
        if decision.counts.refusals > 1 and count_unfinished() > 1:
            # It may be this task that the service objects to, so the others get some time without it.
            reaction.decision = decision._replace(
                delay=max(decision.delay, min(2 * seconds, patience.max_pause))
            )
        reaction.probes_throttled = service.needs_probes(now)
        if not verdict.is_until_reset:  # a quota that is reset all at once may be spent at any rate
            service.pace.note_refusal(attempt.started_at, seconds, now)


def _pause(reaction: Reaction, service: Service, seconds: float, now: float) -> None:
    if now + seconds > max(service.paused_until, now) + _WORTH_A_WARNING:
        reaction.pause_warning = (
            f"{{key}} is throttled, and pauses for {seconds:,.0f} s; {{waiting}} tasks wait"
        )
    service.paused_until = max(service.paused_until, now + seconds)
    reaction.pause = seconds


def _on_unavailable(
    reaction: Reaction,
    service: Service,
    attempt: Attempt,
    decision: Decision,
    verdict: Verdict,
    patience: Patience,
    count_unfinished: Callable[[], int],
    now: float,
) -> None:
    if service.outage is None or service.outage.is_stale(attempt.started_at):
        service.outage = Outage(service.false_alarms)
    outage = service.outage
    outage.note_failure(attempt.task, attempt.scheduled_at, not attempt.earlier_failures, now)
    seconds = _patience_with(service, outage, verdict, patience.max_outage)
    if not service.is_down and outage.is_long_enough and count_unfinished() >= BACKLOG:
        outage.declare(now)
        outage.may_be_throttling = verdict.may_be_throttling
        outage.slowing_has_not_helped = service.pace.has_not_helped(now) and not service.retries_succeed
        reaction.probes_outermost = True
        plan = f"wait for up to {seconds:,.0f} s, and then get" if seconds else "get"
        reaction.outage_warning = f"{{key}} is down; {{waiting}} tasks {plan} one attempt each"
    if service.is_down:
        outage.set_patience(seconds)
    if outage.has_given_up(now):
        reaction.decision, reaction.probes_outermost = decision._replace(action=Action.GIVE_UP), False
    elif verdict.may_be_throttling and not service.is_down:
        # A second failure may mean throttling, so try a lower rate.
        if service.pace.is_slowed or (attempt.earlier_failures and count_unfinished() >= BACKLOG):
            service.pace.note_refusal(attempt.started_at, 0, now)
        if service.pace.is_slowed and service.retries_succeed and decision.refusal_delay is not None:
            # The failure counts as a refusal instead, and so spends no retry.
            counts = RetryCounts(decision.counts.failures - 1, decision.counts.refusals + 1)
            reaction.decision = Decision(Action.RETRY, counts, decision.refusal_delay)


def _patience_with(service: Service, outage: Outage, verdict: Verdict, max_outage: float) -> float:
    """If the service has never worked, or only the same tasks fail again, the fault is more likely theirs."""
    if service.answered_at >= outage.queued_at and outage.has_fresh_failure:
        return max_outage
    return 0 if verdict.is_unresolved and service.answered_at == LONG_AGO else max_outage / 10


def _follow_quota(
    reaction: Reaction,
    service: Service,
    attempt: Attempt,
    verdict: Verdict | None,
    patience: Patience,
    now: float,
) -> None:
    remaining, reset_in, after_reset = attempt.announcement or Announcement(0, None)
    if reset_in is not None and 0 < reset_in <= patience.max_pause:
        quota = service.quota = service.quota or Quota()
        quota.note(remaining, now + reset_in, attempt.started_at, now, after_reset)
        if verdict is not None and verdict.kind is Kind.THROTTLED:
            # `Retry-After` outranks the reset, which for some services is only when the quota is full again.
            quota.reset_at = min(quota.reset_at, now + (reaction.pause or 0))
        elif quota.remaining <= 0:
            _pause(reaction, service, quota.reset_at - now, now)
    elif (
        service.quota is not None and verdict is not None and verdict.kind in (Kind.UNAVAILABLE, Kind.UNKNOWN)
    ):
        service.quota.note_unanswered()
    elif service.quota is not None and service.quota.reset_at <= now and attempt.announcement is None:
        service.quota = None
