"""The bytes of the requests that save their bodies to files, for a progress display."""

import threading
import time
from collections import deque
from typing import Protocol, cast

from ..events import Event
from ..sizes import format_part, format_size

_SPEED_SPAN = 3.0  # seconds over which the speed is averaged
_WORTH_SHOWING = 1_000_000  # bytes
_MOST_SHOWN = 4


class _Download(Protocol):
    """What this needs of the `download` of a request's task."""

    name: str
    saved: int
    size: int | None
    received: int
    is_over: bool


class Transfers:
    """Follows the downloads of one scheduler. Make `on_sent` a hook, and call `describe` now and then.

    It has no hook for outcomes, since one for "error" would keep unread failures from being logged.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._unfinished: dict[int, _Download] = {}  # by task
        self._received = 0  # by the finished ones
        self._history = deque([(time.monotonic(), 0)])

    def on_sent(self, event: Event) -> None:
        if hasattr(download := getattr(event.task, "download", None), "is_over"):
            with self._lock:
                self._unfinished[event.serial] = cast(_Download, download)

    def describe(self) -> tuple[str, list[tuple[str, str, float | None]]]:
        """The bytes and the speed as text, and the name, bytes and share of each large transfer."""
        with self._lock:
            for serial in [serial for serial, each in self._unfinished.items() if each.is_over]:
                self._received += self._unfinished.pop(serial).received
            running = list(self._unfinished.values())
        received = self._received + sum(each.received for each in running)
        now, history = time.monotonic(), self._history
        history.append((now, received))
        while len(history) > 2 and history[1][0] < now - _SPEED_SPAN:
            history.popleft()
        speed = (received - history[0][1]) / max(now - history[0][0], 1e-3)
        sizes = [(each.size or each.saved, each.saved, each.size, each.name) for each in running]
        largest = sorted(
            (each for each in sizes if each[0] >= _WORTH_SHOWING), key=lambda each: (-each[0], each[3])
        )
        return (
            f"{format_size(received)} at {format_size(speed)}/s" if received else "",
            [
                (name, format_part(saved, size), saved / size if size else None)
                for _, saved, size, name in largest[:_MOST_SHOWN]
            ],
        )
