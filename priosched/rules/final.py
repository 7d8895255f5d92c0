"""How a batch knows that a request scheduler has already made all the attempts that a request should get.

Without this, the two layers of retries would multiply, and a POST could be sent twice.
"""

from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any

from .http_errors import causes

_MARK = "_priosched_final"
_watcher: ContextVar["LatestRequest | None"] = ContextVar("latest_request", default=None)


def mark_final(outcome: object) -> None:
    """Note on an error or a response that the scheduler is not going to retry it."""
    vars(outcome)[_MARK] = True


def is_final_failure(error: BaseException) -> bool:
    """Whether an error has that mark, has a response that has, or was raised while handling such an error."""
    links = [
        link
        for cause in causes(error, implicit_too=True)
        for link in (cause, getattr(cause, "response", None))
    ]
    return any(getattr(link, _MARK, False) is True for link in links)


class LatestRequest:
    """The latest request that one attempt of a job has scheduled.

    An error need not point to the response that caused it: `response.json()` fails on an error page with no
    word of the status. So an error that follows a failed request is put down to that request.
    """

    def __init__(self) -> None:
        self._future: Future[Any] | None = None

    def watch(self) -> None:
        """Begin an attempt, in the calling context."""
        self._future = None
        _watcher.set(self)

    def has_failed(self) -> bool:
        future = self._future
        if future is None or not future.done() or future.cancelled():
            return False
        if (error := future.exception()) is not None:
            return is_final_failure(error)
        return bool(future.result().status_code >= 500 or future.result().status_code in (408, 429))

    @staticmethod
    def note(future: Future[Any]) -> None:
        """Tell whoever watches the calling context of a new request."""
        if (watcher := _watcher.get()) is not None:
            watcher._future = future
