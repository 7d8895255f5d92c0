"""The keys that are in use, as a tree that always knows the most urgent task which may start.

Each key puts forward one task, its `best`: the more urgent of its own first task and the best of its ready
inner keys. The key is ready if its limiter and its pauses allow that task now, and it is then listed in the
heap of the key that it is inside. So the first of the outermost heap may start, and no less urgent task
overtakes one that waits for the same limit.

A key that is not ready is in no heap. It is listed again when one of its tasks ends, or by a wake-up at the
time that its limiter has named. A change costs O(depth * log n), and nothing is ever scanned.
"""

import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from ..keys import canonical, path_of
from ..limits.cost import Demand
from ..limits.limiter import LONG_AGO, Limiter, SharedLimiter
from ..metrics import KeyMetrics
from ..policy import Settings, hidden_key, is_urgent
from .effects import EffectSink
from .heap import Deadlines, Heap, discard
from .key_queue import KeyQueue
from .task import ASSIGNED, Task
from .waits import LONG_PERMIT_WAIT, WaitWarnings, key_metrics, wait_of

_MOST_REMEMBERED = 1000


class Hold(NamedTuple):
    """A key whose limits or pause keep a task from starting, and for at least how many seconds."""

    key: Hashable
    seconds: float
    ends_with_a_task: bool  # whether the end of one of the key's running tasks may end it sooner


