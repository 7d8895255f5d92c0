"""A Future that builds its means of waiting only when somebody waits.

The core writes `_status`, and then reads `_wakers` and `_listeners`. A waiter adds itself to one of those,
and then reads `_status`. So at least one of the two sees what the other has done, and they need no lock.

This is the one file that knows the insides of `concurrent.futures`. Its `wait()` and `as_completed()` take
each future's `_condition`, read its `_state`, and append to its `_waiters`.
"""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError, _base
from functools import partial
from typing import Any, NoReturn, Protocol, TypeVar

from ..core.task import ASSIGNED, CANCELLED, DONE, FAILED, OPEN, RUNNING, Subscriber, SubscriberOptions, Task
from . import parking
from .monitor import Monitor
from .perform import call_and_log
from .thread import acting_thread

T = TypeVar("T")
Field = TypeVar("Field")

# These are indexed by a subscriber's status.
_STATES = (_base.PENDING, _base.FINISHED, _base.FINISHED, _base.CANCELLED_AND_NOTIFIED)
_WAITER_METHODS = ("", "add_result", "add_exception", "add_cancelled")

# A future creates `_wakers` and `_listeners` on first need, and several threads may do so at once. While
# `_create` runs, these tables map the future to the one value that all of them are to use, which `setdefault`
# picks atomically. The future's `__dict__` cannot serve: Python 3.11 crashes if two threads create it at
# once.
_chosen: dict[str, dict[object, Any]] = {"_wakers": {}, "_listeners": {}}


class Owner(Protocol):
    """What a future needs of its scheduler."""

    monitor: Monitor

    def cancel(self, id_or_future: Any, running_too: bool) -> bool: ...


class _WaitState:
    """One future as `wait()` and `as_completed()` see it.

    Ctrl-C inside `wait()` can leave `lock` taken. So the thread that settles the future never blocks on it:
    if it is taken, its holder tells the waiters instead.
    """

    __slots__ = ("lock", "status", "waiters")

    def __init__(self) -> None:
        self.lock: Any = threading.RLock()
        self.waiters: list[Any] = []
        self.status = OPEN  # the status that the waiters have been told; it changes only under `lock`

    def update(self, future: "TaskFuture[Any]", status: int) -> None:
        """With `lock` held: tell the waiters of the outcome, if there is one and they do not know it."""
        if status and not self.status:
            self.status = status
            for waiter in self.waiters:
                getattr(waiter, _WAITER_METHODS[status])(future)

    def try_to_update(self, future: "TaskFuture[Any]", status: int) -> None:
        if status and not self.status and not self.lock._is_owned() and self.lock.acquire(False):
            try:
                self.update(future, status)
            finally:
                self.lock.release()


class _Condition:
    """What `wait()` locks. Both taking it and releasing it bring the waiters up to date."""

    __slots__ = ("future", "state")

    def __init__(self, future: "TaskFuture[Any]", state: _WaitState) -> None:
        self.future, self.state = future, state

    def acquire(self) -> None:
        if not self.state.lock._is_owned():  # it is, after a Ctrl-C inside `wait()`
            self.state.lock.acquire()
        self.state.update(self.future, self.future._status)

    def release(self, *exc_info: object) -> None:
        self.state.lock.release()
        self.state.try_to_update(self.future, self.future._status)

    __enter__ = acquire
    __exit__ = release


class _Listeners:
    """A future's done callbacks, and what `wait()` and `as_completed()` see of it."""

    __slots__ = ("callbacks", "wait_states")

    def __init__(self) -> None:
        self.callbacks: list[Callable[[Any], object]] = []  # whoever removes a callback calls it
        self.wait_states: list[_WaitState] = []  # only the first counts, if two threads each add one


