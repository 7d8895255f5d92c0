"""The runner: it puts a store's jobs on a scheduler, and tells the store what has become of each."""

import os
import signal
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, Protocol, Self

from ..errors import LimitStoreFailed, SchedulerClosed, StoreError
from ..jobs import BatchProgress, BatchResult, JobId
from ..keys import path_of
from ..redaction import log_error, logger
from ..scheduler import Scheduler, begin_batch
from ..stores.format import decode_key
from ..stores.rows import Claim, Outcome, Row
from ..throttle.retry import RefusedTooLong, ServiceCall
from .config import BatchConfig
from .outcome import error_text

OnProgress = Callable[[BatchProgress], object]
Observe = Callable[[Scheduler], AbstractContextManager[object]]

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

    def begin(self, sched: Scheduler, progress: BatchProgress) -> None:
        """`Progress` also shows why the scheduler's keys wait."""
        if (watch_batch := getattr(self._on_progress, "watch_batch", None)) is not None:
            watch_batch(sched, progress)

    def report(self, progress: BatchProgress) -> None:
        if self._on_progress is not None:
            self._backlog.append(progress)
            self._wakeup.set()

    def report_now(self, progress: BatchProgress, logged: type[BaseException] = Exception) -> None:
        """Call the callback on this thread. By default, an exception from a signal handler goes through."""
        if self._on_progress is not None:
            try:
                self._on_progress(progress)
            except logged as error:
                log_error("on_progress raised", error)

    def _deliver(self) -> None:
        while self._backlog or not self._is_closed:
            if not self._backlog:
                self._wakeup.wait()
                self._wakeup.clear()
                continue
            progress = self._backlog.popleft()
            if not (self._skips_backlog and self._backlog):
                self.report_now(progress, BaseException)


class JobExecutor(Protocol):
    """What a batch's jobs consist of: calls of a handler, or the requests of `fetch`."""

    def schedule(self, claim: Claim) -> Future[Any]:
        """Put a job on the runner's scheduler, with the job's id as the task's."""

    def finish(self, claim: Claim, future: Future[Any]) -> None:
        """Record the outcome of a job that was not cancelled, unless it is recorded already."""


class _Guard:
    """Stops the batch at any error in our own code, which would otherwise be recorded as a job's failure."""

    def __init__(self, fail: Callable[[Exception], None]) -> None:
        self._fail = fail

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            self._fail(error)
        return isinstance(error, Exception)


