"""What the runner needs of a store, and a store of the runner.

A store keeps the jobs, their outcomes and the counts of those, and says which jobs may run next. It hands
each job to the runner as a `Claim`, and gets the claim back when the job has ended. The runner, with its
`JobExecutor`, runs the jobs, decides on retries, reports progress and stops the batch, in the same way for
every store.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, Self

from ..redaction import shown
from ..rules.cost import CostArgument
from ..rules.retry import Decision, RetryCounts
from ..storage.format import decode
from .config import BatchConfig
from .outcome import Outcome
from .rows import Row
from .spool import JobSpool
from .values import BatchProgress, BatchResult, BatchStatus, FailedJob, JobId, RunningJob


@dataclass(eq=False, slots=True)
class Claim:
    """A job that this process has been given to run. If it is released with no outcome, it stays pending."""

    number: int  # the store's own number for the job
    row: Row
    key: str  # as JSON; it is the row's, unless `Requeue` has changed it
    earlier_attempts: int = 0
    retry_counts: RetryCounts = RetryCounts()  # noqa: RUF009 (it is immutable)
    attempts: int = 0  # in this process
    final_cost: CostArgument | None = None  # what the latest attempt was charged in the end
    outcome: Outcome | None = None
    # These two are set if the latest attempt has failed. The decision is for a shared store to carry out.
    if_given_up: Outcome | None = None
    decision: Decision | None = None

    @property
    def id(self) -> JobId:
        id: JobId = decode(self.row.id)
        return id

    @property
    def was_started(self) -> bool:
        return self.attempts > 0

    @property
    def stop_reason(self) -> str | None:
        """Why the batch must start no more jobs, if this job's outcome means that."""
        if self.outcome is None or not self.outcome.stops_batch:
            return None
        return f"job {shown(self.id)}: {decode(self.outcome.value)}"


PAGE_ROWS, PAGE_BYTES = 2000, 8_000_000  # a page of results ends at either


class Runner(Protocol):
    """The runner, as a store sees it. Any thread may call it."""

    def on_submitted(self, progress: BatchProgress) -> None:
        """This call's jobs are in the store. `progress` counts the outcomes that earlier calls recorded."""

    def configure(self, config: BatchConfig, slots: int) -> None:
        """Use these settings for the jobs that follow."""

    def paused(self) -> AbstractContextManager[None]:
        """Jobs that are handed over inside this block start only after it ends."""

    def start(self, claim: Claim) -> None:
        """Run a job when its turn comes, and then `release` the claim."""

    def add_retry_listener(self, callback: Callable[[JobId], object]) -> None:
        """Have `callback` called whenever a job begins to wait for a retry."""

    def report(self, progress: BatchProgress) -> None:
        """One or more jobs have ended."""

    def join(self) -> None:
        """Wait until every claim has been released."""

    @property
    def is_stopped(self) -> bool: ...


class Store(AbstractContextManager["Store"], Protocol):
    """One batch in a store, open for running."""

    # Whether other processes may work on the batch too. Such a store applies the limits itself, hands a job
    # over only when it may start, and takes it back for each retry. A store that is not shared hands over
    # many jobs at once, and leaves their order, limits and retries to the runner's scheduler.
    is_shared: bool

    def serve(self, runner: Runner) -> None:
        """Hand over jobs until the batch has ended. An exception that leaves this stops the hand-over."""

    def begin(self, claim: Claim) -> Row:
        """Note that an attempt is starting, and return the job's row with its data."""

    def end_attempt(self, claim: Claim) -> None:
        """Note that the job is not running any more. This may be called twice."""

    def record(self, claim: Claim, outcome: Outcome) -> None:
        """Store an outcome, now or after `release`. No other job starts in the slot until it is on disk."""

    def release(self, claim: Claim) -> None:
        """Take back a claim that the runner has finished with."""


class StoreWithResult(Store, Protocol):
    """The store of a call of `run_batch`, which unlike a worker has a result."""

    def __enter__(self) -> Self: ...

    def read(self) -> tuple[BatchResult[Any], str | None]:
        """After `serve`: the batch's result, and the `stop_reason` that has ended it early, if one has."""


class Backend(Protocol):
    """A kind of store, which is a package with these functions. `location` is the path or the URL."""

    def open_store(self, location: str, config: BatchConfig, jobs: JobSpool) -> StoreWithResult: ...

    def status(self, location: str) -> list[BatchStatus]: ...

    def has_batch(self, location: str, name: str) -> bool: ...

    def results(self, location: str, name: str, after: int) -> list[tuple[int, str, str]]:
        """The number, id and result of the next completed jobs. There are so few that they fit in memory."""

    def result(self, location: str, name: str, id: str) -> str | None: ...

    def failures(self, location: str, name: str, after: int) -> list[tuple[int, FailedJob]]:
        """The next failed jobs, each with its number."""

    def running(self, location: str, name: str) -> list[RunningJob]: ...

    def delete(self, location: str, name: str) -> None: ...

    def reset(self, location: str, name: str, ids: list[str]) -> None:
        """Forget the outcomes of the jobs that have these ids, which are JSON text: all of them, or none."""
