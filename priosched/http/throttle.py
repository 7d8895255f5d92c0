"""Hosts that say "too many": how long to pause, and what rate to go on at."""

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

from ..policy import Limit
from .fork import reset_in_child

_LOGGED = 4096
_MARGIN = 0.95  # of the rate that was seen to pass
_LEAST_GUESS = 5  # requests in a window
_DOUBLING = 0.7  # added to the rate for each success, it doubles it each second
_PATIENCE = 30.0  # seconds in which a confirmed rate doubles
_IDLE = 60.0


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
    return max(0.0, date - (_date(headers.get("Date", "")) or time.time()))  # their clock, if they give it


@dataclass(slots=True)
class Sending:
    key: Hashable
    time: float
    refused: bool = False


@dataclass(slots=True)
class Pace:
    """What one key has slowed to. Refusals of requests sent before `since` refine it, and do not compound."""

    since: float
    window: float
    refused_rate: float  # infinite if there was no limit
    confirmed: bool  # by a second refusal; one alone may be a fluke, and says little of the rate
    base: float = 0
    rate: float = 0
    successes: int = 0
    used: float = 0


class Throttle:
    """Keeps the user's limits, and lays a learned rate over those of hosts that have answered 429."""

    def __init__(self, configure: Callable[..., None]) -> None:
        self._configure = configure
        self.limits: dict[Hashable, Limit] = {}
        self._default: Limit | None = None
        self._paces: dict[Hashable, Pace] = {}
        self._log: deque[Sending] = deque(maxlen=_LOGGED)
        self._lock = threading.RLock()
        reset_in_child(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def configure(self, changes: dict[str, Any]) -> None:
        """Pass on the user's checked changes, with the learned rates laid over them."""
        with self._lock:
            self._default = changes.get("default_limit", self._default)
            named = changes.get("limits", {})
            for key, limit in named.items():
                self.limits[key] = limit
                if limit is None:
                    del self.limits[key]
            self._apply([*named, *self._paces], **{k: v for k, v in changes.items() if k != "limits"})

    def sending(self, key: Hashable, now: float) -> Sending:
        sending = Sending(key, now)
        self._log.append(sending)
        return sending

    def refused(self, sending: Sending, pause: float, now: float) -> None:
        key, sending.refused = sending.key, True
        with self._lock:
            pace = self._paces.get(key)
            if pace is None or (sending.time > pace.since and pace.successes):
                pace = self._paces[key] = Pace(now, max(pause, 1.0), self._rate(key), pace is not None)
            pace.used = now
            if sending.time <= pace.since:
                self._estimate(key, pace)
            idle = [other for other, its in self._paces.items() if now - its.used > _IDLE + its.window]
            for other in idle:
                del self._paces[other]
            self._apply([key, *idle])

    def _estimate(self, key: Hashable, pace: Pace) -> None:
        log, span = self._log.copy(), pace.window
        if len(log) == _LOGGED:
            span = min(span, max(pace.since - log[0].time, 1e-3))
        ages = [pace.since - each.time for each in log if each.key == key and not each.refused]
        rate = sum(age <= span for age in ages) / span * _MARGIN
        if pace.refused_rate < math.inf:
            lately = sum(age <= 1 for age in ages) * _MARGIN
            half = pace.refused_rate / 2 if lately < 1 else min(pace.refused_rate / 2, lately)
            rate = min(max(rate, half), pace.refused_rate * 0.9)
        else:
            rate = max(rate, _LEAST_GUESS / pace.window)
        pace.base = pace.rate = max(rate, _MARGIN / pace.window)

    def accepted(self, sending: Sending, now: float) -> None:
        """Probe upwards: fast from a guess; from a confirmed rate slowly at first, then ever faster."""
        key = sending.key
        if key not in self._paces:
            return
        with self._lock:
            pace = self._paces.get(key)
            if pace is None or sending.time <= pace.since:
                return
            pace.successes += 1
            if pace.confirmed:
                rate = pace.base * (1 + (pace.successes / max(pace.base * _PATIENCE, _PATIENCE)) ** 3)
            else:
                rate = pace.base + pace.successes * _DOUBLING
            if rate > max(10 * pace.base, 200) or now - pace.used > _IDLE + pace.window:
                del self._paces[key]
                self._apply([key])
            elif rate > pace.rate * 1.01:
                pace.rate = rate
                self._apply([key])
            pace.used = now

    def _rate(self, key: Hashable) -> float:
        limit = self._limit(key) or self._default
        return limit.rate / limit.per if limit and limit.rate else math.inf

    def _limit(self, key: Hashable) -> Limit | None:
        own, pace = self.limits.get(key), self._paces.get(key)
        asked = own or self._default or Limit()
        if pace is None or (asked.rate and asked.rate / asked.per < pace.rate):
            return own
        return Limit(rate=pace.rate, concurrency=asked.concurrency)

    def _apply(self, keys: Iterable[Hashable], **changes: Any) -> None:
        self._configure(limits={key: self._limit(key) for key in keys}, **changes)
