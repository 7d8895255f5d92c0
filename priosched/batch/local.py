"""A resumable batch on SQLite whose jobs the caller schedules itself. `fetch` is built on this."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum
from functools import cache
from operator import itemgetter
from typing import Any, Protocol, cast

from ..events import Event
from ..jobs import JobId
from ..scheduler import Scheduler
from ..stores.format import DONE, FAILED, PENDING, encode
from ..stores.rows import Claim, Outcome, Row, rank_of
from ..stores.sqlite.tables import BatchTables
from .config import BatchConfig
from .runner import OnProgress, ProgressReporter, failed_future
from .single import SingleRunner

Jobs = Iterable[tuple[str, float, Hashable]]  # each job's id, priority and key; no id may come twice

__all__ = ["LocalBatch", "LocalWork", "OnProgress", "Review", "open_local_batch"]
_WINDOW = 3000  # roughly how many jobs are handed to the scheduler at a time


class Review(Enum):
    """What is to become of a result that an earlier call has recorded."""

    FORGET = None
    KEEP = DONE
    RUN_AGAIN = PENDING  # the result stays recorded until a new one replaces it, even if the job fails


class LocalWork(Protocol):
    """What the caller does for each job."""

    def upgrade(self, id: Any, result: Any) -> tuple[JobId, object] | None:
        """Return a new id and result for a job that this call omits, or None to change nothing.

        The result then moves to the job with that id, unless that has a result of its own.
        """

    def review(self, id: Any, result: Any) -> Review:
        """Say what is to become of a recorded result, even if this call omits its job."""

    def schedule(self, id: Any) -> Future[Any]:
        """Put the job on the scheduler, with `id` as the task's id. An `OSError` fails only this job."""

    def finish(self, id: Any, future: Future[Any], record: Callable[[object], bool]) -> str | None:
        """Deal with a settled future, and return why the job has failed, if it has.

        A job that succeeds must call `record` with its result, which returns once that is on disk, or returns
        False if it could not be written. If this method then returns a failure, that replaces the result.
        """


class LocalBatch:
    """A batch that this process has the lock for. It presents a `LocalWork` to the runner as its executor."""

    def __init__(self, runner: SingleRunner) -> None:
        self._runner = runner
        self._claims: dict[Hashable, Claim] = {}  # of the jobs that are on the scheduler
        self._running_again: set[JobId] = set()
        self._unrecorded_errors: dict[JobId, str] = {}

    def prepare(self, work: LocalWork) -> None:
        """Have `work` go through the recorded results. Then report them to `on_progress`, on this thread."""
        self._work, tables = work, self._runner.tables
        tables.rename(work.upgrade)
        tables.review(self._new_state)
        self._runner.reporter.report_now(tables.progress())

    def _new_state(self, id: JobId, result: Any) -> int | None:
        if (review := self._work.review(id, result)) is Review.RUN_AGAIN:
            self._running_again.add(id)
        return cast(int | None, review.value)

    def run(self, sched: Scheduler) -> dict[JobId, str]:
        """Run the jobs that have not succeeded, and shut `sched` down. Return the reason for each failure."""
        sched.on("sent", self._on_attempt)
        sched.on("retry", self._on_attempt)
        with self._runner.reporter:
            self._runner.run(sched, self)
        result = self._runner.read()[0]
        return dict.fromkeys(result.skipped, "it was cancelled") | result.errors | self._unrecorded_errors

    def _on_attempt(self, event: Event) -> None:
        """Let `priosched status` see what is running."""
        if (claim := self._claims.get(event.id)) is not None:
            claim.task = event.task
            (self._runner.begin if event.name == "sent" else self._runner.end_attempt)(claim)

    def schedule(self, claim: Claim) -> Future[Any]:
        self._claims[id := claim.id] = claim
        try:
            return self._work.schedule(id)
        except OSError as error:
            return failed_future(error)

    def finish(self, claim: Claim, future: Future[Any]) -> None:
        del self._claims[id := claim.id]
        if (error := future.exception()) is not None and not self._runner.handle_waiting_failure(error):
            return
        failure = self._work.finish(
            id, future, lambda result: self._runner.record(claim, Outcome(DONE, encode(result)))
        )
        if failure is not None and id in self._running_again:
            self._unrecorded_errors[id], claim.outcome = failure, Outcome(FAILED, encode(failure))
        elif failure is not None:
            self._runner.record(claim, Outcome(FAILED, encode(failure)))


def _rows(jobs: Jobs) -> Iterator[Row]:
    """The rows come in the order of their ids, because SQLite then enters them in half the time."""
    encode_key, numbered = cache(encode), [(*job, position) for position, job in enumerate(jobs)]
    for id, priority, key, position in sorted(numbered, key=itemgetter(0)):
        yield Row(encode(id), "null", encode_key(key), rank_of(priority), False, position, "1")


@contextmanager
def open_local_batch(
    path: str, name: str, jobs: Jobs, concurrency: int, on_progress: OnProgress | None, **limits: Any
) -> Iterator[LocalBatch]:
    """Enter `jobs` in the store at `path`, as a batch that is not strict.

    A crash is never held against a job, since the jobs run none of the user's code.

    `limits` has the `limits` and the `default_limit` that the scheduler applies. They serve here only to give
    each key a large enough share of the jobs that are on the scheduler.
    """
    config = replace(BatchConfig.checked(name, concurrency, False, **limits), load_results=False)
    with BatchTables(path, name) as tables:
        tables.submit_jobs(_rows(jobs), counts_crashes=False)
        yield LocalBatch(SingleRunner(tables, config, ProgressReporter(on_progress), _WINDOW))
