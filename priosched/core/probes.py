"""Picking the task that goes in place of the first in line, when a key's controller asks for a sample."""

from ..policy import is_urgent
from .key_queue import KeyQueue
from .key_tree import KeyTree
from .task import Task

_CANDIDATES = 16
_GOLDEN_RATIO = 0.6180339887  # its multiples spread evenly over the range from 0 to 1
_LOOK_AGAIN = 1.0  # seconds


class Probes:
    """Picks the samples and the probes of all keys."""

    def __init__(self, keys: KeyTree) -> None:
        self._keys = keys
        self._position = 0.0

    def in_place_of(self, first: Task, urgent_only: bool, now: float) -> Task | None:
        """The task to start, or None if the key has had to put its probe off."""
        if urgent_only and not is_urgent(first.priority):
            return first  # which is not going to start
        for queue in first.queue.path:
            controller = queue.controller
            if controller.has_had_trouble and (controller.stop is not None or controller.samples_wanted()):
                return self._pick(queue, first, urgent_only, now)
        return first

    def _pick(self, queue: KeyQueue, first: Task, urgent_only: bool, now: float) -> Task | None:
        controller = queue.controller
        stop, outage = controller.stop, controller.outage
        if outage is not None and first.priority > outage.priority and not _failures(first):
            return first
        tasks = [first]
        if controller.samples_wanted():
            ready = (task for task in self._candidates(queue) if self._keys.start_time(task) <= now)
            tasks[:0] = [task for task in ready if not urgent_only or is_urgent(task.priority)]
        if stop is None or stop.probe is not None:
            return min((task for task in tasks if task.priority >= first.priority), key=_failures)
        held_until = min(outage.holds_last_retries_until if outage else now, controller.next_start_by)
        if stop.cause.verdict.may_have_had_effect and now < held_until:
            # Such a probe spends a retry, and a task's last one is kept for when the service is back.
            tasks = [task for task in tasks if not task.history.is_on_last_retry]
            if not tasks:
                stop.until, stop.failed_probes = min(now + _LOOK_AGAIN, held_until), 0
                self._keys.reindex(first.queue, now)
        return min(tasks, key=_failures, default=None)

    def _candidates(self, queue: KeyQueue) -> list[Task]:
        """Some random tasks of the key, and of those keys inside it that are ready."""
        tasks = []
        for _ in range(_CANDIDATES):
            each = queue
            while each.ready_inner.entries and (not each.queued.entries or self._next_fraction() < 0.5):
                each = each.ready_inner.pick(self._next_fraction()) or each.ready_inner.entries[0][2]
            tasks.append(each.queued.pick(self._next_fraction()))
        return list(filter(None, tasks))

    def _next_fraction(self) -> float:
        self._position = (self._position + _GOLDEN_RATIO) % 1
        return self._position


def _failures(task: Task) -> int:
    return task.history.total
