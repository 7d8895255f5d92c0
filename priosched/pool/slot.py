"""`slot`: a `with` block that runs on the caller's thread, under the scheduler's rules.

The scheduler sees an ordinary task, the `Holder`, which does nothing but wait for the block to end.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from .. import checks
from ..errors import SlotTimeout
from ..policy import GRACE
from ..throttle.retry import ServiceCall
from . import parking
from .attempt import CurrentTask, current_task
from .future import watch
from .monitor import Monitor
from .thread import SchedulerThread, acting_thread, calling_thread, innermost_slot, own_thread


class Holder(ServiceCall):
    """The task that holds a slot for a block. It ends with the error that has left the block, if any."""

    __name__ = "slot"
    is_repeatable, abandon_on_interrupt = False, True

    def __init__(self) -> None:
        self.caller = threading.get_ident()
        self.worker: SchedulerThread | None = None  # for as long as it holds the slot
        self.attempt: CurrentTask | None = None
        self.error: Exception | None = None
        self.entered, self._left = parking.new_latch(), parking.new_latch()

    def __call__(self) -> None:
        self.worker, self.attempt = calling_thread(), current_task()
        parking.open_latch(self.entered)
        parking.wait_on(self._left)
        try:
            if self.error is not None:
                raise self.error
        finally:
            self.worker = self.error = None

    def leave(self) -> None:
        self.worker = None
        parking.open_latch(self._left)


@contextmanager
def hold_slot(
    monitor: Monitor, schedule: Callable[[Holder], Future[Any]], timeout: float | None
) -> Iterator[CurrentTask]:
    seconds = None if timeout is None else max(0, checks.number("timeout", timeout))
    holder, future = Holder(), None
    try:
        watch(future := schedule(holder), holder.entered)
        # A task lends its own slot to the block. So does an outer block, but only if it might wait for ever.
        needs_loan = own_thread(monitor) is not None or (seconds is None and not future.running())
        lender = acting_thread(monitor) if needs_loan else None
        with nullcontext() if lender is None else lender.lending(future, holder.entered):
            while not parking.wait_on(holder.entered, seconds):
                if future.cancel():
                    raise SlotTimeout(f"no slot could be had within the timeout of {timeout:g} s")
                seconds = parking.SLICE  # it has a slot, and is about to start
            if holder.attempt is not None:
                yield from _run_block(monitor, holder, holder.attempt, future)
                return
        future.result()  # which raises why the holder has not started
    finally:
        holder.leave()
        if future is not None:
            future.cancel()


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
        watch(future, has_ended := parking.new_latch())
        holder.leave()
        # This wait is bounded, since a finalizer may be running it on a thread that the holder needs.
        if not monitor.is_held_here() and parking.wait_on(has_ended, GRACE) and not future.cancelled():
            future.exception()  # the caller gets the error, so it is not to be logged as unread
