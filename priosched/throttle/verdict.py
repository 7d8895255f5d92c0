"""What a failure says about the service: the one judgement for requests, callables and jobs.

The status, headers and body are read from the error of any client library, without importing that library.
`tables.py` says where to look, and what each status and error code means.
"""

import errno
import json
import socket
from collections.abc import Container, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from enum import Enum, auto
from typing import Any, NamedTuple

from ..errors import RetryAfter, TaskTimeout
from . import tables
from .headers import announcement, retry_after

_LONGEST_CHAIN = 20
_MOST_OF_BODY = 8192  # bytes or characters
_UNREACHABLE = (errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENETDOWN)


class Answer(NamedTuple):
    """What a service said when it refused a call."""

    status: int
    headers: Mapping[str, str]  # with names in lower case
    code: str = ""  # the error code, if a client library has found one
    body: object = None  # bytes, text or parsed JSON; anything else means that it was not loaded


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
# For a function that has passed its `attempt_timeout`.
TIMED_OUT_HERE = Verdict(Kind.UNAVAILABLE, may_have_had_effect=True, is_timeout=True, reason="timed out")


def causes(error: BaseException, implicit_too: bool = False) -> Iterator[BaseException]:
    """The error, and those that it was raised from. With `implicit_too`, also those being handled then."""
    link: BaseException | None = error
    for _ in range(_LONGEST_CHAIN):  # a chain may be a circle
        if link is None:
            return
        yield link
        if link.__cause__ is not None:
            link = link.__cause__
        elif isinstance(inner := vars(link).get(tables.CAUSE_FIELD), BaseException):
            link = inner
        else:
            link = link.__context__ if implicit_too or type(link).__name__ in tables.WRAPPERS else None


def answer_in(error: BaseException) -> Answer | None:
    """The HTTP answer that this error, or one that it was raised from, reports.

    One with headers is preferred, because an error that wraps another often copies only its status.
    """
    answers = []
    for cause in causes(error):
        with suppress(Exception):  # it is another library's error, whose fields may be anything
            if (answer := _answer_of(cause)) is not None:
                answers.append(answer)
    return max(answers, key=lambda each: bool(each.headers), default=None)


def _answer_of(error: BaseException) -> Answer | None:
    status_fields: tuple[str, ...] = tables.STATUS_FIELDS
    if any(hasattr(error, name) for name in tables.HTTP_CLIENT_FIELDS):
        status_fields += tables.AMBIGUOUS_STATUS_FIELDS
    status = next((each for each in _values(error, status_fields) if isinstance(each, int)), 0)
    if not 100 <= status < 600:
        return None
    given: Any = next((each for each in _values(error, tables.HEADER_FIELDS) if hasattr(each, "items")), {})
    headers = {str(name).lower(): str(value).strip() for name, value in given.items()}
    code = next((each for each in _values(error, tables.CODE_FIELDS) if isinstance(each, str)), "")
    answer = Answer(int(status), headers, code, _loaded_body(error))
    if status == 200:
        code = _known_code(answer, _start_of(answer.body))
        return answer._replace(status=tables.STREAM_ERRORS.get(code, 200), code=code)
    return answer


def _values(error: BaseException, paths: Iterable[str]) -> Iterator[Any]:
    """The value at each dotted path of attributes, keys and positions, or None where there is none."""
    for path in paths:
        value: Any = error
        for name in filter(None, path.split(".")):
            if name.isdigit():
                value = value[int(name)] if int(name) < len(value) else None
            else:
                value = getattr(value, name, value.get(name) if isinstance(value, Mapping) else None)
        yield value


def _loaded_body(error: BaseException) -> object:
    """Only an object's own `__dict__` is read, because a property might read the body from the network."""
    for path in tables.BODY_FIELDS:
        owner_path, _, name = path.rpartition(".")
        [owner] = _values(error, [owner_path])
        if body := getattr(owner, "__dict__", {}).get(name):
            return body
    return None


def _start_of(body: object) -> str:
    if isinstance(body, bytes):
        return body[:_MOST_OF_BODY].decode(errors="replace")
    if isinstance(body, (dict, list)):
        with suppress(Exception):  # another library may have put anything into it
            body = json.dumps(body, default=str)
    return body[:_MOST_OF_BODY] if isinstance(body, str) else ""


def _known_code(answer: Answer, text: str) -> str:
    """The code from our tables that the answer has, or "". `text` is the start of its body."""
    found = {answer.code, *tables.CODE_IN_BODY.findall(text)}
    for phrase, statuses, code in tables.PHRASES:
        if answer.status in statuses and (phrase in text or phrase in answer.code):
            found.add(code)
    return next((code for code in tables.KNOWN_CODES if code in found), "")


