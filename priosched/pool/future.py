"""A Future that builds its waiting machinery only when somebody waits.

This is the one file that knows the insides of `concurrent.futures`: `wait()` and `as_completed()`
hold each future's `_condition`, read its `_state` and append to its `_waiters`.

The core writes `_status` and then reads `_watched`; a waiter writes `_watched` and then reads `_status`.
So one of the two always sees the other, with no lock between them.
"""

from __future__ import annotations

import threading
from _thread import LockType, RLock, allocate_lock
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError, _base
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from ..core.task import CANCELLED, DONE, FAILED, OPEN, RUNNING, STARTING, Caller, Task, Terms
from .attempt import local
from .log import guarded

if TYPE_CHECKING:
    from .pool import Pool

T = TypeVar("T")

_STATES = (_base.PENDING, _base.FINISHED, _base.FINISHED, _base.CANCELLED_AND_NOTIFIED)
_ANNOUNCEMENTS = ("", "add_result", "add_exception", "add_cancelled")


class Waiters:
    """One future as `wait()` sees it.

    Settling never blocks on `lock`, which Ctrl-C inside `wait()` can leave taken: if it is, its holder
    makes the announcement.
    """

    __slots__ = ("announced", "list", "lock")

    def __init__(self) -> None:
        self.lock: Any = RLock()
        self.list: list[Any] = []
        self.announced = OPEN  # changes only under `lock`


class _Condition:
    """What `wait()` locks. Taking it, and releasing it, bring the future's waiters up to date."""

    __slots__ = ("future", "waiters")

    def __init__(self, future: TaskFuture[Any]) -> None:
        self.future = future
        self.waiters: Waiters = future._seen_by_wait or future._watch("_seen_by_wait", Waiters())

    def acquire(self) -> None:
        if not self.waiters.lock._is_owned():  # it is, after a Ctrl-C inside wait()
            self.waiters.lock.acquire()
        self.future._announce(self.waiters)

    def release(self, *exc_info: object) -> None:
        self.waiters.lock.release()
        self.future._try_to_announce(self.waiters)

    __enter__ = acquire
    __exit__ = release


class TaskFuture(Caller, Future[T]):
    __slots__ = ("_pool",)
    # Each is made on first need, by `_watch`. Whoever takes a callback from its list calls it.
    _sleepers: list[LockType] | None = None  # threads in result()
    _callbacks: list[Callable[[Any], object]] | None = None
    _seen_by_wait: Waiters | None = None

    def __init__(self, pool: Pool, task: Task, terms: Terms | None) -> None:
        self._pool = pool
        self._task = task
        self._terms = terms
        self._status = OPEN
        self._watched = False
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
        callback = partial(guarded, "a done callback", fn)  # equal to no other
        if not self._status:
            callbacks = self._watch("_callbacks", [])
            callbacks.append(callback)
            if not self._status:
                return
            try:
                callbacks.remove(callback)
            except ValueError:
                return  # the settler has it
        callback(self)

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

    def _watch(self, name: str, new: Any) -> Any:
        """The one that this future has, which is `new` unless another thread was first."""
        self._watched = True
        return self.__dict__.setdefault(name, new)

    def _wait(self, timeout: float | None) -> None:
        if timeout is None and local.pool is self._pool:
            (local.worker or self._pool.courier).help(self)
        sleepers = self._watch("_sleepers", [])
        gate = allocate_lock()
        gate.acquire()
        sleepers.append(gate)
        if not self._status:
            gate.acquire(True, -1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX))
        if not self._status:
            sleepers.remove(gate)
            raise TimeoutError

    def _wake(self) -> None:
        """Wake whoever waits for this settled future. It runs no user code, and may be repeated."""
        if self._seen_by_wait is not None:
            self._try_to_announce(self._seen_by_wait)
        for gate in self._sleepers.copy() if self._sleepers else ():
            try:  # noqa: SIM105 (suppress is too slow for a round trip)
                gate.release()
            except RuntimeError:
                pass  # a repeat

    def _try_to_announce(self, waiters: Waiters) -> None:
        lock = waiters.lock
        if self._status and not waiters.announced and not lock._is_owned() and lock.acquire(False):
            try:
                self._announce(waiters)
            finally:
                lock.release()

    def _announce(self, waiters: Waiters) -> None:
        status = self._status
        if status and not waiters.announced:
            waiters.announced = status
            for waiter in waiters.list:
                getattr(waiter, _ANNOUNCEMENTS[status])(self)

    def _call_back(self) -> None:
        while self._callbacks:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:
                break  # its adder took it back just now
            callback(self)

    def _disown(self) -> object:
        """In a forked child: read as cancelled, with nobody waiting. Returns those who did."""
        self._publish(CANCELLED, None)
        return [vars(self).pop(name, None) for name in ("_sleepers", "_callbacks", "_seen_by_wait")]

    def _publish(self, status: int, value: object) -> None:
        """Set an outcome that the core has decided, or will never see."""
        self._value = value
        self._status = status
        self._task = None

    @property
    def _condition(self) -> _Condition:  # type: ignore[override]
        return _Condition(self)

    @property
    def _waiters(self) -> list[Any]:  # type: ignore[override]
        return self._condition.waiters.list

    @property
    def _state(self) -> str:  # type: ignore[override]
        status = self._status if self._seen_by_wait is None else self._seen_by_wait.announced
        return _base.RUNNING if not status and self.running() else _STATES[status]

    @property
    def _result(self) -> Any:  # type: ignore[override]
        """From Python 3.15, asyncio reads this and `_exception` in place of calling `result()`."""
        return self._value if self._status == DONE else None

    @property
    def _exception(self) -> BaseException | None:  # type: ignore[override]
        return self._error() if self._status == FAILED else None
