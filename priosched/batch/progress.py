"""Calling `on_progress` on a thread of its own, so that a slow callback holds up no job."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Self

from ..jobs import BatchProgress
from ..rules.error_log import log_error
from ..scheduler import Scheduler

OnProgress = Callable[[BatchProgress], object]

MAX_BACKLOG = 1000  # if the callback falls further behind than this, the oldest reports are skipped


class ProgressReporter:
    """Passes reports to a callback, in order. Use it as a context manager: its end waits for the last one."""

    def __init__(self, on_progress: OnProgress | None) -> None:
        self._on_progress = on_progress
        self._backlog: deque[BatchProgress] = deque(maxlen=MAX_BACKLOG)
        self._wakeup = threading.Event()
        self._is_closed = self._skips_backlog = False
        self._sched = Scheduler(1, "batch-progress")

    def __enter__(self) -> Self:
        if self._on_progress is not None:
            # The thread starts now, before the workers can reach the system's thread limit.
            delivering = self._sched.submit(self._deliver)
            if delivering.done():
                delivering.result()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._skips_backlog, self._is_closed = error is not None, True
            self._wakeup.set()
            self._sched.join()
        finally:
            self._skips_backlog = True
            self._sched.shutdown(wait=error is None)

    def report(self, progress: BatchProgress) -> None:
        if self._on_progress is not None:
            self._backlog.append(progress)
            self._wakeup.set()

    def report_now(self, progress: BatchProgress) -> None:
        """Call the callback on this thread. An exception that may come from a signal handler goes through."""
        if self._on_progress is not None:
            try:
                self._on_progress(progress)
            except Exception as error:
                log_error("on_progress raised", error)

    def _deliver(self) -> None:
        while self._backlog or not self._is_closed:
            if not self._backlog:
                self._wakeup.wait()
                self._wakeup.clear()
                continue
            progress = self._backlog.popleft()
            if not (self._skips_backlog and self._backlog):
                try:
                    self.report_now(progress)
                except BaseException as error:
                    log_error("on_progress raised", error)
