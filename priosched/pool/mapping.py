"""The iterators that `map` and `map_as_completed` return."""

import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, Generic, TypeVar

from .. import checks
from . import parking
from .future import wait_until_settled, watch
from .pool import Pool

T = TypeVar("T")
Item = TypeVar("Item")
Submit = Callable[[tuple[Any, ...]], Future[T]]  # it schedules one call with these arguments

_LEAST_BUFFER, _BUFFER_PER_SLOT = 1000, 4
_SLOW_READ = 0.01  # seconds


def map_in_order(
    submit: Submit[T], iterables: Iterable[Iterable[Any]], timeout: float | None, buffersize: int | None
) -> Iterator[T]:
    """The first calls are scheduled at once, before anybody iterates, as they are by `Executor.map`."""
    ahead = None if buffersize is None else checks.count("buffersize", buffersize)
    deadline = None if timeout is None else monotonic() + checks.number("timeout", timeout)
    rest = (submit(args) for args in zip(*iterables, strict=False))
    return _results_in_order(deque(itertools.islice(rest, ahead)), rest if ahead else iter(()), deadline)


def _results_in_order(
    window: deque[Future[T]], rest: Iterator[Future[T]], deadline: float | None
) -> Iterator[T]:
    """Yield each future's result, and cancel the remaining futures if iteration ends early.

    `window` holds the futures that are already scheduled. Taking a future from `rest` schedules one more.
    """
    try:
        while window:
            window[0].result(None if deadline is None else deadline - monotonic())
            window.extend(itertools.islice(rest, 1))
            yield window.popleft().result()
    finally:
        for future in reversed(window):
            future.cancel()


def map_as_completed(
    pool: Pool, submit: Submit[T], items: Iterable[Item], buffersize: int | None
) -> Generator[tuple[Item, Future[T]], None, None]:
    if buffersize is None:
        buffersize = max(_LEAST_BUFFER, _BUFFER_PER_SLOT * pool.settings.concurrency)
    return _Window(pool, submit, iter(items), checks.count("buffersize", buffersize)).outcomes()


class _Window(Generic[Item, T]):
    """The items of a `map_as_completed` that have been read and not yet yielded."""

    def __init__(self, pool: Pool, submit: Submit[T], items: Iterator[Item], size: int) -> None:
        self._pool, self._submit, self._size = pool, submit, size
        self._items = enumerate(items)
        # By the item's number. A plain dict takes ever longer to find its first entry as others are removed.
        self._open: OrderedDict[int, tuple[Item, Future[T]]] = OrderedDict()
        self._open_futures: set[Future[T]] = set()
        self._settled: SimpleQueue[int] = SimpleQueue()  # a number may come more than once
        self._has_input_ended = False
        self._error: Exception | None = None  # it is raised last, so that no outcome is lost
        self._unscheduled: list[Item] = []  # the item that could not be scheduled, if that was the error
        self._is_input_slow = False  # whether the latest item took long to read

    def outcomes(self) -> Generator[tuple[Item, Future[T]], None, None]:
        try:
            self._fill()
            while self._open:
                if (number := self._wait_briefly()) in self._open:
                    self._open_futures.remove(self._open[number][1])
                    yield self._open.pop(number)
                self._fill()
            if self._error is not None:
                refused: Future[T] = Future()
                refused.set_exception(self._error)
                yield from ((item, refused) for item in self._unscheduled)
                raise self._error
        finally:
            self._error = None  # its traceback refers to this object
            for _, future in reversed(self._open.values()):
                future.cancel()

    def _fill(self) -> None:
        """Schedule calls until the window is full, or an outcome has to be yielded.

        While outcomes are ready, two items are read for each, so that the window still fills. But if the
        input is slow, the outcomes go first.
        """
        added = 0
        while not self._has_input_ended and len(self._open) < self._size:
            if self._open and (added >= 2 or self._is_input_slow) and not self._settled.empty():
                return
            self._schedule_next()
            added += 1

    def _schedule_next(self) -> None:
        began = monotonic()
        try:
            number, item = next(self._items)
        except Exception as error:
            self._has_input_ended, self._error = True, None if isinstance(error, StopIteration) else error
            return
        try:
            future = self._submit((item,))
        except Exception as error:
            self._has_input_ended, self._error, self._unscheduled = True, error, [item]
            return
        self._open[number] = item, future
        self._open_futures.add(future)
        watch(future, partial(self._settled.put, number))
        self._is_input_slow = monotonic() - began > _SLOW_READ

    def _wait_briefly(self) -> int:
        """Return the number of a settled item, or -1. The wait is brief, so that Ctrl-C always works."""
        if self._settled.empty() and self._pool.is_own_thread():
            # A task that iterates may hold the only slot, and can lend it only by waiting for one call.
            running = self._pool.read(lambda core: core.slots.running_subscribers())
            if self._open_futures.isdisjoint(running) and self._settled.empty():
                _, oldest = next(iter(self._open.values()))
                wait_until_settled(oldest)
        try:
            return self._settled.get(True, parking.SLICE)
        except Empty:
            return -1
