"""What a service's headers say about when to come back, and how much of its quota remains.

The names of the headers must be in lower case, unless the mapping ignores case. `wall_time` is the time since
the epoch, which serves only if the answer has no `Date`. A header that is malformed is ignored.
"""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import NamedTuple

from ..limits.limiter import LONG_AGO

Headers = Mapping[str, str]

_LONGEST = 1e9  # seconds; a number above this is a time since the epoch
_NUMBER = r"[0-9]+(?:\.[0-9]+)?"
_UNITS = {"h": 3600, "ms": 1e-3, "m": 60, "s": 1, "us": 1e-6, "ns": 1e-9}
_DURATION = re.compile(rf"({_NUMBER})({'|'.join(_UNITS)})")
# Each header that says how many requests remain, with those that may say when the quota is reset.
_QUOTAS = {
    "x-ratelimit-remaining": ("x-ratelimit-reset-after", "x-ratelimit-reset"),
    "x-rate-limit-remaining": ("x-rate-limit-reset",),
    "ratelimit-remaining": ("ratelimit-reset",),
    "x-ratelimit-remaining-requests": ("x-ratelimit-reset-requests",),
    "anthropic-ratelimit-requests-remaining": ("anthropic-ratelimit-requests-reset",),
}
# The same for tokens. These say nothing of how many requests remain, unless they say 0.
_TOKEN_QUOTAS = {
    "x-ratelimit-remaining-tokens": ("x-ratelimit-reset-tokens",),
    "anthropic-ratelimit-tokens-remaining": ("anthropic-ratelimit-tokens-reset",),
    "anthropic-ratelimit-input-tokens-remaining": ("anthropic-ratelimit-input-tokens-reset",),
    "anthropic-ratelimit-output-tokens-remaining": ("anthropic-ratelimit-output-tokens-reset",),
}
_WAITS_IN_MILLISECONDS = ("retry-after-ms", "x-ms-retry-after-ms", "x-amz-retry-after")
_MOST_CHARACTERS = 500


class Announcement(NamedTuple):
    """How many more requests a service will accept."""

    remaining: int
    reset_in: float | None  # seconds
    after_reset: float = math.inf  # what remains of the service's other quotas, which last longer


def _text(headers: Headers, name: str) -> str:
    return str(headers.get(name, ""))[:_MOST_CHARACTERS].strip()


def _number(text: str) -> float | None:
    return float(text) if re.fullmatch(_NUMBER, text) else None


def _date(text: str) -> float | None:
    for parse in (parsedate_to_datetime, datetime.fromisoformat):
        with suppress(ValueError, OverflowError):
            date = parse(text)
            return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
    return None


def _until(at: float | None, headers: Headers, wall_time: float) -> float | None:
    """The seconds until a time on the server's clock. `Date` is rounded down, so this is never too short."""
    return None if at is None else min(max(0.0, at - (_date(_text(headers, "date")) or wall_time)), _LONGEST)


def retry_after(headers: Headers, wall_time: float) -> float | None:
    for name in _WAITS_IN_MILLISECONDS:
        if (milliseconds := _number(_text(headers, name))) is not None:
            return min(milliseconds / 1000, _LONGEST)
    text = _text(headers, "retry-after")
    return _seconds_in(text, headers, wall_time) if text else None


def _seconds_in(text: str, headers: Headers, wall_time: float) -> float | None:
    """A wait is a number of seconds, a time since the epoch, a duration such as 6m0s, or a date."""
    if (number := _number(text)) is not None:
        if number < _LONGEST:
            return number
        return _until(number if number < 1000 * _LONGEST else number / 1000, headers, wall_time)
    if text and not _DURATION.sub("", text):
        return min(sum(float(amount) * _UNITS[unit] for amount, unit in _DURATION.findall(text)), _LONGEST)
    return _until(_date(text), headers, wall_time)


def _quotas(headers: Headers, with_tokens: bool) -> Iterator[tuple[str, str]]:
    """The text of what remains, and that of the reset, for each quota."""
    for name, resets in (_QUOTAS | _TOKEN_QUOTAS if with_tokens else _QUOTAS).items():
        if name in headers:
            yield _text(headers, name), next((_text(headers, each) for each in resets if each in headers), "")
    text = _text(headers, "ratelimit")
    # The later IETF drafts list policies such as `"day";r=50;t=30`. Draft 7 has `remaining=50, reset=5`.
    for policy in [text] if "remaining=" in text else filter(None, text.split(",")):
        fields = dict(re.findall(rf"\b([a-z]+)=({_NUMBER})", policy))
        yield fields.get("r", fields.get("remaining", "")), fields.get("t", fields.get("reset", ""))


def announcement(headers: Headers, wall_time: float, with_tokens: bool = False) -> Announcement | None:
    """The quota of which the least remains. `with_tokens` is for finding out whether any is used up."""
    if "limit" not in "".join(headers).lower():  # most answers have no such header, and this is quick
        return None
    found = [
        Announcement(int(min(remaining, _LONGEST)), _seconds_in(reset, headers, wall_time))
        for text, reset in _quotas(headers, with_tokens)
        if (remaining := _number(text)) is not None
    ]
    if not found:
        return None
    first = min(found, key=lambda each: (each.remaining, -(each.reset_in or 0)))
    longer = [each.remaining for each in found if (each.reset_in or 0) > (first.reset_in or 0)]
    return first._replace(after_reset=min(longer, default=math.inf))


class Quota:
    """How many more requests one account may start before the reset."""

    def __init__(self) -> None:
        self.remaining = 0  # by the latest answer; it does not count the requests in flight
        self.reset_at = LONG_AGO
        self._heard_at = LONG_AGO
        self._largest = 1  # at least so many requests are allowed after a reset
        self._after_reset = math.inf  # unless another quota allows fewer

    def note(self, announced: Announcement, started_at: float, now: float) -> None:
        """Answers arrive out of order. One that may be older than the last counts only if it leaves less."""
        remaining, reset_in, after_reset = announced
        self._largest = max(self._largest, remaining + 1)
        if started_at >= self._heard_at or self.reset_at <= now or remaining < self.remaining:
            self.remaining, self.reset_at, self._heard_at = remaining, now + (reset_in or 0), now
            self._after_reset = max(after_reset, 1)

    def ready_at(self, in_flight: int) -> float:
        if in_flight < self.remaining:
            return LONG_AGO
        return self.reset_at if in_flight < min(self._largest, self._after_reset) else math.inf
