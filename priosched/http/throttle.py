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

_LOGGED = 4096
_MARGIN = 0.95  # of the rate that was seen to pass
_GUESS = 5  # requests in a window, when too few have passed to tell
_PATIENCE = 18  # windows' worth of successes that double the rate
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
    base: float = 0
    rate: float = 0
    guessed: bool = False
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
                pace = self._paces[key] = Pace(now, max(pause, 1.0), self._rate(key))
            pace.used = now
            if sending.time <= pace.since:
                self._estimate(key, pace)
            idle = [other for other, its in self._paces.items() if now - its.used > _IDLE + its.window]
            for other in idle:
                del self._paces[other]
            self._apply([key, *idle])

    def _estimate(self, key: Hashable, pace: Pace) -> None:
        log = self._log.copy()
        span = min(pace.window, max(pace.since - log[0].time, 1e-3)) if len(log) == _LOGGED else pace.window
        passed = sum(each.key == key and not each.refused and each.time >= pace.since - span for each in log)
        rate = passed / span * _MARGIN
        pace.guessed = pace.refused_rate == math.inf and passed < _GUESS
        if pace.guessed:
            rate = _GUESS / pace.window
        elif pace.refused_rate < math.inf:
            rate = min(rate if passed > 1 else pace.refused_rate / 2, pace.refused_rate * 0.9)
        pace.base = pace.rate = max(rate, _MARGIN / pace.window)

    def accepted(self, sending: Sending, now: float) -> None:
        """Probe upwards: at once from a guess; else slowly near the rate that passed, then ever faster."""
        key = sending.key
        if key not in self._paces:
            return
        with self._lock:
            pace = self._paces.get(key)
            if pace is None or sending.time <= pace.since:
                return
            pace.successes += 1
            windows = pace.successes / (pace.base * pace.window)
            growth = 1.15**pace.successes if pace.guessed else 1 + (windows / _PATIENCE) ** 3
            if growth > 50 or now - pace.used > _IDLE + pace.window:
                del self._paces[key]
                self._apply([key])
            elif pace.base * growth > pace.rate * 1.01:
                pace.rate = pace.base * growth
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
