"""Progress: live on a terminal, and in plain lines elsewhere."""

import threading
import time
from collections import deque
from collections.abc import Hashable
from datetime import timedelta
from typing import Protocol, Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ..errors import RetryAfter
from ..events import Event
from ..scheduler import Scheduler

_TICK, _PLAIN_EVERY, _RATE_SPAN = 0.2, 2.0, 2.0  # seconds
_MOST_KEYS = 3


class Counts(Protocol):
    @property
    def total(self) -> int: ...
    @property
    def completed(self) -> int: ...
    @property
    def failed(self) -> int: ...


class Progress:
    """A context manager that shows a scheduler's progress; or a batch's, when given as its `on_progress`."""

    def __init__(
        self, sched: Scheduler | None = None, *, total: int | None = None, console: Console | None = None
    ) -> None:
        self._sched, self._total = sched, total
        self._console = console or Console(stderr=True)
        self._counts: Counts | None = None
        self._paused: dict[Hashable, float] = {}  # keys under a RetryAfter, and until when
        self._history: deque[tuple[float, int]] = deque()
        self._stop = threading.Event()

    def __call__(self, counts: Counts) -> None:
        if self._counts is None:
            self._history = deque(
                [(time.monotonic(), counts.completed + counts.failed)]
            )  # not earlier calls' work
        self._counts = counts

    def __enter__(self) -> Self:
        self._stop.clear()
        self._before = self._sched.metrics() if self._sched else None
        self._unsubscribe = self._sched.on("retry", self._note) if self._sched else lambda: None
        self._live = None
        if self._console.is_terminal and not self._console.is_dumb_terminal:
            # Only output that goes to the terminal anyway is led around the display.
            self._live = Live(
                console=self._console, auto_refresh=False, redirect_stdout=Console().is_terminal
            )
            self._live.start()
        self._thread = threading.Thread(target=self._run, name="priosched-progress", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stop.set()
        self._unsubscribe()
        try:
            self._thread.join()
        finally:
            if self._live is not None:
                self._live.stop()

    def _note(self, event: Event) -> None:
        if isinstance(event.error, RetryAfter) and event.key is not None:
            self._paused[event.key] = event.time + (event.delay or 0)

    def _run(self) -> None:
        self._read()
        while True:
            last = self._stop.wait(_TICK if self._live else _PLAIN_EVERY)
            share, figures, throttled = self._read()
            if self._live is None:
                self._console.out("; ".join(filter(None, (figures, throttled))), highlight=False)
            else:
                self._live.update(self._picture(share, figures, throttled), refresh=True)
            if last:
                return

    def _read(self) -> tuple[float, str, str]:
        """The share that is done, the figures, and which keys are throttled."""
        now, total, done, failed, waiting = time.monotonic(), 0, 0, 0, []
        if self._sched is not None and (before := self._before) is not None:
            m = self._sched.metrics()
            done, failed = m.completed - before.completed, m.failed - before.failed
            calls = m.scheduled - before.completed - before.failed - before.cancelled
            total = (self._total or calls) - (m.cancelled - before.cancelled)
            for key, until in list(self._paused.items()):
                if until <= now:
                    del self._paused[key]
            spent = {key for key, its in m.keys.items() if its.tokens is not None and its.tokens < 1}
            waiting = [
                key for key, its in m.keys.items() if its.size and (key in spent or key in self._paused)
            ]
        if self._counts is not None:
            total, done, failed = self._counts.total, self._counts.completed, self._counts.failed

        history, settled = self._history, done + failed
        history.append((now, settled))
        # The rate is that of the last few seconds, or of the last few tasks if they are slow.
        while len(history) > 2 and now - history[1][0] > (
            _RATE_SPAN if settled - history[1][1] >= 10 else 600
        ):
            history.popleft()
        rate = (settled - history[0][1]) / max(now - history[0][0], 1e-3)
        figures = f"{done:,}/{total:,} done, {failed:,} failed, {rate:,.{int(rate < 100)}f}/s"
        if rate > 0 and total > settled:
            figures += f", {timedelta(seconds=round((total - settled) / rate))} left"

        names = ["".join(filter(str.isprintable, str(key))) for key in waiting[:_MOST_KEYS]]
        more = f" and {len(waiting) - _MOST_KEYS} more" * (len(waiting) > _MOST_KEYS)
        return settled / max(total, 1), figures, f"throttled: {', '.join(names)}{more}" * bool(names)

    def _picture(self, share: float, figures: str, throttled: str) -> RenderableType:
        line = Table.grid(padding=(0, 1))
        width = max(4, min(40, self._console.width - 58))
        line.add_row(ProgressBar(1, share, width), Text(figures, no_wrap=True, overflow="ellipsis"))
        return (
            Group(line, Text(throttled, "yellow", no_wrap=True, overflow="ellipsis")) if throttled else line
        )
