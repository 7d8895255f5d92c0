"""A timeline in the Chrome trace format. It is written as it happens, and keeps only the live tasks."""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TextIO

from ..errors import TaskTimeout
from ..events import EVENTS, Event, task_name
from ..scheduler import Scheduler

_SAMPLE_EVERY = 1000  # microseconds, at most, for the queue's depth


@contextmanager
def trace(sched: Scheduler, path: str | os.PathLike[str]) -> Iterator[None]:
    """Record what `sched` does meanwhile, for ui.perfetto.dev or a browser's DevTools."""
    with open(path, "w", encoding="utf-8") as file, ExitStack() as stack:
        timeline = _Timeline(sched, file)
        stack.callback(timeline.close)
        for name in EVENTS:
            stack.callback(sched.on(name, timeline.note))
        yield


@dataclass(slots=True)
class _Lane:
    number: int
    last_end: int = 0
    latest: "_Task | None" = None


@dataclass(slots=True)
class _Task:
    name: str
    callers: int = 0
    waiting: str | None = None  # the name of its open wait
    lane: _Lane | None = None  # while it runs
    began: int = 0
    overtaken: int | None = None  # when its worker began the next task
    details: dict[str, Any] = field(default_factory=dict)


class _Timeline:
    def __init__(self, sched: Scheduler, file: TextIO) -> None:
        self._sched, self._file = sched, file
        self._zero = time.monotonic()
        self._sampled = -_SAMPLE_EVERY
        self._tasks: dict[int, _Task] = {}
        self._lanes: dict[str | None, _Lane] = {}
        self._lock = threading.RLock()
        self._closed = False
        self._fault: OSError | None = None
        first = {
            "ph": "M",
            "name": "process_name",
            "ts": 0,
            "pid": 1,
            "tid": 0,
            "args": {"name": "priosched"},
        }
        file.write(f'{{"traceEvents": [\n{json.dumps(first)}')

    def _clock(self, at: float) -> int:
        return max(0, round((at - self._zero) * 1e6))

    def _write(self, phase: str, name: str, at: int, lane: int = 0, **more: object) -> None:
        self._file.write(
            ",\n" + json.dumps({"ph": phase, "name": name, "ts": at, "pid": 1, "tid": lane, **more})
        )

    def note(self, event: Event) -> None:
        with self._lock:
            if not (self._closed or self._fault):
                try:
                    self._note(event, self._clock(event.time))
                except OSError as error:
                    self._fault = error

    def _note(self, event: Event, at: int) -> None:
        task = self._tasks.setdefault(event.serial, _Task(task_name(event.task)))
        if event.name == "queued":
            task.callers += 1
            if task.callers == 1 and task.lane is None and task.waiting is None:
                self._wait(event.serial, task, "queued", at)
        elif event.name == "sent":
            self._end(event.serial, task, at)
            self._begin(task, event, at)
        elif event.name == "retry":
            lane = task.lane.number if task.lane else 0
            self._end(event.serial, task, at, event)
            self._write("i", "retry", at, lane, cat="retry", s="t", args={"delay": event.delay})
            self._wait(event.serial, task, "backoff", at)
        else:
            task.callers -= 1
            if task.callers <= 0:
                self._end(event.serial, self._tasks.pop(event.serial), at, event)
        if at >= self._sampled + _SAMPLE_EVERY:
            self._sample()

    def _sample(self) -> None:
        self._sampled = self._clock(time.monotonic())
        self._write(
            "C", "tasks", self._sampled, args={"waiting": self._sched.size, "running": self._sched.pending}
        )

    def _wait(self, serial: int, task: _Task, why: str, at: int) -> None:
        task.waiting = why
        self._write("b", why, at, cat="wait", id=hex(serial), args={"task": task.name})

    def _begin(self, task: _Task, event: Event, at: int) -> None:
        if event.worker not in self._lanes:
            self._lanes[event.worker] = _Lane(len(self._lanes) + 1)
            self._write("M", "thread_name", 0, len(self._lanes), args={"name": event.worker})
        lane = task.lane = self._lanes[event.worker]
        task.began, task.overtaken = max(at, lane.last_end), None
        if lane.latest is not None and lane.latest.lane is lane:
            lane.latest.overtaken = task.began
        lane.latest = task
        task.details = {"attempt": event.attempt, "priority": str(event.priority), "key": str(event.key)}
        if event.id is not None and not hasattr(event.task, "url"):  # a request's id is often its URL
            task.details["id"] = str(event.id)

    def _end(self, serial: int, task: _Task, at: int, event: Event | None = None) -> None:
        if task.waiting is not None:
            self._write("e", task.waiting, at, cat="wait", id=hex(serial))
        if task.lane is not None:
            task.details["outcome"] = event.name if event else "unfinished"
            if event is not None and event.error is not None:
                task.details["error"] = type(event.error).__name__
                if isinstance(event.error, TaskTimeout) and task.overtaken is not None:
                    at = task.overtaken  # a time-out may be ruled on after its function has returned
            task.lane.last_end = at = max(at, task.began)
            self._write(
                "X",
                task.name,
                task.began,
                task.lane.number,
                cat="task",
                dur=at - task.began,
                args=task.details,
            )
        task.waiting = task.lane = None

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._fault is not None:
                raise OSError(self._fault.errno, self._fault.strerror, self._file.name)
            now = self._clock(time.monotonic())
            for serial, task in self._tasks.items():
                self._end(serial, task, now)
            self._sample()
            self._file.write("\n]}\n")
