"""The order of waiting tasks.

Each key has a lane with its own heap. `ready` holds the lanes that may start a task now, ranked by
their best task. `wakeups` holds whatever waits for the clock. A full or held lane is in neither, and
comes back when it is reviewed. So a pick scans nothing, at any number of keys.

Tasks with no key have a lane too. While it has no limit it is never listed, and `first` looks at it
directly.
"""

import math
from collections.abc import Callable, Hashable, Iterator

from ..policy import Settings
from .heap import Heap, Node, discard
from .lane import NEVER, Lane
from .task import QUEUED, SLEEPING, Task


class Line(Node):
    def __init__(self, settings: Settings, release: Callable[[object], None]) -> None:
        self.settings = settings
        self.release = release  # takes what may be the last reference to a user's object
        self.keyless = Lane(None, settings.default_limit)
        self.direct = self._unlimited()
        self.lanes: dict[Hashable, Lane] = {}
        self.held_lanes: dict[Lane, None] = {}
        self.ready = Heap()
        self.wakeups = Heap()
        self.entry = None  # in `wakeups` during a timed pause of everything
        self.held = False
        self.paused_until = NEVER
        self.paused = False  # by either of the two above

    def _unlimited(self) -> Lane | None:
        return None if self.keyless.rated or self.keyless.cap < math.inf else self.keyless

    def lane(self, key: Hashable) -> Lane:
        """The key's lane. Review it after use, or a new one stays for ever."""
        if key is None:
            return self.keyless
        lane = self.lanes.get(key)
        if lane is None:
            lane = self.lanes[key] = Lane(key, self.settings.limits.get(key, self.settings.default_limit))
        return lane

    def put(self, task: Task, now: float) -> None:
        """Place a task by its time and its rank, and take it from where it stood."""
        lane, was = task.lane, task.state
        if task.since > now:
            task.state = SLEEPING
            self.wakeups.push(task.since, task.serial, task)
        else:
            task.state = QUEUED
            aging = self.settings.aging
            rank = aging * task.born - task.priority if aging else -task.priority
            lane.queue.push(rank, task.serial, task)
        if was == QUEUED:
            lane.queue.count_blank()
        elif was == SLEEPING:
            self.wakeups.count_blank()
        if lane is not self.direct:
            self.review(lane, now)

    def first(self) -> Task | None:
        """The most urgent task that may start now."""
        best = None
        if self.direct is not None and self.direct.queue.entries:
            best = self.direct.queue.entries[0]
        if self.ready.entries:
            entry = self.ready.entries[0][2].queue.entries[0]
            if best is None or entry < best:
                best = entry
        return None if best is None else best[2]

    def review(self, lane: Lane, now: float) -> None:
        """List a lane where it now belongs, or forget it. Call this after any change to it."""
        heap, place = None, (0.0, 0)
        if lane is not self.direct:
            queued = lane.queue.entries
            at = lane.opens_at() if queued else lane.forgettable_at()
            if now < at < math.inf:
                heap, place = self.wakeups, (at, 0)
            elif at <= now and queued:
                heap, place = self.ready, queued[0][:2]
            elif at <= now and self.lanes.get(lane.key) is lane:
                discard(self.lanes, lane.key)
                if type(lane.key) is not str:
                    self.release(lane.key)
                lane.key = None  # a blank entry may keep the lane
        was = lane.listed_in
        if heap is was and (lane.entry is None or lane.entry[:2] == place):
            return
        lane.listed_in, lane.entry = heap, None
        if heap is not None:
            heap.push(*place, lane)
        if was is not None:
            was.count_blank()

    def apply_limits(self, keys: Iterator[Hashable] | None, now: float) -> None:
        """Follow a change of the settings for these keys, or for all."""
        lanes = self.all_lanes() if keys is None else [self.lanes[key] for key in keys if key in self.lanes]
        for lane in lanes:
            lane.set_limit(self.settings.limits.get(lane.key, self.settings.default_limit), now)
        self.direct = self._unlimited()
        for lane in lanes:
            self.review(lane, now)

    def pause(self, key: Hashable, seconds: float | None, now: float) -> None:
        """Pause a key, or everything. A pause never shortens another."""
        target = self if key is None else self.lane(key)
        if seconds is None:
            target.held = True
        else:
            target.paused_until = max(target.paused_until, now + seconds)
        self.review_pause(target, now)

    def resume(self, key: Hashable, now: float) -> None:
        target = self if key is None else self.lane(key)
        target.held, target.paused_until = False, NEVER
        if isinstance(target, Lane):
            target.refused_until = NEVER
        self.review_pause(target, now)

    def lift_holds(self, now: float) -> None:
        """End the pauses that have no end of their own."""
        targets: list[Line | Lane] = [self, *self.held_lanes]
        for target in targets:
            target.held = False
            self.review_pause(target, now)

    def review_pause(self, target: "Line | Lane", now: float) -> None:
        if isinstance(target, Lane):
            if target.held:
                self.held_lanes[target] = None
            else:
                discard(self.held_lanes, target)
            self.review(target, now)
            return
        if self.entry is not None:
            self.wakeups.remove(self)
        if self.paused_until > now:
            self.wakeups.push(self.paused_until, 0, self)
        self.paused = self.held or self.paused_until > now

    def all_lanes(self) -> list[Lane]:
        return [self.keyless, *self.lanes.values()]

    def tasks(self, lane: Lane | None = None) -> list[Task]:
        """The tasks that wait: all of them, or those of one lane."""
        heaps = [self.wakeups, *(each.queue for each in ([lane] if lane else self.all_lanes()))]
        nodes = (node for heap in heaps for node in heap.nodes())
        return [node for node in nodes if isinstance(node, Task) and lane in (None, node.lane)]
