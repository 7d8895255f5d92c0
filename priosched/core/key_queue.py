"""One key: its waiting tasks, its limiter, its pauses, and its place among the keys."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..keys import NO_KEY
from ..limits.cost import Cost, Demand
from ..limits.limiter import LONG_AGO, Limiter
from ..throttle.controller import Controller
from ..throttle.records import Start
from ..throttle.retry import Account
from .heap import Deadline, Heap, HeapItem, TaskHeap
from .siblings import RightOfWay


@dataclass(slots=True, eq=False, repr=False)
class KeyQueue(HeapItem):
    """A node of the `KeyTree`. Its `entry` is its listing in the heap of the key that it is inside."""

    key: Hashable
    limiter: Limiter
    outers: "tuple[KeyQueue, ...]" = ()  # the keys that it is inside, the outermost last
    path: "tuple[KeyQueue, ...]" = ()  # itself, and then those
    limiting: "tuple[KeyQueue, ...]" = ()  # the keys of `path` whose limits its own tasks have to pass
    is_bypassed: bool = False  # whether its own tasks bypass the tree: see `ReadyQueue`
    covers_inner: bool = True  # whether the tasks of inner keys have to pass the limiter too

    queued: TaskHeap = field(default_factory=TaskHeap)  # its own QUEUED tasks, the most urgent first
    delayed: dict[Any, None] = field(default_factory=dict)  # its own DELAYED tasks
    active: int = 0  # its own tasks that are assigned, on a thread, or asking a store for permits
    next_job: Demand | None = None  # that a batch keeps in its store, since this key has to wait

    inner: "dict[KeyQueue, None]" = field(default_factory=dict)  # the keys that are directly inside it
    ready_inner: Heap = field(default_factory=Heap)  # those that have a task which they would let start
    inner_size: int = 0  # how many tasks wait under the keys inside it
    best: Any = None  # the task that is next to pass this key, whether or not it may yet
    wakeup: Deadline | None = None

    controller: Controller = field(init=False)
    is_paused_indefinitely: bool = False
    paused_until: float = LONG_AGO  # by `pause`
    right_of_way: RightOfWay | None = None  # of one of the keys inside it
    has_warned_of_limit: bool = False

    def __post_init__(self) -> None:
        self.entry, self.path = None, (self, *self.outers)
        self.controller = Controller(is_mixed=self.key is NO_KEY)

    @property
    def size(self) -> int:
        """How many tasks wait under this key and the keys inside it."""
        return self.queued.count() + len(self.delayed) + self.inner_size

    @property
    def is_hidden(self) -> bool:
        """Whether this is `NO_KEY`, or stands for those tasks of the key around it that use one account."""
        is_account = type(self.key) is tuple and bool(self.outers) and type(self.key[-1]) is Account
        return is_account or self.key is NO_KEY

    @property
    def public(self) -> "KeyQueue":
        """The key as the user knows it."""
        return self.outers[0] if self.is_hidden else self

    def first_in_line(self) -> Any:
        """The task, or the `Demand`, that is next to pass this key's limiter."""
        own = self.queued.entries[0][2] if self.queued.entries else None
        return (self.best if self.covers_inner else None) or own or self.next_job

    def open_at(self) -> float:
        """When its pauses and its service let a task through."""
        if self.is_paused_indefinitely:
            return math.inf
        if not self.controller.has_had_trouble:
            return self.paused_until
        return max(self.paused_until, self.controller.ready_at())

    def follow_limits(self) -> None:
        """Work `limiting` out again, after its own limits or those of an outer key have changed."""
        covering = (each for each in self.path if each is self or each.covers_inner)
        self.limiting = tuple(each for each in covering if not each.limiter.is_unlimited)
        for inner in self.inner:
            inner.follow_limits()

    def waiting_tasks(self) -> Iterator[Any]:
        """The tasks that wait under this key and the keys inside it."""
        yield from self.queued.items()
        yield from self.delayed
        for inner in self.inner:
            yield from inner.waiting_tasks()

    # These apply a step of the `Limiter`'s to every limiter that a task of this key has to pass.

    def admit(self, cost: Cost, now: float) -> Sequence[Start]:
        """Returns the attempt as the controller of each key sees it."""
        for queue in self.limiting:
            queue.limiter.admit(cost, now)
        amount, starts = sum(cost.values()), []
        for queue in self.path:
            queue.next_job = None
            if queue.key is not None:
                starts.append(queue.controller.start(amount, now))
        return starts

    def commit(self, cost: Cost, waiting_since: float, now: float) -> bool:
        """Returns whether any rate was involved. If none was, nothing has changed for the other tasks."""
        has_rates = False
        for queue in self.limiting:
            queue.limiter.commit(cost, waiting_since, now)
            has_rates |= bool(queue.limiter.rates)
        return has_rates

    def withdraw(self, cost: Cost, starts: Sequence[Start]) -> None:
        for queue in self.limiting:
            queue.limiter.withdraw(cost)
        for start in starts:
            start.controller.withdraw(start)

    def release(self, starts: Sequence[Start]) -> None:
        for queue in self.limiting:
            queue.limiter.release()
        for start in starts:
            start.controller.in_flight.discard(start)

    def adjust(self, change: Cost, at: float, now: float) -> None:
        for queue in self.limiting:
            queue.limiter.adjust(change, at, now)
