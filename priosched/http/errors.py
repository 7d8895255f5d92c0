"""The exceptions of a request, and which of them are worth another attempt."""

import errno
import ssl

import requests
from requests.exceptions import ChunkedEncodingError, ContentDecodingError

from ..errors import Provisional, RetryAfter, TaskTimeout
from ..throttle.retry import ServiceRefusal
from ..throttle.tables import TLS_CUT_OFF
from ..throttle.verdict import TIMED_OUT_HERE, UNKNOWN, Kind, Verdict, causes, judge_connection

_TRANSIENT = (requests.ConnectionError, requests.Timeout, ChunkedEncodingError, ContentDecodingError)
_CONNECTION_FAILED = Verdict(Kind.UNAVAILABLE, reason="connection failed")


class ResponseTooLarge(requests.RequestException):
    """A response's decoded body is larger than the scheduler's `max_bytes`."""


class AttemptTimeout(TaskTimeout, requests.Timeout):
    """A request has passed its `attempt_timeout`."""

    request = response = None


class BadStatus(requests.HTTPError, Provisional):
    """A status that may be retried. Only `Retry.on` and hooks see it: the caller gets the response."""

    result: requests.Response

    def __init__(self, response: requests.Response) -> None:
        requests.HTTPError.__init__(self, f"HTTP {response.status_code}", response=response)
        self.result = response


class Refused(requests.HTTPError, ServiceRefusal):
    """An answer that throttles, and that the caller cannot be given, as a hook or its body failed.

    `seconds` is 0 if the answer does not say how long to wait.
    """

    def __init__(self, response: requests.Response, seconds: float) -> None:
        requests.HTTPError.__init__(self, f"HTTP {response.status_code}", response=response)
        self.seconds = seconds

    def __str__(self) -> str:
        return f"{self.args[0]}, {RetryAfter.__str__(self)}" if self.seconds else str(self.args[0])


class Throttled(Refused, Provisional):
    """An answer that throttles. If no retry follows, the caller gets the response."""

    def __init__(self, response: requests.Response, seconds: float) -> None:
        super().__init__(response, seconds)
        self.result = response


def is_out_of_descriptors(error: BaseException) -> bool:
    numbers = (getattr(cause, "errno", None) for cause in causes(error, implicit_too=True))
    return any(number in (errno.EMFILE, errno.ENFILE) for number in numbers)


def verdict_without_answer(error: BaseException) -> Verdict:
    """What an error says about the host, if the attempt got no response."""
    if not is_transient(error) or is_out_of_descriptors(error):
        return UNKNOWN
    if isinstance(error, AttemptTimeout):
        return TIMED_OUT_HERE
    verdict = judge_connection(error) or UNKNOWN
    return verdict if verdict.kind is Kind.UNAVAILABLE else _CONNECTION_FAILED


def is_transient(error: BaseException) -> bool:
    """Whether an error that is not about the status is retried, when the request's `Retry` has no `on`."""
    if is_out_of_descriptors(error):
        return True
    for cause in causes(error, implicit_too=True):
        if isinstance(cause, ssl.SSLError):
            return type(cause).__name__ in TLS_CUT_OFF
    return isinstance(error, _TRANSIENT) and not isinstance(error, requests.exceptions.SSLError)
