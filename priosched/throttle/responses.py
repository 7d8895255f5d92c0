"""Whether a request may be sent again, and what follows when a task returns a response that has failed."""

import re
import time
from collections.abc import Container
from contextlib import suppress
from typing import Any

from ..errors import Provisional
from .verdict import Kind, Verdict, causes, judge_error

READ_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})
_IDEMPOTENT_METHODS = READ_METHODS | {"PUT", "DELETE"}
_RESPONSE_CLASS = re.compile(r"(requests|httpx\d*)(\.\w+)*\.Response")
# A body of these types is made from values, and not read from a file.
_REPEATABLE_BODY = re.compile(r"application/(([\w.-]+\+)?json|x-www-form-urlencoded)", re.IGNORECASE)
_MOST_CLASSES = 1000

# The classes that `is_response` has said no to, by their ids. Looking here first is quicker than any call.
NO_RESPONSES: dict[int, type] = {}


def was_refused(status: int, verdict: Verdict | None) -> bool:
    """Whether an answer shows that the request was not carried out.

    A 503 does not, as it may come from a proxy whose server has carried the request out.
    """
    return verdict is not None and (status == 401 or (verdict.kind is Kind.THROTTLED and status != 503))


def is_idempotent(request: Any) -> bool:
    """Whether carrying a request out twice does no harm. It is a request of `requests` or of httpx."""
    return request.method in _IDEMPOTENT_METHODS or "Idempotency-Key" in request.headers


def is_response(value: object) -> bool:
    """Whether this is a response of `requests` or of httpx."""
    kind = type(value)
    if any(_RESPONSE_CLASS.fullmatch(f"{each.__module__}.{each.__name__}") for each in kind.__mro__):
        return True
    if len(NO_RESPONSES) < _MOST_CLASSES:
        NO_RESPONSES[id(kind)] = kind
    return False


class FailedResponse(Provisional):
    """It stands for a response that a task has returned. Only the scheduler and its hooks see this error."""

    def __init__(self, response: Any, also_retried: Container[int]) -> None:
        self.result = self.response = response
        self.args = (f"HTTP {response.status_code}",)
        self.verdict = judge_error(self, also_retried, time.time())

    def may_send_again(self) -> bool:
        """The function would begin again with the first request, so that is the one that counts."""
        response = self.response
        try:
            first, last = (response.history or [response])[0].request, response.request
            # A redirect that has changed the method shows that the first request was carried out.
            is_undone = first.method == last.method and was_refused(response.status_code, self.verdict)
        except (AttributeError, RuntimeError):  # a mock's response may have no request
            return False
        return (is_undone or is_idempotent(first)) and not _is_upload(first)


def _is_upload(request: Any) -> bool:
    """Whether a request's body may have been read from a file, which would be empty the second time."""
    # It is `body` for requests. httpx has `_content`, unless the body is a stream.
    body = vars(request).get("body", vars(request).get("_content", request))
    is_from_values = _REPEATABLE_BODY.match(str(request.headers.get("Content-Type")))
    return bool(body) and not (is_from_values and isinstance(body, (str, bytes)))


def has_uploaded(error: BaseException) -> bool:
    """Whether an error, or one that it was raised from, is about a request that has such a body."""
    for cause in causes(error):
        with suppress(Exception):  # most errors have no request
            failed: Any = cause
            history = getattr(getattr(failed, "response", None), "history", None)
            return _is_upload((history[0] if history else getattr(failed, "result", failed)).request)
    return False
