"""A Future that builds its waiting machinery only when somebody waits.

This is the one file that knows the insides of `concurrent.futures`: `wait()` and `as_completed()`
hold each future's `_condition`, read its `_state` and append to its `_waiters`.

The core writes `_status` and then reads `_watch`; a waiter writes `_watch` and then reads `_status`.
So one of the two always sees the other, with no lock between them.
"""

from __future__ import annotations

import threading
from _thread import LockType, RLock, allocate_lock
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError, _base
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from ..core.task import CANCELLED, DONE, FAILED, OPEN, RUNNING, STARTING, Caller, Task, Terms
from .attempt import local
from .log import guarded

if TYPE_CHECKING:
    from .pool import Pool

T = TypeVar("T")

_STATES = (_base.PENDING, _base.FINISHED, _base.FINISHED, _base.CANCELLED_AND_NOTIFIED)
_ANNOUNCEMENTS = ("", "add_result", "add_exception", "add_cancelled")


class Watch:
    """Who waits for one future."""

    __slots__ = ("announced", "callbacks", "lock", "sleepers", "waiters")

    def __init__(self) -> None:
        self.sleepers: list[LockType] = []  # threads in result()
        self.callbacks: list[Callable[[Any], object]] = []
        self.lock = RLock()
        self.waiters: list[Any] | None = None  # those of wait(), once it has come
        self.announced = OPEN  # the status that wait() sees, which changes only under `lock`


class _Condition:
    """What `wait()` locks. Taking it brings the future's waiters up to date."""

    __slots__ = ("future", "watch")

    def __init__(self, future: TaskFuture[Any]) -> None:
        self.future = future
        self.watch = future._watched()

    def acquire(self) -> None:
        watch = self.watch
        if watch.waiters is None:
            with watch.lock:
                watch.waiters = watch.waiters or []
        watch.lock.acquire()
        self.future._announce(watch)

    def release(self, *exc_info: object) -> None:
        self.watch.lock.release()

    __enter__ = acquire
    __exit__ = release


class TaskFuture(Caller, Future[T]):
    __slots__ = ("_pool",)
    _watch: Watch | None

    def __init__(self, pool: Pool, task: Task, terms: Terms | None) -> None:
        self._pool = pool
        self._task = task
        self._terms = terms
        self._status = OPEN
        task.caller = self

    def cancel(self) -> bool:
        """Cancel the task if it waits. `Scheduler.cancel` also takes one that runs."""
        return (not self._status and self._pool.cancel(self, False)) or self._status == CANCELLED

    def cancelled(self) -> bool:
        return self._status == CANCELLED

    def running(self) -> bool:
        task = self._task
        return not self._status and (task is None or task.state in (STARTING, RUNNING))

    def done(self) -> bool:
        return self._status != OPEN

    def result(self, timeout: float | None = None) -> T:
        if not self._status:
            self._wait(timeout)
        if self._status == DONE:
            return self._value  # type: ignore[no-any-return]
        try:
            # From the saved traceback, or each reader would make it longer.
            raise self._error().with_traceback(self._value.traceback)
        finally:
            del self  # the traceback keeps this frame, which must not keep the future

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self._status:
            self._wait(timeout)
        return None if self._status == DONE else self._error()

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        if not self._status:
            watch = self._watched()
            with watch.lock:
                watch.callbacks.append(fn)
                if not self._status:
                    return
                if not watch.callbacks:
                    return  # a signal handler has settled the future, and called it
                watch.callbacks.pop()
        guarded("a done callback", fn, self)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise InvalidStateError("only its scheduler settles this future")

    set_result = set_exception = set_running_or_notify_cancel = _refuse

    def __repr__(self) -> str:
        state = "running" if self.running() else ("pending", "finished", "failed", "cancelled")[self._status]
        return f"<Future at {id(self):#x} state={state}>"

    def _error(self) -> BaseException:
        if self._status == CANCELLED:
            raise CancelledError
        self._value.unread_from = None
        error: BaseException = self._value.error
        return error

    def _watched(self) -> Watch:
        watch: Watch = self._watch or self.__dict__.setdefault("_watch", Watch())
        return watch

    def _wait(self, timeout: float | None) -> None:
        worker = local.worker
        if timeout is None and worker is not None and worker.pool is self._pool:
            worker.help(self)
        sleepers = self._watched().sleepers
        gate = allocate_lock()
        gate.acquire()
        sleepers.append(gate)
        if not self._status:
            gate.acquire(True, -1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX))
        if not self._status:
            try:
                sleepers.remove(gate)
            except ValueError:
                return  # it was settled just now
            raise TimeoutError

    def _wake(self) -> None:
        """Wake whoever waits for this settled future. It runs no user code, and may be repeated."""
        watch = self._watch
        if watch is None:
            return
        if watch.waiters is not None:
            with watch.lock:
                self._announce(watch)
        while watch.sleepers:
            try:
                watch.sleepers.pop().release()
            except IndexError:
                break  # the last one timed out just now

    def _announce(self, watch: Watch) -> None:
        status = self._status
        if status and not watch.announced:
            watch.announced = status
            for waiter in watch.waiters or ():
                getattr(waiter, _ANNOUNCEMENTS[status])(self)

    def _call_back(self) -> None:
        watch = self._watch
        if watch is None or not watch.callbacks:
            return
        with watch.lock:
            callbacks, watch.callbacks = watch.callbacks[::-1], []
        try:
            while callbacks:
                guarded("a done callback", callbacks.pop(), self)
        finally:
            watch.callbacks = callbacks[::-1]  # what Ctrl-C left, for the callback thread

    def _publish(self, status: int, value: object) -> None:
        """Set an outcome that the core has decided, or will never see."""
        self._value = value
        self._status = status
        self._task = None

    @property
    def _condition(self) -> _Condition:  # type: ignore[override]
        return _Condition(self)

    @property
    def _waiters(self) -> list[Any] | None:  # type: ignore[override]
        return self._watched().waiters

    @property
    def _state(self) -> str:  # type: ignore[override]
        watch = self._watch
        status = self._status if watch is None or watch.waiters is None else watch.announced
        return _base.RUNNING if not status and self.running() else _STATES[status]

    @property
    def _exception(self) -> BaseException | None:  # type: ignore[override]
        return self._error() if self._status == FAILED else None