class KeyTree:
    """Makes a `KeyQueue` when a key is first used, keeps it listed where it belongs, and forgets it again."""

    def __init__(self, settings: Settings, sink: EffectSink, wakeups: Deadlines) -> None:
        self._settings = settings
        self._sink = sink
        self._wakeups = wakeups
        self._new_limiter = SharedLimiter if settings.shares_rates else Limiter
        self.warnings = WaitWarnings(settings, sink)
        self.turns = Turns() if settings.fair else None
        self.ready = Heap()  # the outermost keys that are ready
        self.keyless = KeyQueue(None, self._new_limiter(settings.default_limit))
        self.keyless.follow_limits()
        self.keyless.is_bypassed = self._may_bypass()
        self._queues: dict[Hashable, KeyQueue] = {}
        # By the hash of each key that was forgotten lately. An outage is waited for longer if it has worked.
        self._succeeded_at: OrderedDict[int, float] = OrderedDict()

    def _may_bypass(self) -> bool:
        return self.keyless.limiter.is_unlimited and self.turns is None

    def find(self, key: Hashable) -> KeyQueue | None:
        return self.keyless if key is None else self._queues.get(canonical(key))

    def queue_of(self, key: Hashable) -> KeyQueue:
        """The key's queue. A new one is forgotten again only after it has been passed to `reindex`."""
        if (queue := self._queues.get(key) or self.find(key)) is not None:
            return queue
        outers: tuple[KeyQueue, ...] = ()
        for each in reversed(path_of(key)):
            if (queue := self.find(each)) is None:
                queue = KeyQueue(each, self._new_limiter(self._settings.limits_of(each)), outers)
                queue.covers_inner = self._settings.covers_inner_keys(each)
                queue.controller.succeeded_at = self._succeeded_at.pop(hash(each), LONG_AGO)
                queue.follow_limits()
                self._queues[each] = queue
                if outers:
                    outers[0].inner[queue] = None
            outers = queue.path
        return outers[0]

    def all_queues(self) -> list[KeyQueue]:
        return [self.keyless, *self._queues.values()]

    # Listing

    def reindex(self, queue: KeyQueue, now: float) -> None:
        """List a key where it now belongs, or forget it. Call this after any change to it or its limiter."""
        for each in queue.path:
            position, wake_at = self._choose_best(each, now)
            heap = each.outers[0].ready_inner if each.outers else self.ready
            if position is not None:
                heap.place(position, each)
            elif each.entry is not None:
                heap.remove(each)
            if position is None or wake_at < math.inf or each.wakeup is not None:
                self._set_wakeup(each, wake_at, now)

    def _set_wakeup(self, queue: KeyQueue, wake_at: float, now: float) -> None:
        if wake_at < math.inf:
            self.note_wait(queue, wake_at, now)
        elif queue.best is None and (wake_at := self._forgettable_at(queue)) <= now:
            self._forget(queue)
            wake_at = math.inf
        if (wakeup := queue.wakeup) is None or wakeup.entry[0] != wake_at:
            queue.wakeup = self._wakeups.add(queue, wake_at) if wake_at < math.inf else None
            self._wakeups.cancel(wakeup)

    def _choose_best(self, queue: KeyQueue, now: float) -> tuple[tuple[float, int] | None, float]:
        """Set `queue.best`. Returns the key's position if it is ready, and when to look at it again."""
        best, position, wake_at, limiter = None, (0.0, 0), math.inf, queue.limiter
        if (entries := queue.queued.entries) and not queue.is_bypassed:
            rank, serial, task = entries[0]
            # A limiter that applies only to the key's own tasks is passed here, before the comparison.
            wake_at = now if queue.covers_inner else limiter.ready_at(task.cost, is_urgent(task.priority))
            if wake_at <= now:
                best, wake_at = task, math.inf
                turn = serial if self.turns is None else self.turns.place(queue.queued, task.priority)
                position = (rank, turn)
        if (entries := queue.ready_inner.entries) and (best is None or entries[0][:2] < position):
            best, position = entries[0][2].best, entries[0][:2]
        queue.best = best
        if best is None:
            return None, wake_at
        at = queue.open_at()
        if limiter.limits and queue.covers_inner:
            at = max(at, limiter.ready_at(best.cost, is_urgent(best.priority)))
        if queue.right_of_way is not None and best.priority < queue.right_of_way.priority:
            at = max(at, queue.right_of_way.holds_until())
        if at > now:
            return None, min(at, wake_at)
        if self.turns is not None:
            position = (position[0], self.turns.place(queue, best.priority))
        return position, wake_at

    def _forgettable_at(self, queue: KeyQueue) -> float:
        is_in_use = queue.inner or queue.active or queue.is_paused_indefinitely or queue.size
        if is_in_use or queue is self.keyless:
            return math.inf
        return max(queue.limiter.forgettable_at(), queue.paused_until, queue.controller.forgettable_at())

    def _forget(self, queue: KeyQueue) -> None:
        if self._queues.get(queue.key) is queue:
            discard(self._queues, queue.key)
            self.warnings.forget(queue)
            if len(self._succeeded_at) >= _MOST_REMEMBERED:
                self._succeeded_at.popitem(last=False)
            self._succeeded_at[hash(queue.key)] = queue.controller.succeeded_at
            if queue.outers:
                discard(queue.outers[0].inner, queue)
            if type(queue.key) is not str:
                self._sink.drop_after_unlock(queue.key)
            queue.key = None  # a tombstone may keep the queue alive
            queue.path, queue.limiting = (), ()  # these are reference cycles

    def start_time(self, task: Task) -> float:
        """When a QUEUED task may start out of turn.

        It may not take permits that the next in line waits for.
        """
        queue = task.queue
        if queue.is_bypassed:
            return LONG_AGO
        times = [each.open_at() for each in queue.path]
        for limiter, first in self._firsts_in_line(queue):
            times += [limiter.ready_at(each.cost, is_urgent(each.priority)) for each in (task, first or task)]
        return max(times)

    def is_outranked(self, task: Task) -> bool:
        """Whether a more urgent task waits for one of the rates that a QUEUED task has to pass."""
        firsts = self._firsts_in_line(task.queue)
        return any(limiter.rates and first and first.priority > task.priority for limiter, first in firsts)

    def _firsts_in_line(self, queue: KeyQueue) -> list[tuple[Limiter, Any]]:
        keys = queue.limiting
        return [(key.limiter, key.best if key.covers_inner else key.queued.entries[0][2]) for key in keys]

    def forecast(self, tasks: Iterable[Demand], horizon: float, now: float) -> list[Hold | None]:
        """For each task: the outermost key that would hold it back for over `horizon`.

        The tasks that are not held back count as started, for those that come after them.
        """
        holds: list[Hold | None] = []
        used: dict[KeyQueue, None] = {}
        starts: Counter[Hashable] = Counter()
        spent: defaultdict[Hashable, Counter[Any]] = defaultdict(Counter)
        for task in tasks:
            key, cost, priority = task
            queue, hold = self.queue_of(hidden_key(key, self._settings.retry)), None
            for each in queue.path:
                controller, earlier = each.controller, starts[each.key]
                at = max(each.open_at(), now) + earlier / controller.pace.rate
                is_limiting = each is queue or each.covers_inner
                if is_limiting and each.limiter.rates:
                    at = max(at, each.limiter.ready_after(cost, is_urgent(priority), spent[each.key], now))
                is_at_cap = is_limiting and each.limiter.running >= each.limiter.caps[is_urgent(priority)]
                is_full = is_at_cap or controller.is_full_after(earlier)
                each.next_job = task if at > now + horizon or is_full else None
                if each.next_job is not None:
                    self.note_wait(each, at, now)
                    # Permits that are only set aside may come back at any moment.
                    seconds = 0 if each.limiter.starting else at - now
                    hold = Hold(each.public.key, seconds, controller.waits_for_an_answer())
            for each in queue.path if hold is None else ():
                starts[each.key] += 1
                if each.limiter.rates:
                    spent[each.key].update(cost)
            holds.append(hold)
            used[queue] = None
        for queue in used:  # which forgets those that were made only for this
            self.reindex(queue, now)
        return holds

    def samples_wanted(self, key: Hashable) -> int:
        queues = filter(None, map(self.find, path_of(hidden_key(key, self._settings.retry))))
        return max((each.controller.samples_wanted() for each in queues), default=0)

    def follow_limits(self, keys: Iterable[Hashable] | None, in_caps: Iterable[Task], now: float) -> None:
        """Follow a change of these keys' limits, or with None of any. `in_caps` have a place in a cap."""
        covers_inner = self._settings.covers_inner_keys
        queues = [self._queues[key] for key in keys or () if key in self._queues]
        if keys is None or any(each.inner and each.covers_inner != covers_inner(each.key) for each in queues):
            queues = self.all_queues()
        for queue in queues:
            queue.covers_inner = covers_inner(queue.key)
            queue.limiter.limits = self._settings.limits_of(queue.key)
        # Tasks may now have other limiters to pass, so they are counted again.
        for queue in queues:
            queue.follow_limits()
            queue.limiter.clear_usage()
        changed = set(queues)
        for task in in_caps:
            for queue in changed.intersection(task.queue.limiting):
                queue.limiter.count(task.cost if task.state is ASSIGNED else None)
        for queue in queues:
            queue.limiter.set_limits(queue.limiter.limits, now)
        self.keyless.is_bypassed = self._may_bypass()
        for queue in queues:
            self.reindex(queue, now)

    def note_wait(self, queue: KeyQueue, until: float, now: float) -> None:
        if now + LONG_PERMIT_WAIT < until < math.inf and not queue.has_warned_of_limit:
            self.warnings.watch(queue, now)

    def metrics(self, running: Iterable[Task], all: KeyQueue, now: float) -> dict[Hashable, KeyMetrics]:
        """`all` has the pause of the whole scheduler."""
        pending = Counter(queue for task in running for queue in task.queue.path)
        waits = {queue: wait_of(queue, now) for queue in self.all_queues() if not queue.is_hidden}
        of_all, metrics = wait_of(all, now), {}
        for queue in waits:
            on_its_way = [*(waits[each] for each in queue.path), of_all]
            metrics[queue.key] = key_metrics(queue, on_its_way, pending[queue], self._settings, now)
        is_of_interest = self.keyless.limiter.rates or metrics[None].describe() != "ready"
        if not (is_of_interest and (self.keyless.size or self.keyless.inner)):
            del metrics[None]
        return metrics

    def clear(self) -> None:
        """Begin a recovery: remove every task and listing, but keep the keys, their permits and pauses."""
        self.ready.rebuild([])
        if self.turns is not None:
            self.turns.clear()
        for queue in self.all_queues():
            queue.queued.rebuild([])
            queue.ready_inner.rebuild([])
            queue.delayed.clear()
            queue.controller.in_flight.clear()
            queue.inner.clear()
            queue.entry = queue.wakeup = queue.best = None
            queue.inner_size = queue.active = 0
        for queue in self._queues.values():
            if queue.outers:
                queue.outers[0].inner[queue] = None


