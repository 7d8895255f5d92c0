"""Group commit: threads share a write, since a sync costs the same for one result as for many."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

_MAX_GROUP_SIZE = 160  # SQLite before 3.32 allows 999 values in a statement


class _Waiter(Generic[T]):
    """A thread that waits for its item to be written."""

    __slots__ = ("item", "latch", "saved")

    def __init__(self, item: T) -> None:
        self.item, self.saved, self.latch = item, False, threading.Lock()
        self.latch.acquire()


class GroupCommit(Generic[T]):
    """The first thread to arrive writes every waiter's item. Then it wakes them, and the next writer."""

    def __init__(self, write: Callable[[list[T]], object]) -> None:
        self._write = write
        self._waiting: list[_Waiter[T]] = []
        self._lock = threading.Lock()

    def save(self, item: T) -> None:
        """Return once `item` is written. If the write fails, this raises and the next waiter retries."""
        me = _Waiter(item)
        with self._lock:
            self._waiting.append(me)
            first = self._waiting[0] is me
        if not first:
            me.latch.acquire()
            if me.saved:
                return
        written = [me]
        try:
            group = self._waiting[:_MAX_GROUP_SIZE]
            self._write([waiter.item for waiter in group])
            written = group
        finally:
            with self._lock:
                del self._waiting[: len(written)]
                next_writer = self._waiting[:1]
            for waiter in written:
                waiter.saved = True
            for waiter in next_writer + written[1:]:
                waiter.latch.release()
