"""The runner: it takes claims from any store, runs them on a scheduler, and gives them back."""

from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

from ..errors import StoreError
from ..events import Event
from ..keys import path_of
from ..redaction import logger
from ..rules.feedback import RefusedTooLong
from ..scheduler import Scheduler
from ..storage.format import decode_key
from .config import BatchConfig
from .outcome import Outcome, error_text
from .progress import ProgressReporter
from .rows import Row
from .stopping import stopping_on_error
from .store import Claim, Store
from .values import BatchProgress, JobId


class JobExecutor(Protocol):
    """What a batch's jobs consist of: calls of a handler, or the requests of `fetch`."""

    def schedule(self, claim: Claim) -> Future[Any]:
        """Put a job on the runner's scheduler, with the job's id as the task's."""

    def finish(self, claim: Claim, future: Future[Any]) -> None:
        """Record the outcome of a job that was not cancelled, unless it is recorded already."""


class _StopOnInternalError:
    """Stops the batch at any error in our own code, which would otherwise be recorded as a job's failure."""

    def __init__(self, fail: Callable[[Exception], None]) -> None:
        self._fail = fail

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            self._fail(error)
        return isinstance(error, Exception)


class BatchRunner:
    """Runs one batch in this process. It is the `Runner` of its store."""

    config: BatchConfig  # the store sets it before it hands over the first job

    def __init__(self, store: Store, sched: Scheduler, reporter: ProgressReporter) -> None:
        self.store = store
        self.sched = sched
        self.is_stopped = False
        self.initial_progress = BatchProgress(0, 0, 0)  # what earlier calls have done
        self._reporter = reporter
        self._slots = 0
        self._guard = _StopOnInternalError(self._fail)
        self._fault: StoreError | None = None
        self._interrupted_ids: dict[JobId, None] = {}
        self._refused_keys: dict[Hashable, RefusedTooLong] = {}

    def run(self, executor: JobExecutor) -> None:
        """Run jobs until the store has no more, and then shut the scheduler down."""
        self._executor = executor
        try:
            with stopping_on_error(self.sched):
                self.store.serve(self)
        finally:
            if self._interrupted_ids:
                logger.warning(
                    "batch %r: these jobs saw the signal to stop and were not recorded, so they will run "
                    "again: %s",
                    self.config.name,
                    ", ".join(map(repr, self._interrupted_ids)),
                )
        if self._fault is not None:
            raise self._fault

    # The store calls these. `Runner` says what each is for.

    def on_submitted(self, progress: BatchProgress) -> None:
        self.initial_progress = progress

    def configure(self, config: BatchConfig, slots: int) -> None:
        self.config = config
        if slots != self._slots:
            self._slots = slots
            self.sched.configure(concurrency=slots)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.sched.pause()
        yield  # after an exception, the scheduler is stopped and stays paused
        self.sched.resume()

    def start(self, claim: Claim) -> None:
        future = None
        with self._guard:
            try:
                future = self._refuse(claim) or self._executor.schedule(claim)
            except RuntimeError as error:
                if "after shutdown" not in str(error):
                    raise
        if future is None:  # the scheduler has been stopped, perhaps by Ctrl-C
            self.is_stopped = True
            self.store.release(claim)
        else:
            future.add_done_callback(partial(self._finish, claim))

    def _refuse(self, claim: Claim) -> Future[Any] | None:
        """When a key's waiting tasks have failed, so do the jobs that were still waiting in the store."""
        for key in path_of(decode_key(claim.key)) if self._refused_keys else ():
            if key in self._refused_keys:
                future: Future[Any] = Future()
                future.set_exception(self._refused_keys[key])
                return future
        return None

    def add_retry_listener(self, callback: Callable[[Any], object]) -> None:
        def hook(event: Event) -> None:
            with self._guard:
                callback(event.id)

        self.sched.on("retry", hook)

    def report(self, progress: BatchProgress) -> None:
        self._reporter.report(progress)

    def join(self) -> None:
        self.sched.join()

    def stop(self) -> None:
        self.is_stopped = True
        self.sched.shutdown(wait=False, cancel_futures=True)

    # The executor calls these.

    def begin(self, claim: Claim) -> Row | None:
        """Note that an attempt is starting, and return the job's row. None if the batch has been stopped."""
        with self._guard:
            if not self.is_stopped:
                row = self.store.begin(claim)
                claim.attempts += 1
                return row
        return None

    def record(self, claim: Claim, outcome: Outcome) -> bool:
        """Store a job's outcome. False if the store has failed, which stops the batch."""
        with self._guard:
            if outcome.stops_batch and not self.store.is_shared:
                self.stop()  # a shared store itself stops handing out jobs, to every process
            self.store.record(claim, outcome)
            claim.outcome = outcome
            return True
        return False

    def note_interrupted(self, claim: Claim) -> None:
        self._interrupted_ids[claim.id] = None

    def note_timed_out(self, claim: Claim) -> None:
        """The signal that this job may have seen was not the signal to stop."""
        self._interrupted_ids.pop(claim.id, None)

    def _finish(self, claim: Claim, future: Future[Any]) -> None:
        with self._guard:
            if future.cancelled():
                self.is_stopped = True
            else:
                self._check_scheduler_error(claim, future.exception())
                self._executor.finish(claim, future)
        with self._guard:
            self.store.release(claim)

    def _check_scheduler_error(self, claim: Claim, error: BaseException | None) -> None:
        """Act on an error with which the scheduler has failed a waiting job, if it concerns others too."""
        if isinstance(error, RefusedTooLong):
            self._refused_keys[error.key] = error
        if isinstance(error, StoreError) and error.__traceback__ is None:
            raise error  # no job has raised it: the store of the rates has failed

    def _fail(self, error: Exception) -> None:
        if self._fault is None:
            self._fault = (
                error
                if isinstance(error, StoreError)
                else StoreError(f"the batch could not go on: {error_text(error)}")
            )
            if self._fault is not error:
                self._fault.__cause__ = error
        self.stop()