class TaskFuture(Subscriber, Future[T]):
    """The future that `schedule` returns."""

    __slots__ = ("_scheduler",)
    _wakers: list[Callable[[], object]] | None
    _listeners: _Listeners | None

    def __init__(self, scheduler: Owner, task: Task, options: SubscriberOptions | None) -> None:
        self._scheduler = scheduler
        self._task = task
        self._options = options
        self._status = OPEN
        self._wakers = self._listeners = None
        task.subscriber = self

    def cancel(self) -> bool:
        """Cancel the task if it waits. `Scheduler.cancel` also cancels one that runs."""
        return (not self._status and self._scheduler.cancel(self, False)) or self._status == CANCELLED

    def cancelled(self) -> bool:
        return self._status == CANCELLED

    def running(self) -> bool:
        task = self._task
        return not self._status and (task is None or task.state in (ASSIGNED, RUNNING))

    def done(self) -> bool:
        return self._status != OPEN

    def result(self, timeout: float | None = None) -> T:
        if not self._status:
            self._wait(timeout)
        if self._status == DONE:
            return self._value  # type: ignore[no-any-return]
        try:
            # The traceback starts again from the saved one, or each reader would make it longer.
            raise self._read_error().with_traceback(self._value.traceback)
        finally:
            del self  # the traceback keeps this frame alive, which must not keep the future

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self._status:
            self._wait(timeout)
        return None if self._status == DONE else self._read_error()

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        callback = partial(call_and_log, "a done callback", fn)  # a partial is equal only to itself
        if not self._status:
            callbacks = self._ensure_listeners().callbacks
            callbacks.append(callback)
            if not self._status:
                return
            try:
                callbacks.remove(callback)
            except ValueError:
                return  # the thread that settled the future has taken it
        callback(self)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise InvalidStateError("only its scheduler settles this future")

    set_result = set_exception = set_running_or_notify_cancel = _refuse

    def __repr__(self) -> str:
        state = "running" if self.running() else ("pending", "finished", "failed", "cancelled")[self._status]
        return f"<Future at {id(self):#x} state={state}>"

    def _read_error(self) -> BaseException:
        if self._status == CANCELLED:
            raise CancelledError
        self._value.unlogged_fn = None
        error: BaseException = self._value.error
        return error

    def _create(self, name: str, new: Field) -> Field:
        """Return the field of this name, and first set it to `new` unless some thread has set it."""
        table = _chosen[name]
        try:
            chosen = table.setdefault(self, new)
            if (value := getattr(self, name)) is None:
                setattr(self, name, value := chosen)
            table.pop(self, None)
        except BaseException:  # after Ctrl-C, the table would keep the future alive for ever
            self._create(name, new)
            raise
        return value  # type: ignore[no-any-return]

    def _ensure_listeners(self) -> _Listeners:
        return self._listeners or self._create("_listeners", _Listeners())

    def _wait_state(self) -> _WaitState | None:
        listeners = self._listeners
        return listeners.wait_states[0] if listeners is not None and listeners.wait_states else None

    def _wait(self, timeout: float | None) -> None:
        task = self._task
        if parking.POLLS and timeout is None and task is not None and task.state is ASSIGNED:
            for _ in range(parking.POLLS):  # a quick task ends within these tens of microseconds
                if self._status:
                    return
        latch = parking.new_latch()
        wakers = self._add_waker(latch.release)
        try:
            if self._status:
                return
            if timeout is None and (thread := acting_thread(self._scheduler.monitor)) is not None:
                with thread.lending(self, latch):
                    parking.wait_on(latch)
            else:
                parking.wait_on(latch, timeout)
        finally:
            wakers.remove(latch.release)
        if not self._status:
            raise TimeoutError

    def _add_waker(self, wake: Callable[[], object]) -> list[Callable[[], object]]:
        """Have a function called at the outcome. The caller must then look whether that has come already."""
        wakers = self._create("_wakers", []) if self._wakers is None else self._wakers
        wakers.append(wake)
        return wakers

    # The pool calls these.

    def _wake(self) -> None:
        """Wake the threads that are blocked in `result()`. This never blocks, and may be repeated."""
        for wake in self._wakers.copy() if self._wakers else ():
            try:  # noqa: SIM105 (`suppress` would add a tenth to the time of a round trip)
                wake()
            except RuntimeError:
                pass  # it has opened its latch before

    def _notify_waiters(self) -> None:
        """Tell the calls of `wait()` and `as_completed()`. This runs no user code, and may be repeated."""
        if (state := self._wait_state()) is not None:
            state.try_to_update(self, self._status)

    def _has_waiters(self) -> bool:
        """Whether a call of `wait()` or `as_completed()` is watching this future."""
        return (state := self._wait_state()) is not None and bool(state.waiters)

    def _has_callbacks(self) -> bool:
        return self._listeners is not None and bool(self._listeners.callbacks)

    def _run_callbacks(self) -> None:
        while (listeners := self._listeners) is not None and listeners.callbacks:
            try:
                callback = listeners.callbacks.pop(0)
            except IndexError:
                break  # the thread that added it has just taken it back
            callback(self)

    def _publish(self, status: int, value: object) -> None:
        """Set an outcome outside the lock: a copy of a shared result, or the cancel in a forked child."""
        self._value = value
        self._status = status
        self._task = None

    def _cancel_in_child(self) -> object:
        """In a forked child, become cancelled with nobody waiting. Returns the parent's waiters."""
        self._publish(CANCELLED, None)
        waiters = [self._wakers, self._listeners, *(table.pop(self, None) for table in _chosen.values())]
        self._wakers = self._listeners = None
        return waiters

    # `concurrent.futures` and asyncio read these.

    @property
    def _condition(self) -> _Condition:  # type: ignore[override]
        if not (states := self._ensure_listeners().wait_states):
            states.append(_WaitState())
        return _Condition(self, states[0])

    @property
    def _waiters(self) -> list[Any]:  # type: ignore[override]
        return self._condition.state.waiters

    @property
    def _state(self) -> str:  # type: ignore[override]
        status = self._status if (state := self._wait_state()) is None else state.status
        return _base.RUNNING if not status and self.running() else _STATES[status]

    @property
    def _result(self) -> Any:  # type: ignore[override]
        """From Python 3.15, asyncio reads this and `_exception` in place of calling `result()`."""
        return self._value if self._status == DONE else None

    @property
    def _exception(self) -> BaseException | None:  # type: ignore[override]
        return self._read_error() if self._status == FAILED else None


def wait_until_settled(future: Future[Any]) -> None:
    """Wait as `result()` does, but leave the outcome unread, so that a failure can still be logged."""
    assert isinstance(future, TaskFuture)
    future._wait(None)


def watch(future: Future[Any], wake: Callable[[], object]) -> None:
    """Have a function called when the future settles, or at once if it has. That may happen more than once.

    It may run under the scheduler's lock, so it must not block. A done callback could do the same, but would
    cost the worker another turn at that lock.
    """
    assert isinstance(future, TaskFuture)
    future._add_waker(wake)
    if future._status:
        future._wake()
