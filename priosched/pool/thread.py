"""The base class of a scheduler's threads."""

import gc
import sys
import threading
from _thread import LockType
from contextvars import Context
from functools import cache
from typing import Any

from ..core.task import Subscriber
from . import parking
from .monitor import Monitor


class _CollectorPause:
    """Garbage collection is off while any scheduler's thread is starting."""

    def __init__(self) -> None:
        self.starting: dict[SchedulerThread, None] = {}
        self.must_resume = False  # it stays False if the program itself has turned collection off


_pause = _CollectorPause()


@cache
def _thread_class(base: Any) -> type[threading.Thread]:
    """This is made on first use, because gevent's `patch_all()` may replace `threading.Thread` until then."""

    class Thread(base):  # type: ignore[misc]
        """A daemon to the interpreter, so that an abandoned task cannot keep the process alive.

        But `daemon` reads as False on the thread itself, so the threads that a task starts are not daemons.
        """

        @property
        def daemon(self) -> bool:
            return not hasattr(self, "priosched_role") or threading.current_thread() is not self

    return Thread


class SchedulerThread:
    """A thread that belongs to one scheduler. Code that runs on it finds it with `calling_thread`."""

    def __init__(self, monitor: Monitor, name: str) -> None:
        self.monitor: Monitor | None = monitor  # None in a forked child, where it belongs to no scheduler
        self.name = name

    def start(self) -> None:
        """Raises RuntimeError if the system has no thread to give."""
        # It starts in an empty context, since some builds would pass on that of the starting thread.
        base: Any = threading.Thread
        self._thread = _thread_class(base)(None, Context().run, self.name, (self._main,), daemon=True)
        # The caller holds the scheduler's lock and waits for the thread to start. A finalizer that ran on the
        # new thread meanwhile and called the scheduler would deadlock, so garbage collection is off for that
        # moment.
        handling = sys.exception()
        try:
            _pause.starting[self] = None
            if gc.isenabled():
                _pause.must_resume = True
                gc.disable()
            self._thread.start()
        except RuntimeError as error:
            if error.__context__ is not handling and error.__context__ is not None:
                raise error.__context__ from None  # Ctrl-C has come inside `start`, and broken its cleanup
            raise
        finally:
            # Ctrl-C can strike at any call, so none is made before the last line.
            if self in _pause.starting:
                del _pause.starting[self]
            if _pause.must_resume and not _pause.starting:
                _pause.must_resume = False
                gc.enable()

    def join(self) -> None:
        parking.join(self._thread)

    def _main(self) -> None:
        attributes = vars(threading.current_thread())
        attributes["priosched_role"] = self
        try:
            self.serve()
        finally:
            del attributes["priosched_role"]  # which would otherwise be a reference cycle

    def serve(self) -> None:
        raise NotImplementedError

    def may_run_callbacks(self) -> bool:
        """Under the lock: whether the scheduler counts this thread as busy, so that `join` waits for it."""
        return False

    def attempt_handle(self) -> Any:
        """The `CurrentTask` of the attempt that runs on this thread, if one does."""
        return None

    def wait_for(self, future: Subscriber, latch: LockType) -> None:
        """Wait for a future of the thread's own scheduler, which opens `latch` when it settles."""
        parking.wait_on(latch)

    def exit_when_idle(self) -> None:
        """Another scheduler could not start a single thread, so end this one when it can be spared."""


def resume_collector_in_child() -> None:
    """In a forked child, the threads that were starting in the parent never finish doing so."""
    _pause.starting.clear()
    if _pause.must_resume:
        _pause.must_resume = False
        gc.enable()


def calling_thread() -> SchedulerThread | None:
    """The calling thread, if it belongs to any scheduler.

    This does not use a `threading.local`, because one that is made before gevent's `patch_all()` is shared by
    all greenlets.
    """
    return getattr(threading.current_thread(), "priosched_role", None)


def own_thread(monitor: Monitor) -> SchedulerThread | None:
    """The calling thread, if it belongs to the scheduler that has this monitor."""
    thread = calling_thread()
    return thread if thread is not None and thread.monitor is monitor else None
