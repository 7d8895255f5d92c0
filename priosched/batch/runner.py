"""The runner: it takes claims from any store, runs them on a scheduler, and gives them back."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Protocol

from ..events import Event
from ..scheduler import Scheduler
from .config import BatchConfig
from .rows import Row
from .store import Claim, Outcome, Store
from .values import BatchProgress, JobId, StoreError

OnProgress = Callable[[BatchProgress], object]

logger = logging.getLogger("priosched")


class JobExecutor(Protocol):
    """What a batch's jobs consist of: calls of a handler, or the requests of `fetch`."""

    def schedule(self, claim: Claim) -> Future[Any]:
        """Put a job on the runner's scheduler, with the job's id as the task's."""

    def finish(self, claim: Claim, future: Future[Any]) -> None:
        """Record whatever is not yet recorded of a job whose future has settled, and was not cancelled."""


@contextmanager
def stopping_on_error(sched: Scheduler) -> Iterator[None]:
    """Like `with sched`, except that any exception stops the scheduler as Ctrl-C does."""
    with sched:
        try:
            yield
        except KeyboardInterrupt:
            raise
        except BaseException:
            sched.interrupt()
            raise


class _Guard:
    """Stops the batch at any error in our own code, which would otherwise pass for a job's failure."""

    def __init__(self, fail: Callable[[Exception], None]) -> None:
        self._fail = fail

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            self._fail(error)
        return isinstance(error, Exception)


class BatchRunner:
    """Runs one batch in this process. It is the `Consumer` of its store."""

    config: BatchConfig  # the store sets it before it hands over the first job

    def __init__(self, store: Store, sched: Scheduler, on_progress: OnProgress | None) -> None:
        self.store = store
        self.sched = sched
        self.is_stopped = False
        self.earlier = BatchProgress(0, 0, 0)  # what earlier calls have done
        self._on_progress = on_progress
        self._reporter = Scheduler(1, "batch-progress")  # so that a slow `on_progress` holds no job's slot
        self._slots = 0
        self._guard = _Guard(self._fail)
        self._fault: StoreError | None = None
        self._cut_short: list[JobId] = []

    def run(self, executor: JobExecutor) -> None:
        """Run jobs until the store has no more, and then shut the scheduler down."""
        self._executor = executor
        try:
            with stopping_on_error(self._reporter), stopping_on_error(self.sched):
                if self._on_progress is not None:
                    self._reporter.submit(int).result()  # it gets its thread before the workers take them all
                self.store.serve(self)
        finally:
            if self._cut_short:
                logger.warning(
                    "batch %r: these jobs saw the signal to stop and were not recorded, so they will run "
                    "again: %s",
                    self.config.name,
                    ", ".join(map(repr, self._cut_short)),
                )
        if self._fault is not None:
            raise self._fault

    # The store calls these. `Consumer` says what each is for.

    def entered(self, progress: BatchProgress) -> None:
        self.earlier = progress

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
        try:
            future = self._executor.schedule(claim)
        except RuntimeError:  # the scheduler has been stopped, perhaps by Ctrl-C
            self.is_stopped = True
            self.store.release(claim)
        else:
            future.add_done_callback(partial(self._finish, claim))

    def on_retry(self, callback: Callable[[Any], object]) -> None:
        def hook(event: Event) -> None:
            with self._guard:
                callback(event.id)

        self.sched.on("retry", hook)

    def report(self, progress: BatchProgress) -> None:
        if self._on_progress is not None:
            with suppress(RuntimeError):  # it has been stopped
                self._reporter.submit(_call_and_log, self._on_progress, progress)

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
                claim.was_started = True
                return row
        return None

    def record(self, claim: Claim, outcome: Outcome) -> None:
        with self._guard:
            claim.outcome = outcome
            try:
                self.store.record(claim)
            except BaseException:
                claim.outcome = None
                raise

    def note_cut_short(self, claim: Claim) -> None:
        self._cut_short.append(claim.id)

    def _finish(self, claim: Claim, future: Future[Any]) -> None:
        with self._guard:
            if future.cancelled():
                self.is_stopped = True
            else:
                self._executor.finish(claim, future)
        with self._guard:
            self.store.release(claim)

    def _fail(self, error: Exception) -> None:
        if self._fault is None:
            self._fault = (
                error
                if isinstance(error, StoreError)
                else StoreError(f"the batch could not go on: {error!r}")
            )
            if self._fault is not error:
                self._fault.__cause__ = error
        self.stop()


def _call_and_log(on_progress: OnProgress, progress: BatchProgress) -> None:
    try:
        on_progress(progress)
    except BaseException:
        logger.exception("on_progress raised")