def _wait_in(text: str) -> float | None:
    return next((float(match[1]) for each in tables.WAITS_IN_BODY if (match := each.search(text))), None)


def judge(answer: Answer, also_retried: Container[int], wall_time: float) -> Verdict | None:
    """Judge an HTTP answer. `also_retried` is `Retry.statuses`, and `wall_time` the time since the epoch."""
    status, headers = answer.status, answer.headers
    if status < 400 and status not in also_retried:
        return None
    text = _start_of(answer.body) if status in tables.STATUSES_WITH_MEANINGFUL_BODY else ""
    code = _known_code(answer, text)
    reason = f"{status} {code}".strip()
    should_retry = str(headers.get("x-should-retry") or headers.get("stripe-should-retry")).strip().lower()
    if should_retry == "false" or code in tables.PERMANENT_CODES:
        return Verdict(Kind.PERMANENT, reason=reason)
    seconds, quota = retry_after(headers, wall_time), announcement(headers, wall_time, with_tokens=True)
    is_used_up = quota is not None and not quota.remaining
    if (
        status in tables.THROTTLING_STATUSES
        or (status in (403, 503) and seconds is not None)
        or (status == 403 and is_used_up)
        or code in tables.THROTTLING_CODES
    ):
        seconds = _wait_in(text) if seconds is None else seconds
        reset_in = quota.reset_in if quota is not None and is_used_up and seconds is None else None
        # A wait of 0 is taken for no advice, or a refused task would be sent again and again at once.
        seconds = seconds or reset_in or tables.DEFAULT_WAITS.get(code)
        is_used_up |= code in tables.DEFAULT_WAITS or (status == 403 and code in tables.THROTTLING_CODES)
        return Verdict(Kind.THROTTLED, seconds, is_used_up, is_until_reset=bool(reset_in), reason=reason)
    if status in tables.UNAVAILABLE_STATUSES:
        return Verdict(
            Kind.UNAVAILABLE,
            seconds,
            may_be_throttling=status in tables.OVERLOAD_STATUSES,
            may_have_had_effect=status in tables.STATUSES_WITH_EFFECT,
            is_timeout=status in tables.TIMEOUT_STATUSES,
            reason=reason,
        )
    if status == 408 or code in tables.RETRYABLE_CODES or should_retry == "true" or status in also_retried:
        return Verdict(Kind.RETRYABLE, seconds, reason=reason)
    return None


def judge_error(error: BaseException, also_retried: Container[int], wall_time: float) -> Verdict | None:
    """Judge the error of any client library, by its HTTP answer or by the socket's error beneath it."""
    if isinstance(error, RetryAfter):
        return Verdict(Kind.THROTTLED, error.seconds, reason="RetryAfter")
    if (answer := answer_in(error)) is None:
        return judge_connection(error)
    may_be_made_up = answer.status in tables.MADE_UP_STATUSES and not answer.headers
    if may_be_made_up and (verdict := judge_connection(error)) is not None:
        return verdict
    return judge(answer, also_retried, wall_time)


def judge_connection(error: BaseException) -> Verdict | None:
    """Judge a call that got no answer. The outermost error that is known decides.

    A library's `ConnectTimeout` thus counts before the socket's `TimeoutError`, which a read raises too.
    """
    for cause in causes(error, implicit_too=True):
        if isinstance(cause, (TaskTimeout, CancelledError)):
            return UNKNOWN
        if isinstance(cause, OSError) and cause.errno in _UNREACHABLE:
            return Verdict(Kind.UNAVAILABLE, reason="host unreachable")
        for failure in tables.CONNECTION_FAILURES:
            if _fits(cause, failure):
                return Verdict(
                    Kind.UNAVAILABLE,
                    is_unresolved=isinstance(cause, socket.gaierror),
                    may_have_had_effect=failure.may_have_been_sent,
                    is_timeout=failure.is_timeout,
                    reason=failure.reason,
                )
    return None


def _fits(error: BaseException, failure: tables.ConnectionFailure) -> bool:
    if isinstance(failure.error, str):
        return type(error).__name__ == failure.error and (not failure.text or failure.text in str(error))
    return isinstance(error, failure.error)


def without_effect(verdict: Verdict | None) -> Verdict | None:
    """What is left of a verdict when retries are off. It pauses nothing, and begins or ends no outage."""
    return UNKNOWN if verdict is not None and verdict.kind in (Kind.UNAVAILABLE, Kind.UNKNOWN) else None
