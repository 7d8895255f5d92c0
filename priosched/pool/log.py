"""Logging the errors that no caller sees: those of callbacks and hooks, and failures that nobody has read."""

import logging
import traceback
import weakref
from collections.abc import Callable, Iterator

from ..core.task import Failure
from ..events import task_name
from ..rules.redaction import redact
from .parking import on_main_thread

logger = logging.getLogger("priosched")

# An error that came through these may quote a URL or a header, and so a secret.
_SENSITIVE = ("requests.", "urllib3.", "http.", "urllib.", "priosched.http.")


def _chain(error: BaseException) -> Iterator[BaseException]:
    seen, errors = set(), [error]
    while errors:
        error = errors.pop()
        if id(error) not in seen:
            seen.add(id(error))
            yield error
            errors += [link for link in (error.__cause__, error.__context__) if link is not None]
            errors += error.exceptions if isinstance(error, BaseExceptionGroup) else ()


def _is_sensitive(error: BaseException) -> bool:
    text = "".join(traceback.format_exception_only(error)[-1:])
    if redact(text) != text:
        return True
    modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(f"{module}.".startswith(_SENSITIVE) for module in (type(error).__module__, *modules))


def log_error(message: str, error: BaseException) -> None:
    if any(map(_is_sensitive, _chain(error))):
        logger.error("%s: %s (details left out, as they may hold a secret)", message, type(error).__name__)
    else:
        logger.error("%s", message, exc_info=error)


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


_unread: weakref.WeakValueDictionary[int, LoggedFailure] = weakref.WeakValueDictionary()


def unread_failures() -> list[LoggedFailure]:
    return [failure for ref in _unread.valuerefs() if (failure := ref()) is not None]
