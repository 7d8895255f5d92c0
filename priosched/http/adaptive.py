"""Learning a host's rate limit from its 429 answers, and reading how long it asks us to pause."""

import math
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any

from ..policy import Limit, Limits
from .fork import reset_in_child

_LOGGED = 4096  # how many of the latest requests an estimate may look at
_MARGIN = 0.95  # the share that we use of the rate that the host was seen to accept
_LEAST_GUESS = 5  # the fewest requests in a window that a first estimate allows
_DOUBLING = 0.7  # adding this to the rate for each success doubles the rate every second
_PATIENCE = 30.0  # the seconds in which a confirmed rate doubles
_IDLE = 60.0  # the seconds after which the rate of an unused host is forgotten


def _date(text: str) -> float | None:
    with suppress(ValueError, OverflowError):
        date = parsedate_to_datetime(text)
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
    return None


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that `Retry-After` asks for, if it is usable."""
    text = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
        return min(float(text), 1e9)
    if (date := _date(text)) is None:
        return None
    return max(
        0.0, date - (_date(headers.get("Date", "")) or time.time())
    )  # by the server's clock, if it has given that


@dataclass(slots=True)
class SendRecord:
    """One request that was sent, for estimating how many the host has accepted lately."""

    key: Hashable
    time: float
    refused: bool = False


@dataclass(slots=True)
class LearnedRate:
    """The rate to which one key has been slowed.

    Refusals of requests that were sent before `since` improve the estimate, and do not slow the key again.
    """

    since: float
    window: float  # the length of the host's quota window, as far as its pause tells us
    refused_rate: float  # the rate at which the refusal came; infinity if there was no limit
    confirmed: bool  # whether a second refusal has come; one alone may be chance, and says little of the rate
    base: float = 0  # the estimate
    rate: float = 0  # the estimate, raised by the successes since
    successes: int = 0
    used: float = 0  # when the key was last used


class AdaptiveLimiter:
    """Keeps the user's limits, and lowers them to a learned rate for hosts that have answered 429."""

    def __init__(self, configure: Callable[..., None]) -> None:
        self._configure = configure
        self.limits: dict[Hashable, Limits] = {}
        self._default: Limits = ()
        self._learned: dict[Hashable, LearnedRate] = {}
        self._log: deque[SendRecord] = deque(maxlen=_LOGGED)
        self._lock = threading.RLock()
        reset_in_child(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def configure(self, changes: dict[str, Any]) -> None:
        """Pass the user's changes on to the scheduler, with the learned rates applied to the limits."""
        with self._lock:
            self._default = changes.get("default_limit", self._default)
            named = changes.get("limits", {})
            for key, limit in named.items():
                self.limits[key] = limit
                if limit is None:
                    del self.limits[key]
            self._apply([*named, *self._learned], **{k: v for k, v in changes.items() if k != "limits"})

    def sending(self, key: Hashable, now: float) -> SendRecord:
        sending = SendRecord(key, now)
        self._log.append(sending)
        return sending

    def refused(self, sending: SendRecord, pause: float, now: float) -> None:
        key, sending.refused = sending.key, True
        with self._lock:
            learned = self._learned.get(key)
            if learned is None or (sending.time > learned.since and learned.successes):
                learned = self._learned[key] = LearnedRate(
                    now, max(pause, 1.0), self._rate(key), learned is not None
                )
            learned.used = now
            if sending.time <= learned.since:
                self._estimate(key, learned)
            idle = [other for other, its in self._learned.items() if now - its.used > _IDLE + its.window]
            for other in idle:
                del self._learned[other]
            self._apply([key, *idle])

    def _estimate(self, key: Hashable, learned: LearnedRate) -> None:
        log, span = self._log.copy(), learned.window
        if len(log) == _LOGGED:
            span = min(span, max(learned.since - log[0].time, 1e-3))
        ages = [learned.since - each.time for each in log if each.key == key and not each.refused]
        rate = sum(age <= span for age in ages) / span * _MARGIN
        if learned.refused_rate < math.inf:
            lately = sum(age <= 1 for age in ages) * _MARGIN
            half = learned.refused_rate / 2 if lately < 1 else min(learned.refused_rate / 2, lately)
            rate = min(max(rate, half), learned.refused_rate * 0.9)
        else:
            rate = max(rate, _LEAST_GUESS / learned.window)
        learned.base = learned.rate = max(rate, _MARGIN / learned.window)

    def accepted(self, sending: SendRecord, now: float) -> None:
        """Raise the rate after a success: quickly from a guess, and slowly at first from a confirmed rate."""
        key = sending.key
        if key not in self._learned:
            return
        with self._lock:
            learned = self._learned.get(key)
            if learned is None or sending.time <= learned.since:
                return
            learned.successes += 1
            if learned.confirmed:
                rate = learned.base * (
                    1 + (learned.successes / max(learned.base * _PATIENCE, _PATIENCE)) ** 3
                )
            else:
                rate = learned.base + learned.successes * _DOUBLING
            if rate > max(10 * learned.base, 200) or now - learned.used > _IDLE + learned.window:
                del self._learned[key]
                self._apply([key])
            elif rate > learned.rate * 1.01:
                learned.rate = rate
                self._apply([key])
            learned.used = now

    def _rate(self, key: Hashable) -> float:
        limits = self._limit(key) or self._default
        return min(
            (limit.rate / limit.per for limit in limits if limit.rate and not limit.unit), default=math.inf
        )

    def _limit(self, key: Hashable) -> Limits | None:
        own, learned = self.limits.get(key), self._learned.get(key)
        return own if learned is None else (*(own or self._default), Limit(rate=learned.rate * 60, per=60))

    def _apply(self, keys: Iterable[Hashable], **changes: Any) -> None:
        self._configure(limits={key: self._limit(key) for key in keys}, **changes)
