"""The controller of one key. It learns from failures how fast, and how many at once, the key may send.

1. One failure may be chance, or the fault of its task. Failures are believed when they are dense, when the
   key was close to a limit that it knows, or when the service states a wait.
2. The key then stops. It sends one probe at a time, at growing intervals, until one does not fail.
3. It goes on a little below the rate that the service has accepted (`Pace`). If the rate had not held the
   failed call back, it also keeps to the number of calls that the service took at once (`Window`).
4. Only a refusal is certainly about the key. Any other failure may come from a run of broken tasks, so it is
   followed by a *sample*, which is a task picked at random. Nothing is learned unless samples fail too, or
   tasks that have failed go on to succeed.
5. If failures go on at a rate well below one that the service has accepted, they are random. The key then
   returns to full speed, until nearly all of its calls fail.

A key that has other keys inside it follows the same rules, but believes only failures from several of them.
"""

import math
from copy import copy

from ..limits.limiter import LONG_AGO
from .headers import Quota
from .learned import CALLS_IN_A_CYCLE, FEW_CALLS, Pace, Window
from .records import NO_HISTORY, Evidence, History, Outage, Round, Start, Stop
from .verdict import Kind

# Each of these is a number of failures, in a number of consecutive starts.
_DENSE = (5, 7)
_NEARLY_ALL = (15, 16)
_NEARLY_ALL_WITH_WAITS = (4, 7)  # a service accepts the first call after the wait that it has stated
_WORTH_A_SAMPLE = (2, 7)
_MOST_SAMPLES = 7
_RECENT = 2.0  # the seconds over which `recent_rate` averages
_FEW_REFUSALS = 4  # after more than this in one round, being near the limit no longer explains a refusal
_NEARLY = 0.85  # from this share of a limit on, a rate or a number of calls counts as being at that limit
_BACKOFF = 0.25  # the next probe waits for this share of the time for which the key has been stopped
_FIRST_PROBE_GAP = 0.1  # as a multiple of `Retry.base`
_LONGEST_PROBE_GAP = 5.0  # seconds; it is `Retry.cap` for a key that is itself throttled
_LEAST_STATED_GAP = 0.2  # seconds, for a service that keeps stating shorter waits than that
_LONGEST_OVERLOAD = 12.0  # the seconds after which a stop without refusals is an outage, and no rate limit
LONGEST_MIXED_HOLD = 60.0  # seconds
_IDLE = 60.0  # the seconds after which an unused key forgets what it has learned


