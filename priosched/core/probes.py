"""Choosing the task that goes first, to find out whether a key's service is back."""

from .key_queue import KeyQueue
from .ready_queue import ReadyQueue
from .task import QUEUED, Task

_GOLDEN_RATIO = 0.6180339887  # its multiples spread evenly over the range from 0 to 1


class Probes:
    """Chooses the probes of all keys."""

    def __init__(self, ready: ReadyQueue) -> None:
        self._ready = ready
        self._position = 0.0

    def choose(self, queue: KeyQueue, now: float) -> None:
        """Put first a task with the fewest attempts, or one that has failed once if that is wanted.

        It comes from another part of the backlog each time. The most urgent task would use up its retries,
        and a run of broken tasks would keep the key down or paused.
        """
        earlier, queue.probe = queue.probe, None
        if earlier is not None and earlier.state is QUEUED:
            self._ready.set_priority(earlier, earlier.priority, now)
        if not queue.service.needs_probes(now):
            return
        if tasks := [task for each in queue.with_all_inner() for task in each.queued.items()]:
            tasks = _probe_candidates(tasks, queue.service.wants_second_attempt())
            self._position = (self._position + _GOLDEN_RATIO) % 1
            queue.probe = probe = tasks[int(self._position * len(tasks))]
            self._ready.set_priority(probe, probe.priority, now, is_probe=True)


def _probe_candidates(tasks: list[Task], wants_second_attempt: bool) -> list[Task]:
    if wants_second_attempt and (failed_once := [task for task in tasks if _can_fail_a_second_time(task)]):
        return failed_once
    fewest = min(task.attempts for task in tasks)
    return [task for task in tasks if task.attempts == fewest]


def _can_fail_a_second_time(task: Task) -> bool:
    return task.attempts == 1 and not task.ensure_options().is_on_last_retry
