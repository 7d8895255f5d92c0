"""Telling a task's keys how its attempt has ended, from the innermost outwards.

A failure is blamed on the smallest thing that explains it. So an outer key hears of it only if the key inside
had not expected it.
"""

from collections.abc import Hashable
from functools import partial
from itertools import chain, islice

from ..policy import Settings
from ..throttle.feedback import Notice, Reaction, Source, follow_quota, on_failure, on_success, pause
from ..throttle.outage import MOST_AT_STAKE, Outage
from ..throttle.retry import FailedAttempt, ServiceCall
from ..throttle.rounds import Start
from ..throttle.verdict import Kind
from .effects import EffectSink
from .key_queue import KeyQueue
from .key_tree import KeyTree
from .siblings import make_way
from .slots import Slots
from .task import Task

KeyReactions = list[tuple[KeyQueue, Reaction]]


def _number_of(task: Task) -> int:
    """A call that its owner retries is a new task at each attempt, and only its id stays the same."""
    if task.options is not None and isinstance(task.fn, ServiceCall) and task.fn.is_retried_by_owner:
        return hash(task.options.id)
    return task.serial


class Reactions:
    """Passes the outcomes of attempts to the controllers of their keys."""

    def __init__(self, settings: Settings, keys: KeyTree, slots: Slots, sink: EffectSink) -> None:
        self._settings, self._keys, self._slots, self._sink = settings, keys, slots, sink
        self.uncounted: dict[Outage, Hashable] = {}

    def tell(self, task: Task, failed: FailedAttempt | None, now: float) -> KeyReactions:
        """`failed` is None after a success. Returns what has happened to the keys."""
        verdict, reactions = failed and failed.verdict, []
        path = list(zip(task.queue.path(), task.starts, strict=False))
        if failed is not None and verdict is not None and verdict.kind in (Kind.THROTTLED, Kind.UNAVAILABLE):
            reactions = self._tell_of_failure(task, path, failed, now)
        elif verdict is None or verdict.kind is not Kind.UNKNOWN:
            history = task.history
            for queue, start in path:
                if (reaction := on_success(queue.controller, start, history, now)) is not None:
                    reactions.append((queue, reaction))
        else:
            for queue, start in path:
                queue.controller.note_no_outcome(start, failed is not None and failed.is_move, now)
        announced, controller = (
            isinstance(task.fn, ServiceCall) and task.fn.announcement,
            task.queue.controller,
        )
        if announced or controller.quota is not None:
            reaction = follow_quota(
                controller, task.started_at, announced or None, verdict, self._settings, now
            )
            reactions.append((task.queue, reaction))
        for queue, reaction in reactions:
            if reaction.warning is not None:
                self._sink.effects().warnings.append(Notice(reaction.warning, queue.public_key, queue.size))
        return reactions

    def _tell_of_failure(
        self, task: Task, path: list[tuple[KeyQueue, Start]], failed: FailedAttempt, now: float
    ) -> KeyReactions:
        assert failed.verdict is not None
        if failed.is_demanded:  # the user has said which key it is about
            if (key := task.key if failed.key is None else failed.key) is None:
                return []
            named = self._keys.queue_of(key)
            if not (path := [(queue, start) for queue, start in path if queue is named]):
                named.controller.reason = failed.verdict.reason
                pause(
                    named.controller, reaction := Reaction(), failed.verdict.seconds or 0, self._settings, now
                )
                return [(named, reaction)]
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
            count = partial(self._count_at_stake, queue)
            reaction = on_failure(controller, start, failed, source, self._settings, count, now)
            reactions.append((queue, reaction))
            if stop is None and (failed.is_throttled or sheds_load):
                make_way(queue, task.priority, controller.stop is not None, now)
            source = source._replace(number=id(queue), is_inner=True)
        return reactions

    def _count_at_stake(self, queue: KeyQueue, outage: Outage) -> None:
        if self._settings.is_batch and not outage.is_counted_in_store:
            self.uncounted[outage] = queue.public_key
        running = [task for task in self._slots.tasks if queue in task.queue.path()]
        # An outage may begin while the backlog is still being scheduled.
        if (
            outage.at_stake < MOST_AT_STAKE
            and (unfinished := queue.size + len(running)) > outage.counted_among
        ):
            tasks = chain(running, queue.waiting_tasks())
            at_stake = (task for task in tasks if outage.is_at_stake(task.history))
            outage.at_stake, outage.counted_among = len(list(islice(at_stake, MOST_AT_STAKE))), unfinished

    def take_uncounted(self, _: None, now: float) -> dict[Outage, Hashable]:
        """The outages for which a batch is to count the jobs in its store, each with its key."""
        uncounted, self.uncounted = self.uncounted, {}
        return uncounted
