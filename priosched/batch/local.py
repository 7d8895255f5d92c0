"""A resumable batch on SQLite whose jobs the caller schedules itself. `fetch` is built on this."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from enum import Enum
from typing import Any, Protocol

from ..events import Event
from ..jobs import BatchProgress, BatchResult, Job, JobId
from ..policy import LimitOrList
from ..scheduler import Scheduler
from ..stores.format import DONE, FAILED, PENDING, encode
from ..stores.rows import Claim, Outcome
from ..stores.spool import spool_jobs
from ..stores.sqlite.tables import BatchTables
from .config import BatchConfig
from .runner import OnProgress, ProgressReporter, Runner
from .single import SingleRunner

__all__ = ["LocalBatch", "LocalWork", "OnProgress", "Review", "open_local_batch"]


class Review(Enum):
    """What is to become of a result that an earlier call has recorded."""

    FORGET = None
    KEEP = DONE
    RUN_AGAIN = PENDING  # the result stays recorded until a new one replaces it, even if the job fails


class LocalWork(Protocol):
    """What the caller does for each job."""

    def schedule(self, id: Any) -> Future[Any]:
        """Put the job on the scheduler, with `id` as the task's id."""

    def finish(self, id: Any, future: Future[Any], record: Callable[[object], bool]) -> str | None:
        """Deal with a settled future, and return why the job has failed, if it has.

        A job that succeeds must call `record` with its result, which returns once that is on disk, or returns
        False if it could not be written. If this method then returns a failure, that replaces the result.
        """


class LocalBatch:
    """A batch whose jobs have been entered in the store, and which this process has the lock for."""

    def __init__(self, runner: SingleRunner) -> None:
        self._runner = runner
        self._running_again: set[JobId] = set()

    def rename(self, decide: Callable[[Any, Any], tuple[JobId, object] | None]) -> None:
        """Move results to other jobs of this call, unless those have results of their own.

        `decide` is called with the id and result of each job that this call omits. It returns the new id and
        the new result, or None to change nothing.
        """
        self._runner.tables.rename(decide)

    def review(self, decide: Callable[[Any, Any], Review]) -> None:
        """Call `decide` with the id and result of each job that has one, even if this call omits the job."""

        def new_state(id: Any, result: Any) -> int | None:
            if (review := decide(id, result)) is Review.RUN_AGAIN:
                self._running_again.add(id)
            state: int | None = review.value
            return state

        self._runner.tables.review(new_state)

    def report_stored(self) -> BatchProgress:
        """Return what earlier calls have done, and report it to `on_progress` at once, on this thread."""
        self._runner.reporter.report_now(progress := self._runner.tables.progress())
        return progress

    def run(self, sched: Scheduler, work: LocalWork) -> BatchResult[None]:
        """Run the jobs that have not succeeded, and then shut `sched` down."""
        executor = _LocalExecutor(self._runner, sched, work, self._running_again)
        with self._runner.reporter:
            self._runner.run(sched, executor)
        result, unrecorded = self._runner.read()[0], executor.unrecorded_errors
        skipped = [id for id in result.skipped if id not in unrecorded]
        return replace(result, errors=result.errors | unrecorded, skipped=skipped)


class _LocalExecutor:
    """Presents a `LocalWork` to the runner as a `JobExecutor`."""

    def __init__(self, runner: Runner, sched: Scheduler, work: LocalWork, running_again: set[JobId]) -> None:
        self._runner, self._work, self._running_again = runner, work, running_again
        self.unrecorded_errors: dict[JobId, str] = {}
        self._claims: dict[Hashable, Claim] = {}
        sched.on("sent", self._on_attempt)
        sched.on("retry", self._on_attempt)

    def _on_attempt(self, event: Event) -> None:
        """Let `priosched status` see what is running."""
        if (claim := self._claims.get(event.id)) is not None:
            (self._runner.begin if event.name == "sent" else self._runner.end_attempt)(claim)

    def schedule(self, claim: Claim) -> Future[Any]:
        self._claims[claim.id] = claim
        return self._work.schedule(claim.id)

    def finish(self, claim: Claim, future: Future[Any]) -> None:
        del self._claims[claim.id]
        if (error := future.exception()) is not None and not self._runner.handle_waiting_failure(error):
            return
        failure = self._work.finish(
            claim.id, future, lambda result: self._runner.record(claim, Outcome(DONE, encode(result)))
        )
        if failure is not None and claim.id in self._running_again:
            self.unrecorded_errors[claim.id], claim.outcome = failure, Outcome(FAILED, encode(failure))
        elif failure is not None:
            self._runner.record(claim, Outcome(FAILED, encode(failure)))


@contextmanager
def open_local_batch(
    path: str,
    name: str,
    jobs: Iterable[Job],
    *,
    concurrency: int,
    limits: Mapping[Hashable, LimitOrList],
    default_limit: LimitOrList | None,
    window: int,
    on_progress: OnProgress | None,
) -> Iterator[LocalBatch]:
    """Enter `jobs` in the store at `path`, as a batch that is not strict.

    A crash is never held against a job, since the jobs run none of the user's code.

    About `window` jobs are on the scheduler at once. The limits are those that the scheduler applies, and
    serve here only to give each key enough of that window.
    """
    config = BatchConfig.checked(
        name, concurrency, False, limits=limits, default_limit=default_limit, load_results=False
    )
    with ExitStack() as stack:
        with spool_jobs(jobs) as spool:
            tables = stack.enter_context(BatchTables(path, name))
            tables.submit_jobs(spool, counts_crashes=False)
        yield LocalBatch(SingleRunner(tables, config, ProgressReporter(on_progress), window))
