"""The waiting tasks of one key."""

from collections.abc import Hashable
from typing import Any

from ..rules.limiter import Limiter
from .heap import Heap, HeapItem, TaskHeap


class KeyQueue(HeapItem):
    """One key's waiting tasks, with the limiter that they have to pass."""

    __slots__ = ("bypasses_limiter", "delayed", "evicted", "key", "limiter", "listed_in", "queued")

    def __init__(self, key: Hashable, limiter: Limiter) -> None:
        self.key = key
        self.limiter = limiter
        self.queued = TaskHeap()  # the QUEUED tasks, the most urgent first
        self.delayed: dict[Any, None] = {}  # the DELAYED tasks
        self.bypasses_limiter = False  # whether its tasks bypass the limiter: see `ReadyQueue`
        self.evicted = 0  # tasks that still run, but have given up their place in the cap
        self.listed_in: Heap | None = None
        self.entry = None

    @property
    def size(self) -> int:
        return self.queued.count() + len(self.delayed)
