"""Carrying out the core's effects once the lock is released, and logging the errors that no caller sees.

`perform` takes the steps in order of urgency. Each of them may be repeated after Ctrl-C has cut it short.
"""

import weakref
from collections.abc import Callable, MutableSequence
from typing import Any

from ..core.effects import Effects
from ..core.task import DONE, FAILED, Failure
from ..events import Event, task_name
from ..redaction import log_error, logger
from . import parking
from .parking import on_main_thread

_unread: "weakref.WeakValueDictionary[int, LoggedFailure]" = weakref.WeakValueDictionary()
Hook = Callable[[Event], object]


def raise_if_from_signal(error: BaseException) -> None:
    """Raise an error again if it may have come from a signal handler instead of the running code."""
    if on_main_thread() and isinstance(error, (KeyboardInterrupt, SystemExit)):
        raise error


def call_and_log(what: str, callback: Callable[..., object], *args: object) -> None:
    """Run a user's callback, and log what it raises."""
    try:
        callback(*args)
    except BaseException as error:
        raise_if_from_signal(error)
        log_error(f"{what} raised", error)


class LoggedFailure(Failure):
    """A failure that is logged if it is still unread when it is freed, or when the program ends."""

    def __init__(self, error: BaseException, unlogged_fn: object) -> None:
        super().__init__(error, unlogged_fn)
        if unlogged_fn is not None:
            _unread[id(self)] = self

    def log(self) -> None:
        task, self.unlogged_fn = self.unlogged_fn, None
        if task is not None:
            log_error(f"{task_name(task)} failed, and nobody read the error", self.error)

    __del__ = log
    unlogged_fn: object = None  # for a `__del__` after Ctrl-C in `__init__`


def unread_failures() -> list[LoggedFailure]:
    return [failure for ref in _unread.valuerefs() if (failure := ref()) is not None]


class Hooks:
    """One scheduler's hooks. They outlast a fork."""

    def __init__(self) -> None:
        # No inner dict is ever empty or changed, so that they can be read without the lock.
        self.by_event: dict[str, dict[object, Hook]] = {}
        self._deliverers: dict[int, object] = {}  # for each outbox that is being emptied, who is doing it

    def set(self, event: str, token: object, hook: Hook | None) -> object:
        """Under the lock: add a hook, or with None remove it. Returns the old ones, to be dropped later."""
        old = self.by_event.get(event, {})
        new = {other: each for other, each in old.items() if other is not token}
        if hook is not None:
            new[token] = hook
        if new:
            self.by_event[event] = new
        else:
            self.by_event.pop(event, None)
        return old

    def deliver(self, outbox: MutableSequence[Event]) -> None:
        """Give one task's events to the hooks in order, unless another thread is doing so already."""
        me = object()
        while outbox:  # an event may arrive just as the last deliverer leaves
            try:
                if self._deliverers.setdefault(id(outbox), me) is not me:
                    return
                while outbox:
                    event = outbox[0]
                    del outbox[0]
                    for hook in self.by_event.get(event.name, {}).values():
                        call_and_log(f"a hook for {event.name!r}", hook, event)
            finally:
                if self._deliverers.get(id(outbox)) is me:
                    del self._deliverers[id(outbox)]

    def after_fork(self) -> None:
        self._deliverers.clear()


def runs_user_code(effects: Effects) -> bool:
    """Whether carrying out these effects calls user code, other than finalizers."""
    for future in effects.settled:
        if future._has_callbacks():
            return True
    return bool(effects.outboxes or effects.signalled or effects.copies or effects.warnings)


def wake(effects: Effects, waiters_too: bool = True) -> None:
    """Wake the blocked threads. Those in `wait()` or `as_completed()` are left out without `waiters_too`."""
    if waiters_too:
        notify_waiters(effects.settled)
    for handle in effects.signalled:
        handle._signal()
    for wait in effects.deadlocked:
        parking.open_latch(wait.latch)


def notify_waiters(futures: list[Any]) -> None:
    for future in futures:
        future._notify_waiters()


def copy_results(effects: Effects) -> None:
    """Give each caller of a shared task its own copy of the result, and wake it."""
    for future, operation, result in effects.copies:
        if not future.done():
            try:
                future._publish(DONE, operation.share(result))
            except BaseException as error:
                raise_if_from_signal(error)
                future._publish(FAILED, LoggedFailure(error, operation))
        future._wake()
        future._notify_waiters()


def run_hooks_and_callbacks(effects: Effects, hooks: Hooks) -> None:
    """Log the warnings, and run the hooks and the done callbacks."""
    while effects.warnings:
        logger.warning("%s", effects.warnings.pop(0))
    for outbox in effects.outboxes:
        hooks.deliver(outbox)
    for future in effects.settled:
        future._run_callbacks()
    for future, _, _ in effects.copies:
        future._run_callbacks()


def perform(effects: Effects, hooks: Hooks, waiters_too: bool = True) -> None:
    wake(effects, waiters_too)
    for handle in effects.signalled:
        handle._run_callbacks()
    copy_results(effects)
    run_hooks_and_callbacks(effects, hooks)
