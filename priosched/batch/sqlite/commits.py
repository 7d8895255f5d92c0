"""Group commit: threads share a write, since a sync costs the same for one result as for many."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

_MOST_AT_ONCE = 200


class _Waiter(Generic[T]):
    """A thread that waits for its item to be written."""

    __slots__ = ("item", "latch", "saved")

    def __init__(self, item: T) -> None:
        self.item, self.saved, self.latch = item, False, threading.Lock()
        self.latch.acquire()


class GroupCommit(Generic[T]):
    """The first thread to arrive writes the items of all who wait. It then wakes them, and the next writer."""

    def __init__(self, write: Callable[[list[T]], object]) -> None:
        self._write = write
        self._waiting: list[_Waiter[T]] = []
        self._lock = threading.Lock()

    def save(self, item: T) -> None:
        """Return once `item` is written. If a write fails, each of the others tries for itself."""
        me = _Waiter(item)
        with self._lock:
            self._waiting.append(me)
            first = self._waiting[0] is me
        if not first:
            me.latch.acquire()
            if me.saved:
                return
        served = [me]
        try:
            group = self._waiting[:_MOST_AT_ONCE]
            self._write([waiter.item for waiter in group])
            served = group
        finally:
            with self._lock:
                del self._waiting[: len(served)]
                following = self._waiting[:1]
            for waiter in served:
                waiter.saved = True
            for waiter in following + served[1:]:
                waiter.latch.release()
