"""One key: its waiting tasks, its limiter, its pauses, and its place among the keys."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from ..keys import NO_KEY
from ..limits.cost import Cost, Demand
from ..limits.limiter import LONG_AGO, Limiter
from ..throttle.controller import Controller
from ..throttle.retry import Account
from ..throttle.rounds import Start
from .heap import Deadline, Heap, HeapItem, TaskHeap
from .siblings import RightOfWay


class KeyQueue(HeapItem):
    """A node of the `KeyTree`. Its `entry` is its listing in the heap of the key that it is inside."""

    __slots__ = (
        "active",
        "best",
        "controller",
        "covers_inner",
        "delayed",
        "has_warned_of_limit",
        "inner",
        "inner_size",
        "is_bypassed",
        "is_paused_indefinitely",
        "key",
        "limiter",
        "limiting",
        "next_job",
        "outers",
        "path",
        "paused_until",
        "queued",
        "ready_inner",
        "right_of_way",
        "wakeup",
    )

    def __init__(self, key: Hashable, limiter: Limiter, outers: "tuple[KeyQueue, ...]" = ()) -> None:
        self.key = key
        self.limiter = limiter
        self.is_bypassed = False  # whether its own tasks bypass the tree: see `ReadyQueue`
        self.covers_inner = True  # whether the tasks of inner keys have to pass the limiter too

        self.queued = TaskHeap()  # its own QUEUED tasks, the most urgent first
        self.delayed: dict[Any, None] = {}  # its own DELAYED tasks
        self.active = 0  # its own tasks that are assigned, on a thread, or asking a store for permits

        self.outers = outers  # the keys that it is inside, the outermost last
        self.path = (self, *outers)
        self.limiting: tuple[KeyQueue, ...] = ()  # the keys whose limits its own tasks have to pass
        self.inner: dict[KeyQueue, None] = {}  # the keys that are directly inside it
        self.ready_inner = Heap()  # those of them that have a task which may start, as far as they decide
        self.inner_size = 0  # how many tasks wait under the keys inside it
        self.best: Any = None  # the task that is next to pass this key, whether or not it may yet
        self.next_job: Demand | None = None  # that a batch keeps in its store, since this key has to wait
        self.has_warned_of_limit = False
        self.entry = None
        self.wakeup: Deadline | None = None

        self.is_paused_indefinitely = False
        self.paused_until = LONG_AGO  # by `pause`
        self.controller = Controller(is_mixed=key is NO_KEY)
        self.right_of_way: RightOfWay | None = None  # of one of the keys inside it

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
