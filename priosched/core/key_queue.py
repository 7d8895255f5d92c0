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
        "best",
        "bypasses_limiter",
        "controller",
        "covers_inner",
        "delayed",
        "evicted",
        "has_warned_of_limit",
        "inner",
        "inner_size",
        "is_paused_indefinitely",
        "key",
        "limiter",
        "next_job",
        "outers",
        "paused_until",
        "queued",
        "ready_inner",
        "right_of_way",
        "wakeup",
    )

    def __init__(self, key: Hashable, limiter: Limiter, outers: "tuple[KeyQueue, ...]" = ()) -> None:
        self.key = key
        self.limiter = limiter
        self.bypasses_limiter = False  # whether its tasks bypass the limiter: see `ReadyQueue`
        self.covers_inner = True  # whether the tasks of inner keys have to pass the limiter too

        self.queued = TaskHeap()  # its own QUEUED tasks, the most urgent first
        self.delayed: dict[Any, None] = {}  # its own DELAYED tasks
        self.evicted = 0  # tasks that still run, but have given up their place in the cap

        self.outers = outers  # the keys that it is inside, the outermost last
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
        return max(self.paused_until, self.controller.ready_at())

    def path(self) -> "tuple[KeyQueue, ...]":
        return (self, *self.outers)

    def limiting(self) -> "list[KeyQueue]":
        """The keys whose limiters this key's own tasks have to pass."""
        return [self, *(outer for outer in self.outers if outer.covers_inner)] if self.outers else [self]

    def waiting_tasks(self) -> Iterator[Any]:
        """The tasks that wait under this key and the keys inside it."""
        yield from self.queued.items()
        yield from self.delayed
        for inner in self.inner:
            yield from inner.waiting_tasks()

    # These apply a step of the `Limiter`'s to every limiter that a task of this key has to pass.

    def admit(self, cost: Cost, now: float) -> Sequence[Start]:
        """Returns the attempt as the controller of each key sees it."""
        for queue in self.limiting():
            queue.limiter.admit(cost, now)
            queue.next_job = None
        amount = sum(cost.values())
        return [queue.controller.start(amount, now) for queue in self.path() if queue.key is not None]

    def commit(self, cost: Cost, waiting_since: float, now: float) -> bool:
        """Returns whether any rate was involved. If none was, nothing has changed for the other tasks."""
        has_rates = False
        for queue in self.limiting():
            queue.limiter.commit(cost, waiting_since, now)
            has_rates |= bool(queue.limiter.rates)
        return has_rates

    def withdraw(self, cost: Cost, starts: Sequence[Start]) -> None:
        for queue in self.limiting():
            queue.limiter.withdraw(cost)
        for queue, start in zip(self.path(), starts, strict=False):
            queue.controller.withdraw(start)

    def release(self, starts: Sequence[Start]) -> None:
        for queue in self.limiting():
            queue.limiter.release()
        self.count_in_flight(starts, False)

    def count_in_flight(self, starts: Sequence[Start], is_in_flight: bool) -> None:
        """Say whether an attempt counts towards the learned concurrency."""
        for queue, start in zip(self.path(), starts, strict=False):
            in_flight = queue.controller.in_flight
            (in_flight.add if is_in_flight else in_flight.discard)(start)

    def adjust(self, change: Cost, at: float, now: float) -> None:
        for queue in self.limiting():
            queue.limiter.adjust(change, at, now)
