"""The iterators that `map` and `map_as_completed` return."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from time import monotonic
from typing import Any, TypeVar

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
    pool: Pool, submit: Callable[[tuple[Any, ...]], Future[T]], items: Iterable[Item], buffersize: int | None
) -> Generator[tuple[Item, Future[T]], None, None]:
    if buffersize is None:
        buffersize = max(_LEAST_BUFFER, _BUFFER_PER_SLOT * pool.concurrency)
    calls = ((item, submit((item,))) for item in items)
    return _as_completed(pool, calls, checks.count("buffersize", buffersize))


def _as_completed(
    pool: Pool, calls: Iterator[tuple[Item, Future[T]]], buffersize: int
) -> Generator[tuple[Item, Future[T]], None, None]:
    """Taking a pair from `calls` schedules one more task."""
    window: dict[int, tuple[Item, Future[T]]] = {}  # by the number of the call
    numbered, settled, has_more, error = enumerate(calls), SettledQueue(), True, None
    is_slow = False  # whether the latest item took long to read
    try:
        while has_more or window:
            # While outcomes are ready, two items are read for each, which fills the window. But if the input
            # is slow, the outcomes go first.
            added = 0
            while (
                has_more and len(window) < buffersize and (settled.is_empty() or (added < 2 and not is_slow))
            ):
                began = monotonic()
                try:
                    number, pair = next(numbered)
                except StopIteration:
                    has_more = False
                except Exception as caught:  # the outcomes of the work that has begun must not be lost
                    has_more, error = False, caught
                else:
                    window[number], added, is_slow = pair, added + 1, monotonic() - began > _SLOW_READ
                    settled.watch(pair[1], number)
            if not window:
                break
            # A task that iterates may hold the only slot. It can lend that only by waiting for one call.
            is_task_waiting = settled.is_empty() and pool.is_own_thread()
            if is_task_waiting and not any(
                future.running() or future.done() for _, future in window.values()
            ):
                wait_until_settled(next(iter(window.values()))[1])
            if (latest := settled.take()) is not None and latest in window:
                yield window.pop(latest)
        if error is not None:
            raise error
    finally:
        for _, future in reversed(window.values()):
            future.cancel()