class Turns:
    """Keeps, for each priority, the keys in a line. A key goes to the back when one of its tasks starts.

    A key stands in the line of the key that it is inside. Its own tasks, taken together, stand in its own
    line beside its inner keys, and their heap represents them there.
    """

    def __init__(self) -> None:
        # For each key or heap, and each priority: its place in the line, and how many tasks it has queued.
        self._places: dict[tuple[object, float], list[int]] = {}
        self._front = self._back = 0

    def place(self, member: object, priority: float) -> int:
        return self._places[member, priority][0]

    def add(self, queue: KeyQueue, priority: float, at_front: bool) -> None:
        """A task has been queued. `at_front` gives its keys back the turn that it had used."""
        self._front, self._back = self._front - 1, self._back + 1
        for member in (queue.queued, *queue.path):
            place = self._places.setdefault((member, priority), [self._back, 0])
            place[1] += 1
            if at_front:
                place[0] = self._front

    def remove(self, queue: KeyQueue, priority: float, uses_turn: bool) -> None:
        self._back += 1
        for member in (queue.queued, *queue.path):
            place = self._places[member, priority]
            place[1] -= 1
            if not place[1]:
                discard(self._places, (member, priority))
            elif uses_turn:
                place[0] = self._back

    def clear(self) -> None:
        self._places.clear()
