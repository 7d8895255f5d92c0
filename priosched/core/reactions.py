"""Telling a task's keys how its attempt has ended, from the innermost outwards.

A failure is blamed on the smallest thing that explains it. So an outer key hears of it only if the key inside
had not expected it.
"""

from collections.abc import Hashable
from functools import partial
from itertools import chain, islice

from ..throttle.feedback import Reaction, Source
from ..throttle.records import MOST_AT_STAKE, Outage
from ..throttle.retry import Blame, Decision, FailedAttempt, ServiceCall, decide
from ..throttle.verdict import Kind
from .key_queue import KeyQueue
from .ready_queue import ReadyQueue
from .siblings import make_way
from .slots import Slots
from .task import Task
from .waits import Notice

KeyReactions = list[tuple[KeyQueue, Reaction]]

_HELD_WITH_NO_KEY = (
    "tasks that have no key now pause and slow down together, because a service has refused or failed some. "
    "If they are for different services, give each service's tasks a key, which keeps them apart."
)


def _number_of(task: Task) -> int:
    """A call that its owner retries is a new task at each attempt, and only its id stays the same."""
    if task.options is not None and isinstance(task.fn, ServiceCall) and task.fn.is_retried_by_owner:
        return hash(task.options.id)
    return task.serial


class Reactions:
    """Passes the outcomes of attempts to the controllers of their keys."""

    def __init__(self, ready: ReadyQueue, slots: Slots) -> None:
        self._settings, self._keys, self._slots, self._sink = ready.settings, ready.keys, slots, ready.sink
        self.uncounted: dict[Outage, Hashable] = {}
        self._has_warned_of_no_key = False

    def tell(self, task: Task, failed: FailedAttempt | None, now: float) -> KeyReactions:
        """`failed` is None after a success. Returns what has happened to the keys."""
        verdict, reactions = failed and failed.verdict, []
        if verdict is None or verdict.kind in (Kind.PERMANENT, Kind.RETRYABLE):
            self._tell_of_answer(task, now)
        elif verdict.kind is Kind.UNKNOWN:
            for start in task.starts:
                start.controller.note_no_outcome(start, failed is not None and failed.is_move, now)
        elif failed is not None:
            reactions = self._tell_of_failure(task, failed, now)
        announced = task.fn.announcement if isinstance(task.fn, ServiceCall) else None
        if announced is not None or task.queue.controller.quota is not None:
            reaction = Reaction(task.queue.controller, self._settings, now)
            reactions.append((task.queue, reaction.follow_quota(task.started_at, announced, verdict)))
        for queue, reaction in reactions:
            if reaction.warning is not None:
                text = reaction.warning.format(waiting=f"{queue.size:,}")
                self._sink.effects().warnings.append(Notice(queue.public.key, text))
            elif verdict is not None or reaction.pause is not None:
                self._keys.warnings.note_trouble(queue, failed is not None, now)
        return reactions

    def decide(self, task: Task, failed: FailedAttempt, reactions: KeyReactions, now: float) -> Decision:
        """What follows for the task, now that its keys have been told."""
        blame = max((reaction.blame for _, reaction in reactions), default=Blame.TASK)
        controllers, max_pause = [queue.controller for queue in task.queue.path], self._settings.max_pause
        decision = decide(failed, task.history, blame, controllers, task.queue.size, max_pause, now)
        if isinstance(task.fn, ServiceCall):
            keyed = [(queue.public.key, reaction) for queue, reaction in reactions]
            task.fn.decision, task.fn.reactions = decision, [each for each in keyed if each[0] is not None]
        return decision

    def _tell_of_answer(self, task: Task, now: float) -> None:
        for place, start in enumerate(task.starts):
            controller = start.controller
            outage = controller.outage
            controller.note_success(start, task.history, now)
            if outage is not None and outage.is_down and controller.outage is None:
                queue = task.queue.path[place]
                text = f"is back after {now - outage.began_at:,.1f} s; {queue.size:,} tasks go on"
                self._sink.effects().warnings.append(Notice(queue.public.key, text))

    def _tell_of_failure(self, task: Task, failed: FailedAttempt, now: float) -> KeyReactions:
        assert failed.verdict is not None
        path = list(zip(task.queue.path, task.starts, strict=False))
        if failed.is_demanded:  # the user has said which key it is about
            key = task.key if failed.key is None else failed.key
            named = None if key is None else self._keys.queue_of(key)
            for queue, start in path:
                if queue is not named:
                    queue.controller.discount(start)
            path = [(queue, start) for queue, start in path if queue is named]
            if named is not None and not path:
                reaction = Reaction(named.controller, self._settings, now)
                return [(named, reaction.pause_key(failed.verdict.seconds or 0, failed.verdict.reason))]
        source = Source(_number_of(task), False, task.priority, task.history)
        reactions, is_explained = [], False
        # That a service sheds load with a 503 is true of all its keys, whichever has found it out.
        sheds_load = any(queue.controller.sheds_load for queue, _ in path)
        for queue, start in path:
            controller = queue.controller
            controller.sheds_load = sheds_load
            if is_explained and not controller.is_probe(start):
                controller.discount(start)
                continue
            stop = controller.stop
            is_explained |= controller.expects_failure(start) or failed.verdict.is_quota_used_up
            reactions.append((queue, reaction := Reaction(controller, self._settings, now)))
            reaction.on_failure(start, failed, source, partial(self._count_at_stake, queue))
            is_holding = failed.is_throttled or controller.stop is not None
            if controller.is_mixed and is_holding and not self._has_warned_of_no_key:
                self._has_warned_of_no_key = True
                self._sink.effects().warnings.append(_HELD_WITH_NO_KEY)
            if stop is None and (failed.is_throttled or sheds_load):
                make_way(queue, task.priority, controller.stop is not None, now)
            source = source._replace(number=id(queue), is_inner=True)
        return reactions

    def _count_at_stake(self, queue: KeyQueue, outage: Outage) -> None:
        if self._settings.is_batch and not outage.is_counted_in_store:
            self.uncounted[outage] = queue.public.key
        running = [task for task in self._slots.tasks if queue in task.queue.path]
        # An outage may begin while the backlog is still being scheduled.
        unfinished = queue.size + len(running)
        if outage.at_stake < MOST_AT_STAKE and unfinished > outage.counted_among:
            tasks = chain(running, queue.waiting_tasks())
            at_stake = (task for task in tasks if outage.is_at_stake(task.history))
            outage.at_stake, outage.counted_among = len(list(islice(at_stake, MOST_AT_STAKE))), unfinished

    def take_uncounted(self, _: None, now: float) -> dict[Outage, Hashable]:
        """The outages for which a batch is to count the jobs in its store, each with its key."""
        uncounted, self.uncounted = self.uncounted, {}
        return uncounted
