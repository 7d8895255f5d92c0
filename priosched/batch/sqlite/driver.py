"""What stands between a store and a scheduler: jobs fed to the one, and outcomes recorded in the other."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from functools import partial
from typing import Any

from ...events import Event
from ...scheduler import Scheduler
from ..plan import OnProgress, tell
from ..rows import DONE, FAILED, Row, decode, decode_key
from ..values import StoreError
from .feeder import Feeder
from .store import Records

_LARGEST_SHARE = 500  # more gives a key nothing, and the garbage collector more to do


class _Guard:
    """Stops the batch at any fault of our own. Raised, it would pass for a job's, or be only logged."""

    def __init__(self, stop: Callable[[StoreError], None]) -> None:
        self.stop = stop

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        fault = (
            error if isinstance(error, StoreError) else StoreError(f"the batch could not go on: {error!r}")
        )
        fault.__cause__ = error.__cause__ if fault is error else error
        self.stop(fault)
        return True


class Driver(ABC):
    window = 10_000  # about how many jobs the scheduler sees at once

    def __init__(
        self, records: Records, sched: Scheduler, total: int, on_progress: OnProgress | None
    ) -> None:
        self.records, self.sched, self.total, self.on_progress = records, sched, total, on_progress
        self.completed, self.keys, self.last_start = records.counts()
        self.failed = 0
        self.stopped = False
        self.fault: StoreError | None = None
        self.guard = _Guard(self.stop)
        self._counting = threading.Lock()
        self._in_window: dict[Hashable, Row] = {}
        self._beside: set[Hashable] = set()
        if total > self.window:
            sched.on("retry", self._retrying)

    @abstractmethod
    def schedule(self, number: int, row: Row) -> Future[Any]:
        """Schedule a job, with its id as the task's."""

    @abstractmethod
    def settled(self, number: int, row: Row, future: Future[Any]) -> None:
        """Record what is not yet recorded of a job that was not cancelled."""

    @abstractmethod
    def at_once(self, key: Hashable) -> int:
        """How many of a key's jobs can start together."""

    def run(self, rank: float | None = None) -> None:
        """Run the jobs of one tier, or of all."""

        def share(key: str) -> int:
            if self.total <= self.window:
                return self.total
            return max(4 * self.at_once(decode_key(key)), min(self.window // self.keys, _LARGEST_SHARE))

        ranks = (-math.inf, math.inf) if rank is None else (rank, rank)
        self._feeder = Feeder(self.records, ranks, 2 * self.window, share, self._submit)
        self.sched.pause()  # so that the first picks see the whole window
        with self.guard:
            self._feeder.feed()
        self.sched.resume()
        self.sched.join()
        if self.fault is not None:
            raise self.fault

    def _submit(self, number: int, row: Row) -> None:
        self._in_window[decode(row.id)] = row
        try:
            future = self.schedule(number, row)
        except RuntimeError:
            self.stopped = True
        else:
            future.add_done_callback(partial(self._settled, number, row))

    def _retrying(self, event: Event) -> None:
        """A job in backoff gives its place in the window to the next, unless very many have."""
        with self.guard:
            if len(self._beside) < self.window and (row := self._in_window.pop(event.id, None)):
                self._beside.add(event.id)
                self._feeder.feed(row)

    def _settled(self, number: int, row: Row, future: Future[Any]) -> None:
        if future.cancelled():
            self.stopped = True
            return
        with self.guard:
            self.settled(number, row, future)
            self._beside.discard(id := decode(row.id))
            if self._in_window.pop(id, None) and not self.stopped:
                self._feeder.feed(row)

    def count(self, state: int) -> None:
        with self._counting:
            self.completed += state == DONE
            self.failed += state >= FAILED
            tell(self.on_progress, self.total, self.completed, self.failed)

    def stop(self, fault: StoreError | None = None) -> None:
        """Start no more jobs."""
        self.stopped, self.fault = True, self.fault or fault
        self.sched.shutdown(wait=False, cancel_futures=True)
