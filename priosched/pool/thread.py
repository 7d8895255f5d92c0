"""The base class of a scheduler's threads."""

import threading
from _thread import LockType
from contextvars import Context
from functools import cache
from typing import Any

from ..core.task import Subscriber
from . import parking
from .monitor import Monitor


@cache
def _thread_class(base: Any) -> type[threading.Thread]:
    """This is made on first use, because gevent's `patch_all()` may replace `threading.Thread` until then."""

    class Thread(base):  # type: ignore[misc]
        """A daemon to the interpreter, so that an abandoned task cannot keep the process alive.

        To the code that it runs it says that it is none. Threads that a task starts inherit that, and so are
        not killed at exit.
        """

        @property
        def daemon(self) -> bool:
            return threading.current_thread() is not self or not hasattr(self, "priosched_role")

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
        self._thread.start()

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

    def give_way(self) -> None:
        """Another scheduler could not start a single thread, so end this one when it can be spared."""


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
