"""Blocking one thread until another wakes it, in a way that Ctrl-C can interrupt on every platform.

On Windows, a wait for a lock is not interrupted by a signal. Elsewhere, a signal that comes just as the wait
begins is missed. So the main thread, which is the one that handles signals, only ever waits in short slices.
"""

import math
import sys
import threading
import time
from _thread import LockType
from contextlib import suppress

SLICE = 0.1  # seconds
# How often to look at something that is about to happen, before going to sleep. That takes some tens of
# microseconds, which is less than a sleep. With a GIL it would only hold up the thread that is to make it
# happen.
POLLS = 0 if getattr(sys, "_is_gil_enabled", lambda: True)() else 600


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def next_slice(seconds_left: float) -> float:
    """How long the calling thread may block in one go."""
    return min(seconds_left, SLICE if on_main_thread() else threading.TIMEOUT_MAX / 2)


def new_latch() -> LockType:
    """A one-time signal, which costs much less than a `threading.Event`."""
    latch = threading.Lock()
    latch.acquire()
    return latch


def open_latch(latch: LockType) -> None:
    """Wake the thread that waits on a latch. It does no harm to call this twice."""
    with suppress(RuntimeError):
        latch.release()


def wait_on(latch: LockType, timeout: float | None = None) -> bool:
    """Wait until the latch is opened. False if `timeout` passed first."""
    if timeout is None and latch.acquire(True, SLICE):  # most waits are short, and need no clock
        return True
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    while not latch.acquire(True, next_slice(max(deadline - time.monotonic(), 0))):
        if time.monotonic() >= deadline:
            return False
    return True


def join(thread: threading.Thread) -> None:
    while thread.is_alive():
        thread.join(next_slice(math.inf))
