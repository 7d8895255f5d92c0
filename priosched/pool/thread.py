"""The base class of a scheduler's threads, and how they are started."""

import sys
import threading
from _thread import LockType
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import Context, ContextVar
from functools import cache, partial
from typing import Any

from . import parking
from .monitor import AfterUnlock, Monitor

innermost_slot: ContextVar[Any] = ContextVar("slot", default=None)  # its `Holder`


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

    task: Any = None  # the one that it runs, if it is a worker

    def __init__(self, monitor: Monitor, name: str) -> None:
        self.monitor: Monitor | None = monitor  # None in a forked child, where it belongs to no scheduler
        self.name = name
        self._thread: threading.Thread | None = None

    def start(self, is_wanted: Callable[[], bool]) -> None:
        """Raises RuntimeError if the system has no thread to give."""
        # It starts in an empty context, since some builds would pass on that of the starting thread.
        base: Any = threading.Thread
        self._thread = _thread_class(base)(
            None, Context().run, self.name, (self._main, is_wanted), daemon=True
        )
        handling = sys.exception()
        try:
            self._thread.start()
        except RuntimeError as error:
            if error.__context__ is not handling and error.__context__ is not None:
                raise error.__context__ from None  # Ctrl-C has come inside `start`, and broken its cleanup
            raise

    def join(self) -> None:
        if self._thread is not None:
            parking.join(self._thread)

    def _main(self, is_wanted: Callable[[], bool]) -> None:
        attributes = vars(threading.current_thread())
        attributes["priosched_role"] = self
        try:
            if is_wanted():
                self.serve()
        finally:
            del attributes["priosched_role"]  # which would otherwise be a reference cycle

    def serve(self) -> None:
        raise NotImplementedError

    def forget(self, refusal: RuntimeError | None, now: float) -> None:
        """Under the lock: this thread is not going to run. Ctrl-C may cause this to be called twice."""
        raise NotImplementedError

    def may_run_callbacks(self) -> bool:
        """Under the lock: whether the scheduler counts this thread as busy, so that `join` waits for it."""
        return False

    def attempt_handle(self) -> Any:
        """The `CurrentTask` of the attempt that runs on this thread, if one does."""
        return None

    def change_account(self, even_if_held: bool) -> bool:
        return True

    def lending(self, future: Any, latch: LockType) -> AbstractContextManager[object]:
        """Within this block, the thread waits on `latch` for a future of its own scheduler."""
        return nullcontext()

    def exit_when_idle(self) -> None:
        """Another scheduler could not start a single thread, so end this one when it can be spared."""


class Starter:
    """Starts a scheduler's threads, after the lock is released.

    Starting a thread means waiting for it. Under the lock, that would deadlock if a finalizer ran on the new
    thread and called the scheduler. So a transaction only asks for a thread, and counts it as running from
    then on. If the system refuses it, or Ctrl-C comes before it has begun, its owner is told to `forget` it.
    """

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self.requested: list[SchedulerThread] = []  # by the transaction that is under way
        self._expected: dict[SchedulerThread, bool] = {}  # those that have not begun

    def request(self, thread: SchedulerThread) -> None:
        self._expected[thread] = True
        self.requested.append(thread)

    def take_requested(self, then: AfterUnlock | None) -> AfterUnlock:
        """Return a function that starts the threads, and then runs `then`."""
        threads, self.requested = self.requested, []
        self._monitor.starting.add(threading.get_ident())
        return partial(self._start, threads, then)

    def _start(self, threads: list[SchedulerThread], then: AfterUnlock | None) -> None:
        for thread in filter(self._expected.__contains__, threads):
            try:
                thread.start(partial(self._monitor.read_locked, partial(self._stop_expecting, thread)))
            except RuntimeError as error:
                self._monitor.transact(partial(self._on_refusal, thread), error)
        self._monitor.starting.discard(threading.get_ident())
        if then is not None:
            then()

    def _stop_expecting(self, thread: SchedulerThread) -> bool:
        """Returns whether the thread was still expected."""
        return self._expected.pop(thread, False)

    def _on_refusal(self, thread: SchedulerThread, error: RuntimeError, now: float) -> None:
        if thread in self._expected:
            thread.forget(error, now)
            self._stop_expecting(thread)

    def forget_expected(self, now: float) -> None:
        """Give up on the threads that have not begun. One that begins after all ends at once."""
        self._monitor.starting.discard(threading.get_ident())
        for thread in list(self._expected):
            thread.forget(None, now)
            self._stop_expecting(thread)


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


def acting_thread(monitor: Monitor) -> SchedulerThread | None:
    """The thread whose slot the caller is using: inside `slot` that of its holder, and otherwise its own."""
    holder = innermost_slot.get()
    worker: SchedulerThread | None = holder and holder.worker
    if worker is not None and worker.monitor is monitor and holder.is_around_caller():
        return worker
    return own_thread(monitor)
