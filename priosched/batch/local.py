"""A resumable batch on SQLite whose jobs the caller schedules itself. `fetch` is built on this."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

from ..events import Event
from ..policy import LimitOrList
from ..scheduler import Scheduler
from ..storage.format import DONE, FAILED, encode
from .config import BatchConfig
from .outcome import Outcome
from .progress import OnProgress, ProgressReporter
from .runner import BatchRunner
from .spool import spool_jobs
from .sqlite import SqliteStore
from .store import Claim
from .values import BatchProgress, BatchResult, Job

__all__ = ["LocalBatch", "LocalWork", "OnProgress", "open_local_batch"]


class LocalWork(Protocol):
    """What the caller does for each job. `number` is unique among the batch's jobs."""

    def schedule(self, id: Any, number: int) -> Future[Any]:
        """Put the job on the scheduler, with `id` as the task's id."""

    def finish(
        self, id: Any, number: int, future: Future[Any], record_success: Callable[[], bool]
    ) -> str | None:
        """Deal with a settled future, and return why the job has failed, if it has.

        A job that succeeds must call `record_success`, which returns once that is on disk, or returns False
        if it could not be written. If this method then returns a failure, that replaces the success.
        """


class LocalBatch:
    """A batch whose jobs have been entered in the store, and which this process has the lock for."""

    def __init__(self, store: SqliteStore, on_progress: OnProgress | None) -> None:
        self._store = store
        self._reporter = ProgressReporter(on_progress)

    def forget(self, should_forget: Callable[[Any], bool]) -> None:
        """Forget the success of each job whose id `should_forget` selects, even if this call omits it."""
        self._store.forget(should_forget)

    def report_stored(self) -> BatchProgress:
        """Return what earlier calls have done, and report it to `on_progress` at once, on this thread."""
        self._reporter.report_now(progress := self._store.stored_progress())
        return progress

    def run(self, sched: Scheduler, work: LocalWork) -> BatchResult[None]:
        """Run the jobs that have not succeeded, and then shut `sched` down."""
        with self._reporter:
            runner = BatchRunner(self._store, sched, self._reporter)
            runner.run(_LocalExecutor(runner, work))
        return self._store.read()[0]


class _LocalExecutor:
    """Presents a `LocalWork` to the runner as a `JobExecutor`."""

    def __init__(self, runner: BatchRunner, work: LocalWork) -> None:
        self._runner, self._work = runner, work
        self._claims: dict[Hashable, Claim] = {}
        runner.sched.on("sent", self._on_attempt)
        runner.sched.on("retry", self._on_attempt)

    def _on_attempt(self, event: Event) -> None:
        """Let `priosched status` see what is running."""
        if (claim := self._claims.get(event.id)) is not None:
            (self._runner.begin if event.name == "sent" else self._runner.store.end_attempt)(claim)

    def schedule(self, claim: Claim) -> Future[Any]:
        self._claims[claim.id] = claim
        return self._work.schedule(claim.id, claim.number)

    def finish(self, claim: Claim, future: Future[Any]) -> None:
        del self._claims[claim.id]
        record_success = partial(self._runner.record, claim, Outcome(DONE, "null"))
        if (failure := self._work.finish(claim.id, claim.number, future, record_success)) is not None:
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
            store = stack.enter_context(SqliteStore(path, config, spool, window, counts_crashes=False))
        yield LocalBatch(store, on_progress)
