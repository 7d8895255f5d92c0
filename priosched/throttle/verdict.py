"""What a failure says about the service: the one judgement for requests, callables and jobs.

The HTTP status and headers are read from the error of any client library, without importing that library.
"""

import errno
import socket
from collections.abc import Container, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from enum import Enum, auto
from typing import Any, NamedTuple

from ..errors import RetryAfter, TaskTimeout
from .headers import announcement, retry_after

_LONGEST_CHAIN = 20
# boto3's `upload_file` raises this in place of the service's error, but does not say `from`.
_WRAPPERS = ("S3UploadFailedError",)
_UNAVAILABLE_STATUSES = frozenset({502, 503, 504, 520, 521, 522, 523, 524})
_UNREACHABLE = (errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENETDOWN)
# The error codes that botocore's own retry rules take for throttling.
_AWS_THROTTLING = frozenset(
    {
        "BandwidthLimitExceeded",
        "EC2ThrottledException",
        "LimitExceededException",
        "PriorRequestNotComplete",
        "ProvisionedThroughputExceededException",
        "RequestLimitExceeded",
        "RequestThrottled",
        "RequestThrottledException",
        "SlowDown",
        "ThrottledException",
        "Throttling",
        "ThrottlingException",
        "TooManyRequestsException",
        "TransactionInProgressException",
    }
)


class Answer(NamedTuple):
    """What a service said when it refused a call."""

    status: int
    headers: Mapping[str, str]  # with names in lower case
    aws_code: str | None = None


class Kind(Enum):
    """The kinds of failure. An outcome with no verdict is an ordinary answer, such as a 200 or a 404."""

    PERMANENT = auto()  # the service says that another attempt is of no use
    THROTTLED = auto()
    UNAVAILABLE = auto()
    RETRYABLE = auto()
    UNKNOWN = auto()  # the attempt was cut short, and so says nothing about the service


class Verdict(NamedTuple):
    """A kind of failure, with its particulars."""

    kind: Kind
    seconds: float | None = None  # how long the service has asked us to wait
    is_quota_used_up: bool = False  # whether the answer says that it is about the account, and not the call
    is_until_reset: bool = False  # whether `seconds` is the time until a quota is whole again
    may_be_throttling: bool = False  # nginx throttles with a 503 that looks like any other
    is_unresolved: bool = False  # whether the host's name was not found
    may_have_had_effect: bool = False  # whether an unavailable service may have carried the call out
    is_timeout: bool = False  # whether it took the call, and did not answer in time
    reason: str = ""  # for people, such as "429 rate_limit_exceeded"; it quotes no URL, header or body


UNKNOWN = Verdict(Kind.UNKNOWN)


def causes(error: BaseException, implicit_too: bool = False) -> Iterator[BaseException]:
    """The error, and those that it was raised from. With `implicit_too`, also those being handled then."""
    link: BaseException | None = error
    for _ in range(_LONGEST_CHAIN):  # a chain may be a circle
        if link is None:
            return
        yield link
        follows_context = implicit_too or type(link).__name__ in _WRAPPERS
        link = link.__context__ if link.__cause__ is None and follows_context else link.__cause__


def answer_in(error: BaseException) -> Answer | None:
    """The HTTP answer that this error, or one that it was raised from, reports."""
    for cause in causes(error):
        with suppress(Exception):  # it is another library's error, whose fields may be anything
            if (answer := _answer_of(cause)) is not None:
                return answer
    return None


def _answer_of(error: BaseException) -> Answer | None:
    response: Any = getattr(error, "response", None)
    aws_code = None
    if isinstance(response, Mapping):  # botocore
        metadata, aws_code = response.get("ResponseMetadata", {}), response.get("Error", {}).get("Code")
        status, headers = metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders")
    elif hasattr(response, "status_code"):  # requests, httpx, openai and anthropic
        status, headers = response.status_code, getattr(response, "headers", None)
    elif hasattr(error, "headers"):  # urllib, aiohttp and PyGithub
        status, headers = getattr(error, "status", None), error.headers
    else:
        return None
    if not (isinstance(status, int) and 100 <= status < 600):
        return None
    pairs = headers.items() if headers is not None and hasattr(headers, "items") else ()
    return Answer(status, {str(name).lower(): str(value).strip() for name, value in pairs}, aws_code)


def judge(answer: Answer, also_retried: Container[int], wall_time: float) -> Verdict | None:
    """Judge an HTTP answer. `also_retried` is `Retry.statuses`, and `wall_time` the time since the epoch."""
    status, headers = answer.status, answer.headers
    if status < 400 and status not in also_retried:
        return None
    should_retry = str(headers.get("x-should-retry") or headers.get("stripe-should-retry")).strip().lower()
    if should_retry == "false":
        return Verdict(Kind.PERMANENT)
    seconds, quota = retry_after(headers, wall_time), announcement(headers, wall_time)
    is_used_up = quota is not None and not quota.remaining
    if (
        status in (429, 529)
        or (status in (403, 503) and seconds is not None)
        or (status == 403 and is_used_up)
        or answer.aws_code in _AWS_THROTTLING
    ):
        reset_in = quota.reset_in if quota is not None and is_used_up and seconds is None else None
        # A wait of 0 is taken for no advice, or a refused task would be sent again and again at once.
        return Verdict(
            Kind.THROTTLED, seconds or reset_in or None, status == 403 or is_used_up, bool(reset_in)
        )
    if status in _UNAVAILABLE_STATUSES:
        return Verdict(Kind.UNAVAILABLE, seconds, may_be_throttling=status == 503)
    if status in (408, 500) or should_retry == "true" or status in also_retried:
        return Verdict(Kind.RETRYABLE, seconds)
    return None


def judge_error(error: BaseException, also_retried: Container[int], wall_time: float) -> Verdict | None:
    """Judge the error of any client library, by its HTTP answer or by the socket's error beneath it."""
    if isinstance(error, RetryAfter):
        return Verdict(Kind.THROTTLED, error.seconds)
    if (answer := answer_in(error)) is not None:
        return judge(answer, also_retried, wall_time)
    for cause in causes(error, implicit_too=True):
        if isinstance(cause, (TaskTimeout, CancelledError)):
            return UNKNOWN
        if isinstance(cause, (ConnectionError, TimeoutError)) or (
            isinstance(cause, OSError) and cause.errno in _UNREACHABLE
        ):
            return Verdict(Kind.UNAVAILABLE)
        if isinstance(cause, socket.gaierror):
            return Verdict(Kind.UNAVAILABLE, is_unresolved=True)
    return None


def without_effect(verdict: Verdict | None) -> Verdict | None:
    """What is left of a verdict when retries are off. It pauses nothing, and begins or ends no outage."""
    return UNKNOWN if verdict is not None and verdict.kind in (Kind.UNAVAILABLE, Kind.UNKNOWN) else None
