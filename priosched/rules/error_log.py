"""Logging an error from a user's code, without leaking a secret and without raising."""

import traceback
from collections.abc import Iterator

from ..redaction import logger, redact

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
    modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(f"{module}.".startswith(_SENSITIVE) for module in (type(error).__module__, *modules))


def _texts_of(error: BaseException) -> list[str] | None:
    """The text of each error in the chain, or None if nothing of them may be shown."""
    try:
        chain = list(_chain(error))
        is_sensitive = any(map(_is_sensitive, chain))
        return None if is_sensitive else ["".join(traceback.format_exception_only(each)) for each in chain]
    except Exception:  # an error's own `__getattr__` may raise anything, and would do so in the logger too
        return None


def log_error(message: str, error: BaseException) -> None:
    if (texts := _texts_of(error)) is None:
        logger.error("%s: %s (details left out, as they may hold a secret)", message, type(error).__name__)
    elif any(redact(text) != text for text in texts):  # the logger redacts a message, but not its `exc_info`
        stack = traceback.extract_tb(error.__traceback__)
        frames = [(each.filename, each.lineno or 0, each.name, "") for each in stack]
        logger.error("%s\n%s%s", message, "".join(traceback.format_list(frames)), texts[0].rstrip())
    else:
        logger.error("%s", message, exc_info=error)
