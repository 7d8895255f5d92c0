"""Commits that are shared between threads, since a sync costs the same for one result as for many."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

_MOST_AT_ONCE = 200


class _Waiter(Generic[T]):
    __slots__ = ("gate", "item", "saved")

    def __init__(self, item: T) -> None:
        self.item, self.saved, self.gate = item, False, threading.Lock()
        self.gate.acquire()


class SharedCommits(Generic[T]):
    """The first in the line writes for all who are in it, and then wakes them and whoever is first next."""

    def __init__(self, write: Callable[[list[T]], object]) -> None:
        self._write = write
        self._line: list[_Waiter[T]] = []
        self._lock = threading.Lock()

    def save(self, item: T) -> None:
        """Return once `item` is written. If a write fails, each of the others tries for itself."""
        me = _Waiter(item)
        with self._lock:
            self._line.append(me)
            first = self._line[0] is me
        if not first:
            me.gate.acquire()
            if me.saved:
                return
        served = [me]
        try:
            group = self._line[:_MOST_AT_ONCE]
            self._write([waiter.item for waiter in group])
            served = group
        finally:
            with self._lock:
                del self._line[: len(served)]
                following = self._line[:1]
            for waiter in served:
                waiter.saved = True
            for waiter in following + served[1:]:
                waiter.gate.release()
