"""Which waiting task is next.

Each key has a `KeyQueue`, with its own heap of tasks. One heap, `_ready`, lists the keys whose limiter allows
a start now, ranked by their most urgent task. Another, `wakeups`, lists whatever waits for the clock:
delayed tasks, keys that wait for a token or the end of a pause, and idle keys that can be forgotten later. A
key that is full is in neither, and is listed again when one of its tasks ends. So finding the next task scans
nothing, however many keys there are.

Tasks with no key share one `KeyQueue`. While it has no limit it bypasses its limiter: it is never listed, its
limiter is not told of its tasks, and `peek` checks it separately. That keeps the most common kind of task
cheap.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable

from ..metrics import KeyMetrics
from ..policy import Limit, Settings
from ..rules.limiter import LONG_AGO, Limiter
from .effects import EffectSink
from .heap import Heap, HeapItem, discard
from .key_queue import KeyQueue
from .task import DELAYED, QUEUED, Task


class ReadyQueue(HeapItem):
    """Holds every waiting task, and gives out the most urgent one that its key's limits allow."""

    def __init__(self, settings: Settings, sink: EffectSink) -> None:
        self._settings = settings
        self._sink = sink
        self.keyless = KeyQueue(None, Limiter(settings.default_limit))
        self.keyless.bypasses_limiter = self.keyless.limiter.is_unlimited
        self._queues: dict[Hashable, KeyQueue] = {}
        self._ready = Heap()
        self.wakeups = Heap()
        # A pause with no end is called indefinite.
        self._paused_indefinitely: dict[KeyQueue, None] = {}
        self._all_paused_indefinitely = False
        self._all_paused_until = LONG_AGO
        self.entry = None  # during a timed pause of all tasks, this is its entry in `wakeups`
        self._all_paused = False  # by a pause of either kind
        self.size = 0  # how many tasks wait

    # Tasks

    def queue_of(self, key: Hashable) -> KeyQueue:
        """The key's queue. A new one is forgotten again only after it has been passed to `reindex`."""
        if key is None:
            return self.keyless
        queue = self._queues.get(key)
        if queue is None:
            queue = self._queues[key] = KeyQueue(key, Limiter(self._limit_of(key)))
        return queue

    def put(self, task: Task, now: float) -> None:
        """Make a task DELAYED or QUEUED, by its `ready_at`. A task that waits already is moved."""
        queue, was = task.queue, task.state
        if task.ready_at > now:
            self.wakeups.push(task.ready_at, task.serial, task)
            task.state = DELAYED
            queue.delayed[task] = None
        else:
            aging = self._settings.aging
            # Aging adds the same to every task, so the order by this rank never changes.
            rank = aging * task.scheduled_at - task.priority if aging else -task.priority
            queue.queued.push(rank, task.serial, task)
            task.state = QUEUED
        if was is QUEUED:
            queue.queued.note_tombstone()
        elif was is DELAYED:
            self.wakeups.note_tombstone()
            if task.state is QUEUED:
                discard(queue.delayed, task)
        else:
            self.size += 1
        if not queue.bypasses_limiter:
            self.reindex(queue, now)

    def remove(self, task: Task, now: float) -> None:
        queue = task.queue
        self.size -= 1
        if task.state is QUEUED:
            queue.queued.remove(task)
        else:
            self.wakeups.remove(task)
            discard(queue.delayed, task)
        self.reindex(queue, now)

    def peek(self, now: float) -> Task | None:
        """The most urgent task that may start now."""
        if self.wakeups.entries:
            self.promote_due(now)
        if self._all_paused:
            return None
        keyless = self.keyless
        best = keyless.queued.entries[0] if keyless.bypasses_limiter and keyless.queued.entries else None
        if self._ready.entries:
            keyed = self._ready.entries[0][2].queued.entries[0]
            if best is None or keyed < best:
                best = keyed
        return None if best is None else best[2]

    def can_be_bypassed(self) -> bool:
        """Whether a new task with no key would be the next to start, and has no limit to pass."""
        return not self.size and self.keyless.bypasses_limiter and not self._all_paused

    def may_start(self, task: Task, now: float) -> bool:
        """Whether a task could start now, were it the most urgent."""
        return task.state is QUEUED and not self._all_paused and self._ready_at(task.queue) <= now

    def reserve(self, task: Task, now: float) -> None:
        """Remove a QUEUED task, and set a token and a place in its key's cap aside for it."""
        queue = task.queue
        queue.queued.remove(task)
        self.size -= 1
        if not queue.bypasses_limiter:
            queue.limiter.reserve(now)
            self.reindex(queue, now)

    def tasks(self, removed_too: bool = False) -> list[Task]:
        """Every waiting task. `removed_too` adds those that have left a tombstone."""
        heaps = (self.wakeups, *(queue.queued for queue in self._all_queues()))
        return [item for heap in heaps for item in heap.items(removed_too) if isinstance(item, Task)]

    # Keys

    def reindex(self, queue: KeyQueue, now: float) -> None:
        """List a key where it now belongs, or forget it. Call this after any change to it or its limiter."""
        heap, position = None, (0.0, 0)
        if not queue.bypasses_limiter:
            entries = queue.queued.entries
            at = self._ready_at(queue) if entries else self._forgettable_at(queue)
            if now < at < math.inf:
                heap, position = self.wakeups, (at, 0)
            elif at <= now and entries:
                heap, position = self._ready, entries[0][:2]
            elif at <= now:
                self._forget(queue)
        was = queue.listed_in
        if heap is was and (queue.entry is None or queue.entry[:2] == position):
            return
        queue.listed_in, queue.entry = heap, None
        if heap is not None:
            heap.push(*position, queue)
        if was is not None:
            was.note_tombstone()

    def _ready_at(self, queue: KeyQueue) -> float:
        return math.inf if queue in self._paused_indefinitely else queue.limiter.ready_at()

    def _forgettable_at(self, queue: KeyQueue) -> float:
        is_in_use = queue.delayed or queue.evicted or queue in self._paused_indefinitely
        return math.inf if is_in_use else queue.limiter.forgettable_at()

    def _forget(self, queue: KeyQueue) -> None:
        if self._queues.get(queue.key) is queue:
            discard(self._queues, queue.key)
            if type(queue.key) is not str:
                self._sink.drop_after_unlock(queue.key)
            queue.key = None  # a tombstone may keep the queue alive

    def _limit_of(self, key: Hashable) -> Limit | None:
        return self._settings.limits.get(key, self._settings.default_limit)

    def _all_queues(self) -> list[KeyQueue]:
        return [self.keyless, *self._queues.values()]

    def apply_limits(self, keys: Iterable[Hashable], now: float) -> None:
        """Follow a change of these keys' limits in the settings."""
        for key in keys:
            if (queue := self._queues.get(key)) is not None:
                queue.limiter.set_limit(self._limit_of(key), now)
                self.reindex(queue, now)

    def apply_all_limits(self, running: Iterable[Task], assigned: Iterable[Task], now: float) -> None:
        """Follow a change of any limit, and count again the tasks that have a place in a cap.

        `running` are all those tasks, and `assigned` the ones among them that have not started.
        """
        places, reserved = Counter(task.queue for task in running), Counter(task.queue for task in assigned)
        for queue in self._all_queues():
            queue.limiter.set_usage(places[queue], reserved[queue])
            queue.limiter.set_limit(self._limit_of(queue.key), now)
            queue.bypasses_limiter = queue is self.keyless and queue.limiter.is_unlimited
            self.reindex(queue, now)

    def key_metrics(self, now: float) -> dict[Hashable, KeyMetrics]:
        return {
            key: KeyMetrics(queue.size, queue.limiter.running, queue.limiter.tokens(now))
            for key, queue in self._queues.items()
        }

    # Time and pauses

    def promote_due(self, now: float) -> None:
        """Move on whatever has waited for the clock until now."""
        while (item := self.wakeups.due(now)) is not None:
            if isinstance(item, Task):
                self.put(item, now)
            elif item is self:
                self._reindex_pause(now)
            else:
                self.reindex(item, now)

    def _reindex_pause(self, now: float) -> None:
        """Call this after any change to the pause of all tasks."""
        self._all_paused = self._all_paused_indefinitely or self._all_paused_until > now
        if self.entry is not None:
            self.wakeups.remove(self)
        if self._all_paused_until > now:
            self.wakeups.push(self._all_paused_until, 0, self)

    def pause(self, key: Hashable, seconds: float | None, now: float) -> None:
        """Pause one key, or with None all tasks. With no `seconds`, it lasts until `resume`."""
        if key is None:
            if seconds is None:
                self._all_paused_indefinitely = True
            else:
                self._all_paused_until = max(self._all_paused_until, now + seconds)
            return self._reindex_pause(now)
        queue = self.queue_of(key)
        if seconds is None:
            self._paused_indefinitely[queue] = None
        else:
            queue.limiter.pause_until(now + seconds)
        self.reindex(queue, now)

    def resume(self, key: Hashable, now: float) -> None:
        if key is None:
            self._all_paused_indefinitely, self._all_paused_until = False, LONG_AGO
            self._reindex_pause(now)
        elif (queue := self._queues.get(key)) is not None:
            queue.limiter.resume()
            discard(self._paused_indefinitely, queue)
            self.reindex(queue, now)

    def has_indefinite_pause(self) -> bool:
        return self._all_paused_indefinitely or bool(self._paused_indefinitely)

    def is_paused_indefinitely(self, task: Task) -> bool:
        return self._all_paused_indefinitely or task.queue in self._paused_indefinitely

    def indefinite_pause_blocks_tasks(self) -> bool:
        return self._all_paused_indefinitely or any(queue.size for queue in self._paused_indefinitely)

    def end_indefinite_pauses(self, now: float) -> None:
        """End the pauses that have no end of their own."""
        self._all_paused_indefinitely = False
        paused, self._paused_indefinitely = self._paused_indefinitely, {}
        for queue in paused:
            self.reindex(queue, now)
        self._reindex_pause(now)

    def clear(self, now: float) -> None:
        """Begin a recovery: remove every task, and keep the keys with their tokens and pauses."""
        self._ready.rebuild([])
        self.wakeups.rebuild([])
        self.size, self.entry = 0, None
        self._reindex_pause(now)
        for queue in self._all_queues():
            queue.queued.rebuild([])
            queue.delayed.clear()
            queue.entry = queue.listed_in = None