class Runner(ABC):
    """Runs one batch in this process. Each kind of store has a subclass, which gets the jobs from it."""

    retries_in_store = False  # whether a job goes back to the store for each retry
    limit_store: Any  # what its scheduler needs in order to share its rates through the store
    sched: Scheduler

    def __init__(self, config: BatchConfig, reporter: ProgressReporter) -> None:
        self.config, self.reporter = config, reporter
        self.is_stopped = False
        self.interrupted_ids: dict[JobId, None] = {}  # the jobs that have seen the signal to stop
        self._refusals: dict[Hashable, Exception] = {}  # the keys whose jobs are to fail without an attempt
        self._fault: StoreError | None = None
        self._guard = _Guard(self._fail)

    @abstractmethod
    def _serve(self) -> None:
        """Pass jobs to `_start` until the batch has ended."""

    @abstractmethod
    def _release(self, claim: Claim) -> None:
        """Take back a claim that has ended, with or without an outcome."""

    @abstractmethod
    def read(self) -> tuple[BatchResult[Any], str | None]:
        """After `run`: the batch's result, and the `stop_reason` that has ended it early, if one has."""

    @abstractmethod
    def record_stop(self) -> None:
        """The process is about to die on purpose. See that this counts as no job's crash."""

    def _note_initial_progress(self, progress: BatchProgress) -> None:
        """`progress` is what earlier calls have done."""
        self.config.warn_of_stored_results(progress)
        self.reporter.begin(self.sched, progress)

    def _note_attempt(self, claim: Claim) -> Row:
        """An attempt is starting. Return the job's row with its data."""
        return claim.row

    def end_attempt(self, claim: Claim) -> None:  # noqa: B027 (only SQLite needs to know)
        """The job is not running any more. This may be called twice."""

    def _save(self, claim: Claim, outcome: Outcome) -> None:  # noqa: B027
        """Store an outcome, unless `_release` does. No job starts in its slot until it is on disk."""

    def note_failure(self, claim: Claim, call: ServiceCall) -> None:  # noqa: B027
        """The job's last attempt here has failed. Other processes may need to know what has followed."""

    def run(self, sched: Scheduler, executor: JobExecutor, observe: Observe = nullcontext) -> None:
        """Run jobs until the store has no more, and then shut the scheduler down."""
        self.sched, self._executor = sched, executor
        self._link = begin_batch(sched)
        try:
            with observe(sched), sched:
                try:
                    self._serve()
                except BaseException as error:
                    if not isinstance(error, KeyboardInterrupt):  # it stops the batch, as Ctrl-C does
                        sched.interrupt()
                    raise
        finally:
            if self.interrupted_ids:
                logger.warning(
                    "batch %r: these jobs saw the signal to stop and were not recorded, so they will run "
                    "again: %s",
                    *(self.config.name, ", ".join(map(repr, self.interrupted_ids))),
                )
        if self._fault is not None:
            raise self._fault

    def _fail(self, error: Exception) -> None:
        if self._fault is None and isinstance(error, StoreError):
            self._fault = error
        elif self._fault is None:
            self._fault = StoreError(f"the batch could not go on: {error_text(error)}")
            self._fault.__cause__ = error
        self.stop()

    def stop(self) -> None:
        self.is_stopped = True
        self.sched.shutdown(wait=False, cancel_futures=True)

    def _start(self, claim: Claim) -> Future[Any] | None:
        """Run a job when its turn comes, and then release its claim."""
        future = None
        with self._guard, suppress(SchedulerClosed):
            future = self._refusal_of(claim) or self._executor.schedule(claim)
        if future is None:  # the scheduler has been stopped, perhaps by Ctrl-C
            self.is_stopped = True
            self._release(claim)
        else:
            future.add_done_callback(partial(self._finish, claim))
        return future

    def _refusal_of(self, claim: Claim) -> Future[Any] | None:
        """When a key's waiting tasks have failed, so do the jobs that were still waiting in the store."""
        for key in path_of(decode_key(claim.key)) if self._refusals else ():
            if (error := self._refusals.get(key)) is not None:
                return failed_future(error)
        return None

    def _finish(self, claim: Claim, future: Future[Any]) -> None:
        with self._guard:
            if not future.cancelled():
                self._executor.finish(claim, future)
            elif not claim.is_recalled:
                self.is_stopped = True
        claim.task = None  # which would otherwise be a reference cycle
        with self._guard:
            self._release(claim)

    # The executor calls these.

    def begin(self, claim: Claim) -> Row | None:
        """Note that an attempt is starting, and return the job's row. None if the batch has been stopped."""
        with self._guard:
            if not self.is_stopped:
                row = self._note_attempt(claim)
                claim.attempts += 1
                return row
        return None

    def record(self, claim: Claim, outcome: Outcome) -> bool:
        """Store a job's outcome. False if the store has failed, which stops the batch."""
        with self._guard:
            self._save(claim, outcome)
            claim.outcome = outcome
            return True
        return False

    def handle_waiting_failure(self, error: BaseException) -> bool:
        """Act on an error that a job got while it waited, and return whether it is to be recorded."""
        if isinstance(error, RefusedTooLong):
            self._refusals[error.key] = error
        if isinstance(error, LimitStoreFailed):
            raise error
        return True


def failed_future(error: Exception) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_exception(error)
    return future


def _stop_and_die(runner: Runner, number: int, frame: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        runner.record_stop()
    finally:
        signal.raise_signal(signal.SIGTERM)
        os._exit(128 + signal.SIGTERM)  # that signal cannot end the first process of a container


def _remove_sigterm_handler() -> None:
    if getattr(signal.getsignal(signal.SIGTERM), "func", None) is _stop_and_die:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_remove_sigterm_handler)


@contextmanager
def recording_sigterm(runner: Runner) -> Iterator[None]:
    """If SIGTERM is going to kill the process, have the runner record the stop first."""
    is_main = threading.current_thread() is threading.main_thread()
    if is_installed := is_main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, partial(_stop_and_die, runner))
    try:
        yield
    finally:
        if is_installed:
            _remove_sigterm_handler()
