"""A progress display. It is live on a terminal or in a notebook, and plain lines of text anywhere else."""

import os
import threading
import time
from collections import deque
from collections.abc import Hashable
from importlib import import_module
from typing import Any, Self

from rich.console import Console, Group
from rich.live import Live
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ..events import Event
from ..jobs import BatchProgress
from ..metrics import KEY_STATES, KeyMetrics, Metrics, format_duration
from ..redaction import redact
from ..scheduler import Scheduler
from ..sizes import format_part, format_size

_REDRAW_EVERY = 0.2  # seconds between redraws on a terminal
_PLAIN_EVERY = 2.0  # seconds between lines when the output is not a terminal
_RATE_SPAN = 2.0  # seconds over which the rate of tasks is averaged
_MOST_KEYS = 3
_SPEED_SPAN = 3.0  # seconds over which the speed of downloads is averaged
_WORTH_SHOWING = 1_000_000  # bytes
_MOST_DOWNLOADS = 4

_Large = tuple[str, int, int | None]  # a large download's name, its bytes so far, and its size if known


class _Transfers:
    """Follows the downloads of one scheduler. Make `on_sent` a hook, and call `describe` now and then.

    It has no hook for outcomes, since one for "error" would keep unread failures from being logged.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._unfinished: dict[int, Any] = {}  # the `Download` of each request, by its serial number
        self._received = 0  # by the finished ones
        self._history = deque([(time.monotonic(), 0)])

    def on_sent(self, event: Event) -> None:
        if hasattr(download := getattr(event.task, "download", None), "is_over"):
            with self._lock:
                self._unfinished[event.serial] = download

    def describe(self) -> tuple[str, list[_Large]]:
        """The bytes and the speed as text, and the largest downloads."""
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
        large = [each for each in running if (each.size or each.saved) >= _WORTH_SHOWING]
        large.sort(key=lambda each: (-(each.size or each.saved), each.name))
        text = f"{format_size(received)} at {format_size(speed)}/s" if received else ""
        return text, [(each.name, each.saved, each.size) for each in large[:_MOST_DOWNLOADS]]


class Progress:
    """A context manager that shows the progress of a scheduler or of a batch.

    It shows how many tasks are done and have failed, the rate, the time left, and why any keys have to wait.
    For downloads it also shows the bytes, the speed and the largest transfers. On a terminal or in a notebook
    the display is live. Anywhere else it prints a line every two seconds. To show a batch, pass this object
    to `run_batch` as `on_progress`.

    Args:
        sched: The scheduler to watch. Leave it out for a batch.
        total: How many tasks to expect from `sched`. By default, it is the number scheduled so far, apart
            from those that finished before the `with` block began.
        console: The `rich` console to write to. By default, the display goes to standard error.
    """

    def __init__(
        self, sched: Scheduler | None = None, *, total: int | None = None, console: Console | None = None
    ) -> None:
        self._sched, self._total = sched, total
        self._console = console or Console(stderr=True)
        self._counts: BatchProgress | None = None
        self._before: Metrics | None = None
        self._history: deque[tuple[float, int]] = deque()
        self._stop = threading.Event()

    def __call__(self, counts: BatchProgress) -> None:
        """Update the display with a batch's counts. This lets the object serve as `on_progress`.

        Args:
            counts: The batch's latest counts.
        """
        if self._counts is None:
            # Measure the rate from these first counts, so that jobs from earlier calls do not inflate it.
            self._history = deque([(time.monotonic(), counts.completed + counts.failed)])
        self._counts = counts

    @property
    def is_live(self) -> bool:
        """Whether the display updates in place, as it does on a terminal or in a notebook."""
        return self._console.is_jupyter or (self._console.is_terminal and not self._console.is_dumb_terminal)

    def watch_batch(self, sched: Scheduler, counts: BatchProgress) -> None:
        """A batch that has this object as `on_progress` calls this before its first job.

        Args:
            sched: The batch's scheduler, which knows why its keys wait.
            counts: What earlier calls have done.
        """
        self._sched, self._counts = sched, None
        self(counts)

    def __enter__(self) -> Self:
        self._stop.clear()
        self._before = self._sched.metrics() if self._sched else None
        self._transfers = _Transfers()
        self._unsubscribe = self._sched.on("sent", self._transfers.on_sent) if self._sched else lambda: None
        self._live = self._output = None
        if self._console.is_jupyter:
            self._output = import_module("IPython.display").display(Text(), display_id=True)
        elif self.is_live:
            # Print standard output above the display only if it goes to a terminal. Output that goes to a
            # file or a pipe must not be redirected.
            redirects = Console().is_terminal
            self._live = Live(console=self._console, auto_refresh=False, redirect_stdout=redirects)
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

    def _run(self) -> None:
        self._measure()
        while not self._stop.wait(_REDRAW_EVERY if self.is_live else _PLAIN_EVERY):
            self._show()
        self._show()

    def _show(self) -> None:
        share, figures, held_back = self._measure()
        speed, largest = self._transfers.describe()
        if not self.is_live:
            files = [f"{_printable(name)}: {format_part(saved, size)}" for name, saved, size in largest[:1]]
            self._console.out("; ".join(filter(None, (figures, speed, *files, *held_back))), highlight=False)
            return
        bars, width = Table.grid(padding=(0, 1)), max(4, min(40, self._console.width - 66))
        bars.add_row(ProgressBar(1, share, width), _one_line(figures))
        if speed:
            bars.add_row("", _one_line(speed))
        for name, saved, size in largest:
            bar = ProgressBar(size, saved, width, complete_style="cyan") if size else ""
            bars.add_row(bar, _one_line(f"{format_part(saved, size)}  {_printable(os.path.basename(name))}"))
        whole = Group(bars, *(Text(line, "yellow") for line in held_back))
        if self._live is not None:
            self._live.update(whole, refresh=True)
        elif self._output is not None:
            self._output.update(Padding(whole, 0))  # a Group by itself has no HTML form

    def _measure(self) -> tuple[float, str, list[str]]:
        """Return the fraction finished, the counts as text, and a line for each key that waits."""
        now, total, done, failed = time.monotonic(), 0, 0, 0
        m = self._sched.metrics() if self._sched else None
        if m is not None and (before := self._before) is not None:
            done, failed = m.completed - before.completed, m.failed - before.failed
            calls = m.scheduled - before.completed - before.failed - before.cancelled
            total = (self._total or calls) - (m.cancelled - before.cancelled)
        if self._counts is not None:
            total, done, failed = self._counts.total, self._counts.completed, self._counts.failed

        history, settled = self._history, done + failed
        history.append((now, settled))
        # Average the rate over the last few seconds. If fewer than 10 tasks finished in that time, keep
        # older samples too, for up to 10 minutes.
        while len(history) > 2:
            then, settled_then = history[1]
            if now - then <= (_RATE_SPAN if settled - settled_then >= 10 else 600):
                break
            history.popleft()
        rate = (settled - history[0][1]) / max(now - history[0][0], 1e-3)
        figures = f"{done:,}/{total:,} done, {failed:,} failed, {rate:,.{int(rate < 100)}f}/s"
        # A batch may keep all the jobs of a waiting key in its store.
        keys = {key: its for key, its in m.keys.items() if its.size or self._counts} if m else {}
        if total > settled:
            figures += _time_left(total - settled, rate, m, list(keys.values()))
        return settled / max(total, 1), figures, _describe(keys) if total > settled else []


def _time_left(remaining: int, rate: float, metrics: Metrics | None, keys: list[KeyMetrics]) -> str:
    """The time at the present rate, unless a pause or a limit is known to need longer."""
    least = 0.0
    if metrics is not None and keys:
        # The tasks that are not on the scheduler yet are taken to have the same mix of keys.
        known, to_start = metrics.size + metrics.pending, remaining - metrics.pending
        shares = ((each, (each.size + each.pending) / known if known else 1 / len(keys)) for each in keys)
        least = max(each.least_time_for(share * to_start) for each, share in shares)
    if any(each.state == "down" or (each.state == "paused" and not each.resumes_in) for each in keys):
        return ""  # nobody knows when that ends
    estimate = remaining / rate if rate > 0 else 0
    if least >= max(estimate, 1):
        return f", at least {format_duration(least)} left"
    return f", {format_duration(estimate)} left" if estimate else ""


def _one_line(text: str, style: str = "") -> Text:
    return Text(text, style, no_wrap=True, overflow="ellipsis")


def _printable(name: object) -> str:
    return "".join(filter(str.isprintable, str(name)))


def _describe(keys: dict[Hashable, KeyMetrics]) -> list[str]:
    held = [(key, its) for key, its in keys.items() if its.describe() != "ready"]
    held.sort(key=lambda each: -KEY_STATES.index(each[1].state))
    lines = [
        _printable(f"{'no key' if key is None else redact(str(key))}: {its.describe()}")
        for key, its in held[:_MOST_KEYS]
    ]
    return [*lines, f"and {len(held) - _MOST_KEYS:,} more keys"] if len(held) > _MOST_KEYS else lines