class Controller:
    """Says when one key's service will take the next task. `feedback.py` tells it how the attempts end.

    With `is_mixed`, its tasks may be for different services. It then never holds them all for long, and never
    fails one that has not been tried.
    """

    def __init__(self, is_mixed: bool = False) -> None:
        self.is_mixed = is_mixed
        self.next_start_by = math.inf
        self.in_flight: set[Start] = set()  # without those whose tasks wait for other tasks
        self.succeeded_at = LONG_AGO  # when the latest-started of the successful attempts started
        self.answered_at = LONG_AGO  # when the last successful attempt ended
        self.reason = ""  # for the latest failure
        self._starts = self._successes = 0
        self._mean_cost = self._recent = 0.0
        self.forget()

    def forget(self) -> None:
        """Start afresh, as `resume` asks."""
        self.has_had_trouble = False  # until a failure, a pause or a quota, it only has to count the calls
        self.paused_until = LONG_AGO  # by the service's word
        self.refused_until = LONG_AGO  # the service has asked for so long a wait that tasks fail instead
        self.pace, self.window = Pace(), Window()
        self.quota: Quota | None = None
        self.outage: Outage | None = None
        self.stop: Stop | None = None
        self._samples = 0  # how many of the next tasks are to be samples
        self.has_recovered = False  # whether a task has succeeded after a refusal
        self.longest_stop = 0.0  # the seconds of the longest one that has ended
        self._round: Round | None = None
        self._failed_at = LONG_AGO
        self._time_to_fail = 0.0  # the longest that a recent failure took to arrive
        self.sheds_load = False  # whether it has had to slow down for failures such as 503s
        self._fails_at_random = False

    # Starting

    def ready_at(self) -> float:
        in_flight = len(self.in_flight)
        at = max(self.paused_until, self.pace.next_at, self.window.ready_at(in_flight))
        if self.stop is not None:
            at = max(at, self.stop.until)
        return min(at, self.next_start_by) if self.quota is None else max(at, self.quota.ready_at(in_flight))

    def is_full_after(self, starts: int) -> bool:
        """Whether another start would have to wait for an answer, if so many were made now."""
        return starts > 0 and self._is_full(len(self.in_flight) + starts)

    def waits_for_an_answer(self) -> bool:
        return bool(self.in_flight) and self._is_full(len(self.in_flight))

    def _is_full(self, in_flight: int) -> bool:
        return self.stop is not None or self.window.is_full(in_flight)

    def samples_wanted(self) -> int:
        """How many of the next tasks are to be picked at random. After a refusal, the first probe is not."""
        if (stop := self.stop) is None or stop.probe is not None:
            return self._samples
        if stop.cause.verdict.kind is Kind.THROTTLED:
            return int(stop.failed_probes > 0)
        # Some services fail the first request for each thing, so some probes are tasks that have failed.
        return int(stop.failed_probes % 4 != 3)

    def start(self, cost: float, now: float) -> Start:
        if self.outage is not None and not self.in_flight:
            self.outage.note_idle(now - max(self.ready_at(), self._failed_at))
        if self.stop is not None and self.stop.probe is not None:
            self._go_on(self.stop.probe)  # if the probe had been refused, we would know by now
        elif self.stop is not None:
            self._slow_down(self.stop, now)
        self._starts += 1
        if self.is_mixed:
            self.next_start_by = now + LONGEST_MIXED_HOLD
        if cost != self._mean_cost:
            self._mean_cost += (cost - self._mean_cost) / min(self._starts, 100)
        weight = cost / self._mean_cost if self._mean_cost else 1
        start = Start(self, self._starts, now, weight, len(self.in_flight) + 1, self._successes)
        self.in_flight.add(start)
        self._round = self._round or Round(start.number, now)
        self._round.accepted += weight
        if not self.has_had_trouble:
            return start
        start.was_paced = self.pace.start(weight, now)
        start.widens = start.in_flight > self.window.size
        start.is_trial = self.window.start(start.in_flight, self._time_to_fail, now)
        start.is_sample, self._samples = self.samples_wanted() > 0, max(0, self._samples - 1)
        self._round.samples += start.is_sample
        if (stop := self.stop) is not None:
            stop.probe = start
            stop.until = now + max(2 * self._time_to_fail, min(1, _BACKOFF * (now - stop.since)))
        return start

    def withdraw(self, start: Start) -> None:
        """Undo a start whose attempt was not made after all."""
        self.discount(start)
        self.pace.refund(start.weight, start.was_paced)

    def discount(self, start: Start) -> None:
        """Note that an attempt was not accepted. This alone teaches the key nothing."""
        self.in_flight.discard(start)
        if self._round is not None and start.number >= self._round.first:
            self._round.accepted -= start.weight
        if self.stop is not None and self.stop.probe is start:
            self.stop.probe, self.stop.until = None, start.at

    def is_probe(self, start: Start) -> bool:
        return self.stop is not None and self.stop.probe is start

    def has_passed_by(self, history: History) -> bool:
        """Whether an attempt has succeeded that started after the task was first blamed."""
        return self.succeeded_at > history.blamed_at

    def expects_failure(self, start: Start) -> bool:
        """Whether what the key already knows would explain a failure, so no outer key need hear of it."""
        return self.pace.is_measured or start.is_trial or self.is_probe(start)

    def gives_up_at(self, max_pause: float, now: float) -> float:
        """When the tasks stop waiting, if the key has stopped and all its attempts go on failing."""
        if self.outage is None:
            return math.inf
        if self.paused_until > now or (self.stop is not None and self.stop.cause.is_throttled):
            return max(now, self.outage.waits_from + max_pause)
        return self.outage.ends_at if self.outage.ends_at > now else math.inf

    def forgettable_at(self) -> float:
        """When an idle key may be forgotten."""
        at = max(self.paused_until, self.refused_until, self._failed_at + _IDLE)
        if self.pace.rate < math.inf or self.window.size < math.inf:
            at = max(at, self.answered_at + _IDLE, self.paused_until + _IDLE)
        return at if self.quota is None else max(at, self.quota.reset_at + _IDLE)

    # Learning

    def note_success(self, start: Start, history: History, now: float) -> None:
        """The service has answered."""
        self._successes += 1
        self._recent = self._recent * math.exp((self.answered_at - now) / _RECENT) + 1
        self.answered_at = now
        if start.at > self.succeeded_at:
            self.succeeded_at = start.at
        if self.has_had_trouble or history is not NO_HISTORY:
            self._note_recovery(start, history, now)
        self.in_flight.discard(start)

    def _note_recovery(self, start: Start, history: History, now: float) -> None:
        if self.is_probe(start):
            self._go_on(start)
        self.window.note_success(now - start.at, len(self.in_flight))
        self.has_recovered |= history.refusals + history.excused > 0
        if (history.failures or history.excused) and self._round is not None:
            self._round.recoveries += 1
        if self.outage is not None and start.at >= self.outage.began_at:
            self.outage = None

    def note_failure(self, start: Start, evidence: Evidence, now: float) -> bool:
        """Learn from a refusal or an unavailable service. Returns whether the key's state explains it."""
        round, stop, is_probe = self._round, self.stop, self.is_probe(start)
        self.discount(start)
        self._time_to_fail, self._failed_at = max(now - start.at, 0.9 * self._time_to_fail), now
        if round is None or (self.outage is not None and self.outage.is_over):
            return False
        round.failures += 1
        round.failed_samples += start.is_sample and not evidence.is_suspect and not evidence.is_throttled
        if stop is None:
            return self._weigh(round, start, evidence, now)
        if is_probe:
            stop.failed_probes, stop.cause = stop.failed_probes + 1, evidence
            self._wait_for_probe(stop, now)
        else:
            stop.width -= 1
        return True

    def note_no_outcome(self, start: Start, was_not_sent: bool, now: float) -> None:
        """An attempt has ended in a way that says nothing about the service."""
        if was_not_sent:
            self.withdraw(start)
        elif self.stop is not None and self.is_probe(start):
            self.discount(start)
            self._wait_for_probe(self.stop, now)

    def _weigh(self, round: Round, start: Start, evidence: Evidence, now: float) -> bool:
        """Act on a failure of a key that is not stopped. Returns whether the key's load explains it."""
        may_be_load = evidence.is_throttled or (self.sheds_load and not evidence.verdict.is_timeout)
        is_at_limit = may_be_load and (start.is_trial or start.was_paced)
        if self._would_lose_task_to_overload(round, evidence):
            self._stop(start, evidence, True, now)
        elif evidence.is_suspect and not (is_at_limit and self.has_recovered and not evidence.is_persistent):
            # This task's failures say nothing about the key, but many such tasks must not keep others out.
            self.pace.refund(start.weight, start.was_paced)
            self.ask_for_sample(start.is_trial or evidence.follows_failure)
        else:
            self._count_against_key(round, start, evidence, may_be_load, now)
        is_shed = may_be_load and not evidence.is_throttled and not evidence.is_persistent
        return self.stop is not None or is_at_limit or is_shed

    def _would_lose_task_to_overload(self, round: Round, evidence: Evidence) -> bool:
        """A service that is only a little too slow gives few 503s, but other tasks recover from them."""
        is_unexplained = not (self._is_refusal(evidence) or self._fails_at_random)
        return evidence.is_last_chance and is_unexplained and round.recoveries > 0

    def _is_refusal(self, evidence: Evidence) -> bool:
        """A 503 is as good as a refusal, once slowing down has let a task through that had got one."""
        is_shed = self.sheds_load and self.has_recovered and not evidence.verdict.may_have_had_effect
        return evidence.is_throttled or (is_shed and not evidence.verdict.is_timeout)

    def _count_against_key(
        self, round: Round, start: Start, evidence: Evidence, may_be_load: bool, now: float
    ) -> None:
        is_about_key = self._is_refusal(evidence) or start.is_sample
        is_too_wide, is_too_fast = may_be_load and start.is_trial, may_be_load and start.was_paced
        if is_too_wide and is_about_key:
            seconds_per_call = (now - round.began_at) / max(1, round.accepted)
            self.window.step_back(seconds_per_call, self._time_to_fail, evidence.verdict.seconds or 0, now)
        if not (is_too_wide and start.widens):  # that one was only a try
            round.add_failure(start, evidence.source, is_about_key)
            self.pace.refund(start.weight, start.was_paced)
            is_near_limit = is_too_fast and self.pace.is_near_limit and round.refusals <= _FEW_REFUSALS
            is_expected = is_about_key and not is_too_wide and (is_near_limit or evidence.states_wait)
            if self._believes(round, start, evidence, is_expected):
                return self._stop(start, evidence, is_expected, now)
            if is_too_fast:
                self.pace.push()
        may_be_broken = evidence.is_suspect or not (evidence.is_throttled or start.is_sample)
        self.ask_for_sample(may_be_broken and (may_be_load or round.has_failed(*_WORTH_A_SAMPLE)))

    def ask_for_sample(self, is_needed: bool) -> None:
        self._samples = min(self._samples + is_needed, _MOST_SAMPLES)

    def _believes(self, round: Round, start: Start, evidence: Evidence, is_expected: bool) -> bool:
        """Whether the failures so far are reason to stop."""
        if evidence.is_inner and not (round.has_many_sources(start) or self.pace.is_past_limit):
            return False
        # With one task at a time, failures are never dense.
        is_alone = evidence.is_repeat and not self.in_flight
        if self._fails_at_random:
            nearly_all = _NEARLY_ALL_WITH_WAITS if evidence.verdict.seconds else _NEARLY_ALL
            self._fails_at_random = not round.has_failed(*nearly_all)
            return is_alone or not self._fails_at_random
        if not (is_expected or is_alone or round.has_failed(*_DENSE)):
            return False
        if self._has_slowed_in_vain(round, evidence):
            self.pace, self.window, self._fails_at_random = Pace(), Window(), True
        return not self._fails_at_random

    def _has_slowed_in_vain(self, round: Round, evidence: Evidence) -> bool:
        """Whether failures go on at a rate well below one that the service has accepted."""
        if self.pace.is_near_limit and round.failures <= 2:
            self.pace.proven = 0  # slowing down has helped, so the limit may have been lowered since
        if evidence.states_wait:  # each further cut would cost a wait, so less proof is needed
            return self.pace.rate < _NEARLY * self.pace.proven and round.accepted > FEW_CALLS / 2
        return self.pace.rate < self.pace.proven / 2

    def _stop(self, start: Start, evidence: Evidence, was_expected: bool, now: float) -> None:
        width = math.inf
        if evidence.verdict.is_timeout:
            served = self._successes - start.successes  # in the time that one call may take
            size = min(self.window.size, start.in_flight, served or math.inf) // 2
            self.window = Window(size, timeout=self._time_to_fail)
        elif not start.was_paced or start.in_flight >= _NEARLY * self.window.size > 1:
            width = len(self.in_flight)
        self.stop = Stop(start.at, evidence, self.pace, self.window, width, was_expected)
        self._wait_for_probe(self.stop, now)

    def _wait_for_probe(self, stop: Stop, now: float) -> None:
        self.pace, self.window, cause = stop.pace, stop.window, stop.cause
        shortest, longest = cause.retry.base * _FIRST_PROBE_GAP, _LONGEST_PROBE_GAP
        if cause.is_throttled and not cause.is_inner:
            stated = cause.verdict.seconds
            longest = cause.retry.cap if stated is None else max(stated, _LEAST_STATED_GAP)
        seconds = max(shortest, self._time_to_fail, 1 / self.pace.rate, _BACKOFF * (now - stop.since))
        self.pace.next_at, stop.until = LONG_AGO, now + min(seconds, longest)

    def _slow_down(self, stop: Stop, now: float) -> None:
        """Set the limits at which the key goes on if the probe that is about to start is accepted."""
        round, stopped_for, verdict = self._round, now - stop.since, stop.cause.verdict
        self.pace, self.window, stop.is_for_limit = copy(stop.pace), copy(stop.window), False
        assert round is not None
        if verdict.is_timeout or self._fails_at_random or not (stop.was_expected or round.confirms(verdict)):
            return
        if stop.width < math.inf:
            self.window = Window(stop.width)
        is_outage = stopped_for > _LONGEST_OVERLOAD and round.accepted > FEW_CALLS
        is_outage |= not self._successes and not self.in_flight
        stop.is_for_limit = verdict.kind is Kind.THROTTLED or not is_outage
        if stop.is_for_limit:
            is_rounded = self.paused_until > stop.since and (verdict.seconds or 0.5) % 1 < 0.001
            # Until slowing down has let a failed task through, those may all be broken, so it only guesses.
            earlier = stop.pace if self.has_recovered or stop.cause.is_throttled else Pace()
            self.pace = earlier.after_cut(round.accepted, now - round.began_at, stopped_for, is_rounded)
        if self.pace.rate < stop.least_rate:
            self.pace, self.window = Pace(stop.least_rate, CALLS_IN_A_CYCLE / 2), copy(stop.window)

    def _go_on(self, probe: Start) -> None:
        assert self.stop is not None and self._round is not None
        self.sheds_load |= self.stop.is_for_limit and self.stop.cause.verdict.kind is not Kind.THROTTLED
        self.longest_stop = max(self.longest_stop, probe.at - self.stop.since)
        self.stop, self._round = None, Round(probe.number, probe.at, probe.weight)

    def recent_rate(self, now: float) -> float:
        """How many calls a second have lately succeeded."""
        return self._recent * math.exp((self.answered_at - now) / _RECENT) / _RECENT

    def stop_waiting(self) -> None:
        """Give up on an outage, and send the tasks although the probes have failed."""
        self.stop = self._round = None
