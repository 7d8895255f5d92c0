"""`slot`: a `with` block that runs on the caller's thread, under the scheduler's rules.

The scheduler sees an ordinary task, the `Holder`, which does nothing but wait for the block to end.
"""

import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from types import FrameType
from typing import Any

from .. import checks
from ..core.task import ON_A_THREAD, Task
from ..errors import SlotTimeout
from ..policy import GRACE
from ..throttle.retry import ServiceCall
from . import parking
from .attempt import CurrentTask, current_task
from .future import watch
from .monitor import Monitor
from .thread import SchedulerThread, acting_thread, calling_thread, innermost_slot, own_thread

_SUSPENDABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Holder(ServiceCall):
    """The task that holds a slot for a block. It ends with the error that has left the block, if any."""

    __name__ = "slot"
    is_repeatable, abandon_on_interrupt = False, True

    def __init__(self, frame: FrameType, entered_in: Task | None) -> None:
        """`frame` has the `with` statement, and `entered_in` is the task that runs it, if any."""
        self._thread, self._entered_in = threading.get_ident(), entered_in
        # Keeping the frame itself could keep a dropped generator's variables alive.
        self._generator = id(frame) if frame.f_code.co_flags & _SUSPENDABLE else None
        self.worker: SchedulerThread | None = None  # for as long as it holds the slot
        self.attempt: CurrentTask | None = None
        self.error: Exception | None = None
        self.has_news, self._left = parking.new_latch(), parking.new_latch()

    def is_around_caller(self) -> bool:
        """Whether the calling code runs inside the block, as opposed to beside a suspended generator."""
        if self._generator is None:
            return self._thread == threading.get_ident()
        return any(id(frame) == self._generator for frame, _ in traceback.walk_stack(sys._getframe()))

    def may_never_end(self, is_last_thread: bool) -> bool:
        """Whether the block may be unable to end while the calling thread waits for it."""
        has_outlived_task = self._entered_in is not None and self._entered_in.state not in ON_A_THREAD
        is_orphan = self._generator is not None and (is_last_thread or has_outlived_task)
        return is_orphan or self._thread == threading.get_ident()

    def __call__(self) -> None:
        self.worker, self.attempt = calling_thread(), current_task()
        parking.open_latch(self.has_news)
        parking.wait_on(self._left)
        try:
            if self.error is not None:
                raise self.error
        finally:
            self.error = None

    def leave(self) -> None:
        self.worker = None
        parking.open_latch(self._left)


@contextmanager
def hold_slot(
    monitor: Monitor, schedule: Callable[[Holder], Future[Any]], timeout: float | None
) -> Iterator[CurrentTask]:
    seconds = None if timeout is None else max(0, checks.number("timeout", timeout))
    thread = calling_thread()
    holder, future = Holder(sys._getframe(2), thread.task if thread else None), None
    try:
        watch(future := schedule(holder), holder.has_news.release)
        # A task lends its own slot to the block. So does an outer block, but only if it might wait for ever.
        needs_loan = own_thread(monitor) is not None or (seconds is None and not future.running())
        lender = acting_thread(monitor) if needs_loan else None
        with nullcontext() if lender is None else lender.lending(future, holder.has_news):
            _wait_for_news(holder, future, seconds)
            if holder.attempt is not None:
                yield from _run_block(monitor, holder, holder.attempt, future)
                return
        future.result()  # the holder has ended without starting, and this raises why
    finally:
        holder.leave()
        if future is not None:
            future.cancel()


def _wait_for_news(holder: Holder, future: Future[Any], timeout: float | None) -> None:
    """Wait until the holder has started, has ended, or is part of a deadlock."""
    has_news = parking.wait_on(holder.has_news, timeout)
    while not has_news:
        if future.cancel():
            raise SlotTimeout(f"no slot could be had within the timeout of {timeout:g} s")
        has_news = parking.wait_on(holder.has_news, parking.SLICE)  # it has a slot, and is about to start


def _run_block(
    monitor: Monitor, holder: Holder, attempt: CurrentTask, future: Future[Any]
) -> Iterator[CurrentTask]:
    token = innermost_slot.set(holder)
    try:
        yield attempt
    except Exception as error:
        holder.error = error
        raise
    finally:
        with suppress(ValueError):  # a generator around the block has moved to another context
            innermost_slot.reset(token)
        watch(future, (has_ended := parking.new_latch()).release)
        holder.leave()
        # This wait is bounded, since a finalizer may be running it on a thread that the holder needs.
        if not monitor.is_held_here() and parking.wait_on(has_ended, GRACE) and not future.cancelled():
            future.exception()  # the caller gets the error, so it is not to be logged as unread
