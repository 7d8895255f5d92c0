"""Telling a key's services how each attempt has ended, and choosing the probes and warnings that follow."""

from collections.abc import Callable

from ..errors import RetryAfter
from ..policy import Settings
from ..throttle.feedback import Attempt, Notice, Reaction, react
from ..throttle.retry import Decision, ServiceCall
from ..throttle.verdict import Kind
from .effects import EffectSink
from .key_queue import KeyQueue
from .ready_queue import ReadyQueue
from .slots import Slots
from .task import QUEUED, Task

_GOLDEN_RATIO = 0.6180339887  # its multiples spread evenly over the range from 0 to 1

HoldBack = Callable[[KeyQueue, Reaction, float], None]  # it applies a key's new pause to the key's tasks


class Reactions:
    """Tells a key's `Service` how each attempt has ended, and acts on the key's other tasks."""

    def __init__(
        self, settings: Settings, sink: EffectSink, ready: ReadyQueue, slots: Slots, hold_back: HoldBack
    ) -> None:
        self._settings, self._sink, self._hold_back = settings, sink, hold_back
        self._ready, self._keys, self._slots = ready, ready.keys, slots
        self._probe_position = 0.0
        self._has_warned_of_no_key = False

    def on_attempt_end(
        self, task: Task, error: BaseException | None, decision: Decision | None, now: float
    ) -> Reaction:
        """`error` and `decision` are None after a success. The task must still keep its key in use."""
        reaction = self._react(task, error, decision, now)
        if isinstance(task.fn, ServiceCall):
            task.fn.reaction = reaction
        return reaction

    def _react(
        self, task: Task, error: BaseException | None, decision: Decision | None, now: float
    ) -> Reaction:
        queue, verdict = task.queue, decision and decision.verdict
        throttled = self._throttled_queue(task, decision)
        if throttled is self._ready.keyless:
            if verdict and verdict.kind is Kind.THROTTLED and not isinstance(error, RetryAfter):
                self._warn_of_no_key()
            return Reaction(decision)
        path = [throttled] if queue is self._ready.keyless else queue.path()
        announcement = task.fn.announcement if isinstance(task.fn, ServiceCall) else None
        failures = task.ensure_options().retry_counts.failures
        attempt = Attempt(task.serial, task.scheduled_at, task.started_at, failures, announcement)
        services, outermost = [each.service for each in path], path[-1]
        reaction = react(
            services,
            throttled.service,
            attempt,
            decision,
            self._settings,
            lambda: self._count_unfinished(outermost),
            now,
        )
        self._warn(reaction.pause_warning, throttled)
        self._warn(reaction.outage_warning, outermost)
        if reaction.pause is not None or reaction.refused_for is not None:
            self._hold_back(throttled, reaction, now)
        for each, is_asked in (
            (outermost, reaction.probes_outermost),
            (throttled, reaction.probes_throttled),
        ):
            if is_asked or (each.probe is not None and not each.service.needs_probes(now)):
                self._choose_probe(each, now)
        return reaction

    def _throttled_queue(self, task: Task, decision: Decision | None) -> KeyQueue:
        if decision is None or decision.paused_key is None:
            return task.queue
        is_about_account = (
            task.queue.is_account and decision.verdict is not None and decision.verdict.is_about_account
        )
        return task.queue if is_about_account else self._keys.queue_of(decision.paused_key)

    def _count_unfinished(self, queue: KeyQueue) -> int:
        return queue.size + sum(queue in task.queue.path() for task in self._slots.tasks)

    def _warn(self, template: str | None, queue: KeyQueue) -> None:
        if template is not None:
            self._sink.effects().warnings.append(
                Notice(template, (queue.outers[0] if queue.is_account else queue).key, queue.size)
            )

    def _warn_of_no_key(self) -> None:
        if not self._has_warned_of_no_key:
            self._has_warned_of_no_key = True
            self._sink.effects().warnings.append(
                "a service has throttled a task that has no key, so only that task waits. "
                "Give its tasks a key, and they will pause and slow down together."
            )

    def _choose_probe(self, queue: KeyQueue, now: float) -> None:
        """Put first a task with the fewest attempts, or one that has failed once if that is wanted.

        It comes from another part of the backlog each time. The most urgent task would use up its retries,
        and a run of broken tasks would keep the key down or paused.
        """
        earlier, queue.probe = queue.probe, None
        if earlier is not None and earlier.state is QUEUED:
            self._ready.set_priority(earlier, earlier.priority, now)
        tasks = (
            [task for each in queue.with_all_inner() for task in each.queued.items()]
            if queue.service.needs_probes(now)
            else []
        )
        if tasks:
            tasks = _probe_candidates(tasks, queue.service.wants_second_attempt())
            self._probe_position = (self._probe_position + _GOLDEN_RATIO) % 1
            queue.probe = probe = tasks[int(self._probe_position * len(tasks))]
            self._ready.set_priority(probe, probe.priority, now, is_probe=True)


def _probe_candidates(tasks: list[Task], wants_second_attempt: bool) -> list[Task]:
    if wants_second_attempt and (failed_once := [task for task in tasks if _can_fail_a_second_time(task)]):
        return failed_once
    fewest = min(task.attempts for task in tasks)
    return [task for task in tasks if task.attempts == fewest]


def _can_fail_a_second_time(task: Task) -> bool:
    return task.attempts == 1 and not task.ensure_options().is_on_last_retry
