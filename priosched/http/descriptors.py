"""The process's file descriptors, shared between running transfers and idle connections.

A transfer reserves what it needs before it starts. Idle connections may use what is left, and are closed
when a transfer needs the room, when the server closes them, or when they have been idle for long.
"""

import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from time import monotonic
from typing import Any

PER_REQUEST = 2  # the socket, and while it connects the duplicate of it that an abort uses
PER_DOWNLOAD = 3  # the same, and the file
IDLE_SECONDS = 30.0
MOST_IDLE = 4096
_SWEEP_SECONDS = 1.0
_MEASURE_SECONDS = 0.2
_LEFT_FOR_THE_PROGRAM = 24  # at least; an eighth of the free descriptors if that is more

# A hook may wait for a request of its own, which must not in turn wait for the hook's descriptors. That
# request inherits this variable, which names the reservation under which the hook runs.
_outer_reservation: ContextVar[object] = ContextVar("outer_reservation", default=None)


def _free_descriptors() -> int:
    limit = -1 if sys.platform == "win32" else os.sysconf("SC_OPEN_MAX")
    if limit < 0:  # there is no limit
        return sys.maxsize
    try:
        return limit - len(os.listdir("/dev/fd"))
    except FileNotFoundError:
        return limit
    except OSError:  # not even one is free
        return 0


class DescriptorBudget:
    """Counts the descriptors that all request schedulers of this process hold."""

    def __init__(self) -> None:
        self.capacity = sys.maxsize
        self._measured_at = -math.inf
        self.reset()

    def reset(self) -> None:
        """Start with nothing reserved, idle or locked, as a forked child must."""
        self._lock = threading.RLock()
        self._released = threading.Condition(self._lock)
        self._reserved = 0
        self._reservations: dict[object, Callable[[], int]] = {}  # the `count_open` of each
        # When each connection became idle, oldest first. Whoever removes one from here owns it.
        self._idle: dict[Any, float] = {}
        self._sweeping = False
        self._wake_sweeper = threading.Event()

    def measure(self) -> None:
        """Set the capacity from the process's limit and from what the rest of the program has open."""
        # Transfers go on opening and closing descriptors while the free ones are counted. So theirs are
        # counted before and after, and the smaller number is used.
        ours_before = self._count_open()
        free = _free_descriptors() + min(ours_before, self._count_open())
        self.capacity = max(PER_DOWNLOAD, free - max(_LEFT_FOR_THE_PROGRAM, free // 8))
        self._measured_at = monotonic()

    def _count_open(self) -> int:
        return len(self._idle) + sum(count_open() for count_open in self._reservations.copy().values())

    def note_shortage(self) -> None:
        """The system has refused a descriptor, so the rest of the program must have opened more."""
        self.close_oldest(keep=0)
        self.measure()

    @contextmanager
    def reserve(
        self, count: int, count_open: Callable[[], int], raise_if_aborted: Callable[[], None]
    ) -> Iterator[None]:
        """Hold `count` descriptors for a transfer. This waits while other transfers hold too many.

        `count_open` returns how many descriptors the transfer has open just then. Any thread may call it.
        """
        reservation, outer = object(), _outer_reservation.get()
        with self._lock:
            while self._reserved + count > self.capacity and outer not in self._reservations:
                raise_if_aborted()
                self._released.wait(0.05)
                if monotonic() > self._measured_at + _MEASURE_SECONDS:  # the program may have closed some
                    self.measure()
            self._reserved += count
            self._reservations[reservation] = count_open
        token = _outer_reservation.set(reservation)
        try:
            self.close_oldest(keep=self.capacity - self._reserved)
            yield
        finally:
            _outer_reservation.reset(token)
            with self._lock:
                self._reserved -= count
                self._reservations.pop(reservation, None)
                self._released.notify()

    def add_idle(self, connection: Any) -> None:
        self._idle[connection] = monotonic()
        self.close_oldest(keep=min(MOST_IDLE, self.capacity // 2))
        with self._lock:
            if not self._sweeping:
                with suppress(RuntimeError):  # with no thread to spare, only the bounds on their number apply
                    threading.Thread(target=self._sweep, name="priosched-connections", daemon=True).start()
                    self._sweeping = True

    def take_idle(self, connection: Any) -> bool:
        """Take a connection back for use. False if it has been closed meanwhile."""
        return self._idle.pop(connection, None) is not None

    def close_idle(self, connection: Any) -> None:
        if self.take_idle(connection):
            connection.close()
            if not self._idle:
                self._wake_sweeper.set()

    def close_oldest(self, keep: int) -> None:
        if (excess := len(self._idle) - max(keep, 0)) > 0:
            for connection in list(self._idle)[:excess]:
                self.close_idle(connection)

    def _sweep(self) -> None:
        while True:
            self._wake_sweeper.wait(_SWEEP_SECONDS)
            self._wake_sweeper.clear()
            self._close_stale()
            with self._lock:
                if not self._idle:
                    self._sweeping = False
                    return

    def _close_stale(self) -> None:
        for connection, since in self._idle.copy().items():
            is_stale = monotonic() - since > IDLE_SECONDS or not connection.is_reusable()
            # A connection that a worker has used meanwhile looks stale, because its answer was waiting.
            if is_stale and self._idle.get(connection) == since:
                self.close_idle(connection)


budget = DescriptorBudget()


def downloads_that_fit(to_be_opened: int) -> int:
    """How many downloads can run at once, if the caller first opens `to_be_opened` more descriptors."""
    budget.measure()
    return max(1, (budget.capacity - to_be_opened) // PER_DOWNLOAD)
