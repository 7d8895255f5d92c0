"""Writes a scheduler's activity as a timeline in the Chrome trace format.

Each event is written as it happens, so only unfinished tasks are kept in memory. A record's phase ("ph")
gives its kind: "X" is one attempt, "b" and "e" begin and end a wait, "i" is an instant, "C" is a counter, and
"M" names the process or a track.
"""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from .. import clock
from ..events import EVENTS, Event, task_name
from ..redaction import redact
from ..scheduler import Scheduler

_SAMPLE_EVERY = 1000  # the least time between two samples of the queue's depth, in microseconds
_ENDING = b"\n]}\n"


@contextmanager
def trace(sched: Scheduler, path: str | os.PathLike[str]) -> Iterator[None]:
    """Record what a scheduler does during a `with` block, as a timeline.

    Open the file at ui.perfetto.dev or in a browser's DevTools. It shows a track for each worker, each task's
    waits and retries, and the depth of the queue.

    Args:
        sched: The scheduler to record.
        path: The file to write. An existing file is overwritten.

    Raises:
        OSError: The file cannot be opened or written. A failed write is raised when the block ends.
    """
    with open(path, "wb") as file, ExitStack() as stack:
        timeline = _Timeline(sched, file)
        stack.callback(timeline.close)
        for name in EVENTS:
            stack.callback(sched.on(name, timeline.record))
        yield


@dataclass(slots=True)
class _Track:
    """The row of the timeline that shows one worker thread's attempts."""

    number: int
    free_from: int = 0  # the earliest time at which its next attempt may begin
    latest: "_Task | None" = None


@dataclass(slots=True)
class _Task:
    """What the timeline remembers about one unfinished task. Times are microseconds since the trace began."""

    name: str
    callers: int = 0
    waiting: str | None = None  # "queued" or "backoff" while the task waits
    track: _Track | None = None  # the worker's track, while the task runs
    began: int = 0
    next_task_began: int | None = None  # when its worker began the next task
    details: dict[str, Any] = field(default_factory=dict)


class _Timeline:
    """Turns a scheduler's events into trace records, and writes them to a file."""

    def __init__(self, sched: Scheduler, file: BinaryIO) -> None:
        self._sched, self._file = sched, file
        self._started = clock.now()
        self._sampled = -_SAMPLE_EVERY
        self._tasks: dict[int, _Task] = {}
        self._tracks: dict[str | None, _Track] = {}
        self._lock = threading.RLock()
        self._closed = False
        self._write_error: OSError | None = None
        file.write(b'{"traceEvents": [')
        self._write("M", "process_name", 0, separator="", args={"name": "priosched"})
        self._make_valid()

    def _make_valid(self) -> None:
        """End the file as JSON, in case the process is killed. The next record overwrites the ending."""
        if self._file.seekable():
            self._file.write(_ENDING)
            self._file.flush()
            self._file.seek(-len(_ENDING), os.SEEK_CUR)

    def _microseconds(self, at: float) -> int:
        return max(0, round((at - self._started) * 1e6))

    def _write(
        self, phase: str, name: str, at: int, track: int = 0, separator: str = ",", **more: object
    ) -> None:
        record = json.dumps({"ph": phase, "name": name, "ts": at, "pid": 1, "tid": track, **more})
        self._file.write(f"{separator}\n{record}".encode())

    def record(self, event: Event) -> None:
        with self._lock:
            if not (self._closed or self._write_error):
                try:
                    self._record(event, self._microseconds(event.time))
                    self._make_valid()
                except OSError as error:
                    self._write_error = error

    def _record(self, event: Event, at: int) -> None:
        task = self._tasks.setdefault(event.serial, _Task(task_name(event.task)))
        if event.name == "queued":
            task.callers += 1
            if task.callers == 1 and task.track is None and task.waiting is None:
                self._begin_wait(event.serial, task, "queued", at)
        elif event.name == "sent":
            self._end_span(event.serial, task, at)
            self._begin_attempt(task, event, at)
        elif event.name == "retry":
            track = task.track.number if task.track else 0
            self._end_span(event.serial, task, at, event)
            self._write("i", "retry", at, track, cat="retry", s="t", args={"delay": event.delay})
            self._begin_wait(event.serial, task, "backoff", at)
        else:
            task.callers -= 1
            if task.callers <= 0:
                self._end_span(event.serial, self._tasks.pop(event.serial), at, event)
        if at >= self._sampled + _SAMPLE_EVERY:
            self._sample_queue()

    def _sample_queue(self) -> None:
        self._sampled = self._microseconds(clock.now())
        depth = {"waiting": self._sched.size, "running": self._sched.pending}
        self._write("C", "tasks", self._sampled, args=depth)

    def _begin_wait(self, serial: int, task: _Task, why: str, at: int) -> None:
        task.waiting = why
        self._write("b", why, at, cat="wait", id=hex(serial), args={"task": task.name})

    def _begin_attempt(self, task: _Task, event: Event, at: int) -> None:
        if event.worker not in self._tracks:
            self._tracks[event.worker] = _Track(len(self._tracks) + 1)
            self._write("M", "thread_name", 0, len(self._tracks), args={"name": event.worker})
        track = task.track = self._tracks[event.worker]
        # Events may come out of order, but the attempts on one track must not overlap.
        task.began, task.next_task_began = max(at, track.free_from), None
        track.free_from = task.began
        if track.latest is not None and track.latest.track is track:
            track.latest.next_task_began = task.began
        track.latest = task
        key = redact(str(event.key))
        task.details = {"attempt": event.attempt, "priority": str(event.priority), "key": key}
        if event.id is not None and not hasattr(event.task, "url"):  # a request's id is often its URL
            task.details["id"] = redact(str(event.id))

    def _end_span(self, serial: int, task: _Task, at: int, event: Event | None = None) -> None:
        """Write the end of the task's current wait or attempt, if it has one."""
        if task.waiting is not None:
            self._write("e", task.waiting, at, cat="wait", id=hex(serial))
        if (track := task.track) is not None:
            task.details["outcome"] = event.name if event else "unfinished"
            if event is not None and event.error is not None:
                task.details["error"] = type(event.error).__name__
            if task.next_task_began is not None:
                # An outcome, such as a timeout, can be reported after the worker has started another task.
                at = min(at, task.next_task_began)
            began, at = task.began, max(at, task.began)
            track.free_from = max(track.free_from, at)
            self._write("X", task.name, began, track.number, cat="task", dur=at - began, args=task.details)
        task.waiting = task.track = None

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._write_error is not None:
                raise OSError(self._write_error.errno, self._write_error.strerror, self._file.name)
            now = self._microseconds(clock.now())
            for serial, task in self._tasks.items():
                self._end_span(serial, task, now)
            self._sample_queue()
            self._file.write(_ENDING)
