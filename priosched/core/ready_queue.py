"""The waiting tasks, and which of them is next.

A QUEUED task is in the heap of its key, and the `KeyTree` knows which key is next. One more heap, `wakeups`,
lists whatever waits for the clock: delayed tasks, keys that wait for a permit or for the end of a pause, and
idle keys that can be forgotten later.

Tasks with no key share one `KeyQueue`. While it has no limit, its own tasks bypass the tree: its limiter is
not told of them, and `peek` checks them separately. That keeps the most common kind of task cheap. Those that
have retries are under `NO_KEY` instead, which is inside that queue.
"""

import math
from collections.abc import Hashable

from ..limits.limiter import LONG_AGO, Limiter
from ..policy import Settings, is_urgent
from .effects import EffectSink
from .heap import Deadlines, discard
from .key_queue import KeyQueue
from .key_tree import KeyTree
from .task import DELAYED, INACTIVE, QUEUED, Task

_AHEAD_OF_ANY_AGE = 2.0**32
_CANDIDATES = 16
_GOLDEN_RATIO = 0.6180339887  # its multiples spread evenly over the range from 0 to 1
_LOOK_AGAIN = 1.0  # seconds


class ReadyQueue:
    """Holds every waiting task, and gives out the most urgent one that its keys' limits allow."""

    def __init__(self, settings: Settings, sink: EffectSink) -> None:
        self.settings, self.sink = settings, sink
        self.wakeups = Deadlines()
        self.keys = KeyTree(settings, sink, self.wakeups)
        self.keyless = self.keys.keyless
        self._probes = Probes(self.keys)
        # This stands for all tasks in `pause` and `resume`. It holds none, and is not in the tree.
        self.all = KeyQueue(None, Limiter(()))
        self.is_paused = False  # whether `all` is paused now
        self._paused_indefinitely: dict[KeyQueue, None] = {}
        self._has_reserves = settings.has_reserves()
        self.size = 0  # how many tasks wait

    # Tasks

    def put(self, task: Task, now: float, has_turn: bool = False) -> None:
        """Make a task DELAYED or QUEUED, by its `ready_at`. A task that waits already is moved.

        With `has_turn`, the task had been chosen to start, and is to be first again among its equals.
        """
        queue, was = task.queue, task.state
        if task.ready_at > now:
            self.wakeups.push(task.ready_at, task.serial, task)
            task.state = DELAYED
            queue.delayed[task] = None
        else:
            rank = self._aged_rank(task) if self.settings.aging else -task.priority
            queue.queued.push(rank, task.serial, task)
            task.state = QUEUED
        if was is INACTIVE:
            self.size += 1
        elif was is QUEUED:
            queue.queued.note_tombstone()
        else:
            self.wakeups.note_tombstone()
            if task.state is QUEUED:
                discard(queue.delayed, task)
        if not queue.is_bypassed:
            if was is INACTIVE and queue.outers:
                _count_in_outer_keys(queue, 1)
            if self.keys.turns is not None and task.state is QUEUED:
                self.keys.turns.add(queue, task.priority, has_turn)
            elif was is INACTIVE and task.state is QUEUED and queue.queued.entries[0][2] is not task:
                return  # a key is listed by its first task, which has not changed
            self.keys.reindex(queue, now)

    def _aged_rank(self, task: Task) -> float:
        """Aging adds the same to every task, so the order by this rank never changes.

        A task that may use a reserve must not be behind one that has to leave that reserve alone.
        """
        rank = self.settings.aging * task.scheduled_at - task.priority
        return rank - _AHEAD_OF_ANY_AGE if self._has_reserves and is_urgent(task.priority) else rank

    def follow_reserves(self, now: float) -> None:
        """With aging, rank the urgent tasks again if the first reserve has been set or the last removed."""
        settings = self.settings
        if settings.aging and settings.has_reserves() != self._has_reserves:
            self._has_reserves = not self._has_reserves
            for task in self.tasks():
                if is_urgent(task.priority):
                    self.set_priority(task, task.priority, now)

    def set_priority(self, task: Task, priority: float, now: float) -> None:
        if task.state is not QUEUED:
            task.priority = priority
            return
        if self.keys.turns is not None:
            self.keys.turns.remove(task.queue, task.priority, uses_turn=False)
        task.priority = priority
        _drop_arguments_at_end(task)
        self.put(task, now)

    def remove(self, task: Task, now: float) -> None:
        queue = task.queue
        self.size -= 1
        if task.state is QUEUED:
            queue.queued.remove(task)
            if self.keys.turns is not None:
                self.keys.turns.remove(queue, task.priority, uses_turn=False)
        else:
            self.wakeups.remove(task)
            discard(queue.delayed, task)
        _count_in_outer_keys(queue, -1)
        self.keys.reindex(queue, now)

    def peek(self, now: float, urgent_only: bool) -> Task | None:
        """The most urgent task that may start now. With `urgent_only`, only the reserved slots are free."""
        if self.wakeups.entries:
            self.promote_due(now)
        if self.is_paused:
            return None
        keyless = self.keyless
        plain = keyless.queued.entries if keyless.is_bypassed else None
        while (keyed := self.keys.ready.entries) and not (plain and plain[0] < keyed[0]):
            if (task := self._probes.in_place_of(keyed[0][2].best, urgent_only, now)) is not None:
                break
        else:
            task = plain[0][2] if plain else None
        return None if urgent_only and task is not None and not is_urgent(task.priority) else task

    def can_be_bypassed(self) -> bool:
        """Whether a new task with no key would be the next to start, and has no limit to pass."""
        return not self.size and self.keyless.is_bypassed and not self.is_paused

    def admit(self, task: Task, now: float) -> None:
        """Remove a QUEUED task, and set its permits and a place in its keys' caps aside for it."""
        queue = task.queue
        self.size -= 1
        if queue.is_bypassed:
            return queue.queued.remove(task)
        if task.entry is not queue.queued.entries[0]:
            _drop_arguments_at_end(task)
        queue.queued.remove(task)
        if self.keys.turns is not None:
            self.keys.turns.remove(queue, task.priority, uses_turn=True)
        if queue.outers:
            _count_in_outer_keys(queue, -1)
        options = task.options or task.ensure_options()
        options.starts = queue.admit(options.cost, now)
        self.keys.reindex(queue, now)

    def set_aside(self, task: Task, now: float) -> None:
        """Like `admit`, but the task goes on waiting, as DELAYED, until it is put back or removed."""
        queue = task.queue
        self.wakeups.push(math.inf, task.serial, task)
        task.state, queue.delayed[task] = DELAYED, None
        _drop_arguments_at_end(task)
        queue.queued.note_tombstone()
        if self.keys.turns is not None:
            self.keys.turns.remove(queue, task.priority, uses_turn=True)
        task.ensure_options().starts = queue.admit(task.cost, now)
        self.keys.reindex(queue, now)

    def tasks(self, removed_too: bool = False) -> list[Task]:
        """Every waiting task. `removed_too` adds those that have left a tombstone."""
        heaps = (self.wakeups, *(queue.queued for queue in self.keys.all_queues()))
        return [item for heap in heaps for item in heap.items(removed_too) if isinstance(item, Task)]

    # Time and pauses. A pause with no end is called indefinite.

    def promote_due(self, now: float) -> None:
        """Move on whatever has waited for the clock until now."""
        while (item := self.wakeups.due(now)) is not None:
            if isinstance(item, Task):
                self.put(item, now)
            else:
                self._reindex(item.subject, now)

    def _reindex(self, queue: KeyQueue, now: float) -> None:
        """Like `KeyTree.reindex`, but `queue` may also be `all`."""
        if queue is not self.all:
            return self.keys.reindex(queue, now)
        self.is_paused = queue.open_at() > now
        self.wakeups.cancel(queue.wakeup)
        queue.wakeup = self.wakeups.add(queue, queue.paused_until) if queue.paused_until > now else None

    def pause(self, key: Hashable, seconds: float | None, now: float) -> None:
        """Pause one key, or with None all tasks. With no `seconds`, it lasts until `resume`."""
        queue = self.all if key is None else self.keys.queue_of(key)
        if seconds is None:
            self._paused_indefinitely[queue] = None
            queue.is_paused_indefinitely = True
        else:
            queue.paused_until = max(queue.paused_until, now + seconds)
        self._reindex(queue, now)

    def resume(self, key: Hashable, now: float) -> None:
        if (queue := self.all if key is None else self.keys.find(key)) is None:
            return
        queue.paused_until = LONG_AGO
        queue.controller.forget()
        holder = self.keyless if key is None else queue
        for hidden in [inner for inner in holder.inner if inner.is_hidden]:
            hidden.controller.forget()
            self.keys.reindex(hidden, now)
        for task in [task for task in queue.waiting_tasks() if task.history.refusals]:
            if now < task.ready_at < math.inf:  # an endless wait is for the decision after a time-out
                task.ready_at = now
                self.put(task, now)
        self._end_indefinite_pause(queue, now)

    def end_indefinite_pauses(self, now: float) -> None:
        for queue in list(self._paused_indefinitely):
            self._end_indefinite_pause(queue, now)

    def _end_indefinite_pause(self, queue: KeyQueue, now: float) -> None:
        queue.is_paused_indefinitely = False
        discard(self._paused_indefinitely, queue)
        self._reindex(queue, now)

    def has_indefinite_pause(self) -> bool:
        return bool(self._paused_indefinitely)

    def is_paused_indefinitely(self, task: Task) -> bool:
        return any(queue.is_paused_indefinitely for queue in (self.all, *task.queue.path))

    def indefinite_pause_blocks_tasks(self) -> bool:
        return any(self.size if queue is self.all else queue.size for queue in self._paused_indefinitely)

    def clear(self, now: float) -> None:
        """Begin a recovery: remove every task, and keep the keys with their permits and pauses."""
        self.wakeups.rebuild([])
        self.size, self.all.wakeup = 0, None
        self._reindex(self.all, now)
        self.keys.clear()
        queues = (self.all, *self.keys.all_queues())
        self._paused_indefinitely = {queue: None for queue in queues if queue.is_paused_indefinitely}


def _drop_arguments_at_end(task: Task) -> None:
    """A tombstone keeps its task alive. With an attempt state, the task drops its arguments at its end."""
    task.ensure_attempt()


def _count_in_outer_keys(queue: KeyQueue, change: int) -> None:
    for outer in queue.outers:
        outer.inner_size += change


class Probes:
    """Picks the task that goes in place of the first in line, when a key's controller asks for a sample."""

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
            # Only a probe may pass a more urgent task. A sample counts as a probe if the service has gone on
            # saying that its quota is used up after the time that it gave for the reset.
            is_probe = outage is not None and outage.has_outlasted_a_reset
            return min((task for task in tasks if is_probe or task.priority >= first.priority), key=_failures)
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
