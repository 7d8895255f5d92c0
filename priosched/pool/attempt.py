"""What a running task can know of itself."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING

from .. import checks
from ..policy import Operation
from .log import guarded

if TYPE_CHECKING:
    from .pool import Pool
    from .worker import Worker


class _Local(threading.local):
    pool: Pool | None = None  # the one that this thread belongs to
    worker: Worker | None = None


local = _Local()


class CurrentTask:
    """One attempt of a task, as `current_task()` gives it."""

    __slots__ = ("_callbacks", "_cancelled", "_quiet", "_seen", "attempt", "id", "key")

    def __init__(self, id: Hashable, key: Hashable, attempt: int) -> None:
        self.id = id
        self.key = key
        self.attempt = attempt
        self._cancelled = self._seen = False
        self._callbacks: list[Callable[[], object]] = []
        self._quiet = threading.Lock()  # held until the signal
        self._quiet.acquire()

    @property
    def cancelled(self) -> bool:
        """Whether this attempt has been signalled to stop: by `cancel`, a time limit or Ctrl-C."""
        if self._cancelled:
            self._seen = True
            return True
        return False

    @property
    def saw_cancel(self) -> bool:
        """Whether the task has learned of the signal, and so may have cut its work short.

        It has if `cancelled` was read as true, `sleep` raised, or an `on_cancel` callback was called.
        """
        return self._seen

    def sleep(self, seconds: float) -> None:
        """Sleep, but raise `CancelledError` as soon as this attempt is signalled."""
        seconds = checks.number("seconds", seconds)
        if self._quiet.acquire(timeout=min(max(seconds, 0), threading.TIMEOUT_MAX)):
            self._quiet.release()
        if self.cancelled:
            raise CancelledError

    def on_cancel(self, callback: Callable[[], object]) -> None:
        """Have `callback()` called once, on any thread, as soon as this attempt has been signalled."""
        if not callable(callback):
            raise checks.not_callable("callback", callback)
        self._callbacks.append(callback)
        if self._cancelled:
            self._call_back()

    def _wake(self) -> None:
        if not self._cancelled:
            self._cancelled = True
            self._quiet.release()

    def _call_back(self) -> None:
        while True:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:
                return
            self._seen = True
            guarded("an on_cancel callback", callback)


def current_task() -> CurrentTask | None:
    """The attempt that runs on this thread, or None outside a task."""
    worker = local.worker
    if worker is None or (task := worker.task) is None:
        return None
    if task.extra is None or task.extra.handle is None:
        with worker.pool.lock:
            extra = task.more()
            earlier = task.fn.earlier_attempts if isinstance(task.fn, Operation) else 0
            extra.handle = CurrentTask(extra.id, extra.key, earlier + task.attempt)
            if extra.signalled_at is not None:
                extra.handle._wake()
    handle: CurrentTask = task.more().handle
    return handle
