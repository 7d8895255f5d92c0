"""The iterators that `map` and `map_as_completed` return."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from time import monotonic
from typing import Any, Generic, TypeVar

from .. import checks
from .future import SettledQueue, wait_until_settled
from .pool import Pool

T = TypeVar("T")
Item = TypeVar("Item")

_LEAST_BUFFER, _BUFFER_PER_SLOT = 1000, 4
_SLOW_READ = 0.01  # seconds


def map_in_order(
    submit: Callable[[tuple[Any, ...]], Future[T]],
    iterables: Iterable[Iterable[Any]],
    timeout: float | None,
    buffersize: int | None,
) -> Iterator[T]:
    """The first calls are scheduled at once, before anybody iterates, as they are by `Executor.map`."""
    ahead = None if buffersize is None else checks.count("buffersize", buffersize)
    deadline = None if timeout is None else monotonic() + checks.number("timeout", timeout)
    calls = (submit(args) for args in zip(*iterables, strict=False))
    return _results_in_order(deque(itertools.islice(calls, ahead)), _Input(calls), deadline)


class _Input(Generic[T]):
    """Reads an iterator, and holds its exception back so that the work that has begun is not lost."""

    def __init__(self, values: Iterator[T]) -> None:
        self._values = values
        self._error: Exception | None = None
        self.has_ended = False

    def read(self) -> T | None:
        """The next value, or None if the iterator has ended or raised."""
        try:
            return next(self._values)
        except StopIteration:
            pass
        except Exception as error:
            self._error = error
        self.has_ended = True
        return None

    def raise_if_failed(self) -> None:
        if self._error is not None:
            raise self._error


def _results_in_order(
    window: deque[Future[T]], rest: _Input[Future[T]], deadline: float | None
) -> Iterator[T]:
    """Yield each future's result, and cancel the remaining futures if iteration ends early.

    `window` holds the futures that are already scheduled. Reading a future from `rest` schedules one more.
    """
    try:
        while window:
            window[0].result(None if deadline is None else deadline - monotonic())
            if not rest.has_ended and (added := rest.read()) is not None:
                window.append(added)
            yield window.popleft().result()
        rest.raise_if_failed()
    finally:
        for future in reversed(window):
            future.cancel()


def map_as_completed(
    pool: Pool, submit: Callable[[tuple[Any, ...]], Future[T]], items: Iterable[Item], buffersize: int | None
) -> Generator[tuple[Item, Future[T]], None, None]:
    if buffersize is None:
        buffersize = max(_LEAST_BUFFER, _BUFFER_PER_SLOT * pool.concurrency)
    calls = ((item, submit((item,))) for item in items)
    return _Window(pool, _Input(calls), checks.count("buffersize", buffersize)).outcomes()


class _Window(Generic[Item, T]):
    """The calls of a `map_as_completed` that have been scheduled and not yet yielded.

    Reading a pair from `calls` schedules one more.
    """

    def __init__(self, pool: Pool, calls: _Input[tuple[Item, Future[T]]], size: int) -> None:
        self._pool, self._calls, self._size = pool, calls, size
        self._numbers = itertools.count()
        self._open: dict[int, tuple[Item, Future[T]]] = {}  # by the number of the call
        self._settled = SettledQueue()
        self._is_input_slow = False  # whether the latest item took long to read

    def outcomes(self) -> Generator[tuple[Item, Future[T]], None, None]:
        try:
            self._fill()
            while self._open:
                if self._settled.is_empty() and self._pool.is_own_thread():
                    self._lend_slot_if_stuck()
                if (number := self._settled.take()) is not None and number in self._open:
                    yield self._open.pop(number)
                self._fill()
            self._calls.raise_if_failed()
        finally:
            for _, future in reversed(self._open.values()):
                future.cancel()

    def _fill(self) -> None:
        """Schedule calls until the window is full, or an outcome has to be yielded.

        While outcomes are ready, two items are read for each, so that the window still fills. But if the
        input is slow, the outcomes go first.
        """
        added = 0
        while not self._calls.has_ended and len(self._open) < self._size:
            if self._open and (added >= 2 or self._is_input_slow) and not self._settled.is_empty():
                return
            began = monotonic()
            if (call := self._calls.read()) is not None:
                self._is_input_slow = monotonic() - began > _SLOW_READ
                self._open[number := next(self._numbers)] = call
                self._settled.watch(call[1], number)
                added += 1

    def _lend_slot_if_stuck(self) -> None:
        """A task that iterates may hold the only slot, and can lend it only by waiting for one call."""
        if not any(future.running() or future.done() for _, future in self._open.values()):
            _, oldest = next(iter(self._open.values()))
            wait_until_settled(oldest)
