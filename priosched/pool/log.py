"""Where errors go that have no other place: those of callbacks and hooks, and failures nobody read."""

import logging
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator

from ..core.task import Failure
from ..events import task_name
from ..rules.redaction import redact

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


def report(message: str, error: BaseException) -> None:
    if any(map(_is_sensitive, _chain(error))):
        logger.error("%s: %s (details left out, as they may hold a secret)", message, type(error).__name__)
    else:
        logger.error("%s", message, exc_info=error)


def raise_if_signal(error: BaseException) -> None:
    """Let through what may come from a signal handler rather than from the code that was running."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    if on_main_thread and isinstance(error, (KeyboardInterrupt, SystemExit)):
        raise error


def guarded(what: str, callback: Callable[..., object], *args: object) -> None:
    """Run a user's callback, and log what it raises."""
    try:
        callback(*args)
    except BaseException as error:
        raise_if_signal(error)
        report(f"{what} raised", error)


class LoggedFailure(Failure):
    """A failure that is logged if its last future goes, or the program ends, with the error unseen."""

    def __init__(self, error: BaseException, unread_from: object) -> None:
        super().__init__(error, unread_from)
        if unread_from is not None:
            _unread[id(self)] = self

    def log(self) -> None:
        task, self.unread_from = self.unread_from, None
        if task is not None:
            report(f"{task_name(task)} failed, and nobody read the error", self.error)

    __del__ = log
    unread_from: object = None  # for a `__del__` after Ctrl-C in `__init__`


_unread: weakref.WeakValueDictionary[int, LoggedFailure] = weakref.WeakValueDictionary()


def unread_failures() -> list[LoggedFailure]:
    return [failure for ref in _unread.valuerefs() if (failure := ref()) is not None]
