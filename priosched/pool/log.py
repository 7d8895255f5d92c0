"""Logging the errors that no caller sees: those of callbacks and hooks, and failures that nobody has read."""

import weakref
from collections.abc import Callable

from ..core.task import Failure
from ..events import task_name
from ..redaction import log_error
from .parking import on_main_thread

_unread: "weakref.WeakValueDictionary[int, LoggedFailure]" = weakref.WeakValueDictionary()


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
