"""Logging an error from a user's code, without leaking a secret and without raising."""

import logging
import traceback
from collections.abc import Iterator

from .redaction import redact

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
    text = "".join(traceback.format_exception_only(error))
    if redact(text) != text:
        return True
    modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(f"{module}.".startswith(_SENSITIVE) for module in (type(error).__module__, *modules))


def _may_be_shown(error: BaseException) -> bool:
    try:
        return not any(map(_is_sensitive, _chain(error)))
    except Exception:  # an error's own `__getattr__` may raise anything, and would do so in the logger too
        return False


def log_error(message: str, error: BaseException) -> None:
    if _may_be_shown(error):
        logger.error("%s", message, exc_info=error)
    else:
        logger.error("%s: %s (details left out, as they may hold a secret)", message, type(error).__name__)
