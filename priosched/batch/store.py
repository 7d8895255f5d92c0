"""What the runner needs of a store, and a store of the runner.

A store keeps the jobs and their outcomes, and says which jobs are next. It hands each to the runner as a
`Claim`, and gets the claim back with an outcome. Running jobs, deciding on retries, reporting progress and
stopping are the runner's work, whatever the store.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ..rules.retry import Decision, RetryCounts
from .config import BatchConfig
from .conversion import encode
from .rows import FAILED, UNSTORABLE, Row, decode, error_text
from .spool import JobSpool
from .values import BatchProgress, BatchResult, BatchStatus, JobId


class Outcome(NamedTuple):
    """How a job has ended."""

    state: int
    value: str  # the result or the error's text, as JSON

    @classmethod
    def of_error(cls, error: BaseException) -> "Outcome":
        return cls(FAILED, encode(error_text(error)))


@dataclass(eq=False, slots=True)
class Claim:
    """A job that this process has been given to run. One with no outcome and no decision is left unfinished."""

    number: int  # the store's own number for the job
    row: Row
    key: str  # as JSON; it is the row's, unless `Requeue` has changed it
    earlier_attempts: int = 0
    retry_counts: RetryCounts = RetryCounts()  # noqa: RUF009 (it is immutable)
    was_started: bool = False
    outcome: Outcome | None = None
    decision: Decision | None = None  # what follows a failed attempt; only a shared store is given this

    @property
    def id(self) -> JobId:
        id: JobId = decode(self.row.id)
        return id

    @property
    def stop_reason(self) -> str | None:
        """Why the batch must start no more jobs, if this job's outcome means that."""
        if self.outcome is None or self.outcome.state != UNSTORABLE:
            return None
        return f"job {self.id!r}: {decode(self.outcome.value)}"


class Consumer(Protocol):
    """The runner, as a store sees it. Any thread may call it."""

    def entered(self, progress: BatchProgress) -> None:
        """This call's jobs are in the store, and `progress` is what earlier calls have done of them."""

    def configure(self, config: BatchConfig, slots: int) -> None:
        """Use these settings for the jobs that follow."""

    def paused(self) -> AbstractContextManager[None]:
        """Start none of the jobs that are handed over within this block before its end."""

    def start(self, claim: Claim) -> None:
        """Run a job when its turn comes, and then `release` the claim."""

    def on_retry(self, callback: Callable[[JobId], object]) -> None:
        """Have `callback` called whenever a job begins to wait for a retry."""

    def report(self, progress: BatchProgress) -> None:
        """One or more jobs have ended."""

    def join(self) -> None:
        """Wait until every claim has been released."""

    def stop(self) -> None:
        """Start no more jobs, and release the claims that wait."""

    @property
    def is_stopped(self) -> bool: ...


class Store(AbstractContextManager["Store"], Protocol):
    """One batch in a store, open for running."""

    # Whether other processes may work on the batch too. Such a store applies the limits itself, hands a job
    # over only when it may start, and takes it back for each retry. Any other hands over many jobs at once,
    # and leaves their order, limits and retries to the runner's scheduler.
    is_shared: bool

    def serve(self, consumer: Consumer) -> None:
        """Hand over jobs until the batch has ended. An exception that leaves this stops the hand-over."""

    def begin(self, claim: Claim) -> Row:
        """Note that an attempt is starting, and return the job's row with its data."""

    def record(self, claim: Claim) -> None:
        """Store the claim's outcome. No other job starts in its slot until that is on disk."""

    def release(self, claim: Claim) -> None:
        """Take back a claim that the runner has finished with."""

    def read(self) -> tuple[BatchResult, str | None]:
        """After `serve`: the batch's result, and the `stop_reason` that has ended it early, if one has."""


class StoreKind(Protocol):
    """A kind of store, which is a package with these functions. `place` is the path or the URL."""

    def open_store(self, place: str, config: BatchConfig, jobs: JobSpool) -> Store: ...

    def status(self, place: str) -> list[BatchStatus]: ...

    def has_batch(self, place: str, name: str) -> bool: ...

    def reset(self, place: str, name: str, ids: list[str]) -> None:
        """Forget the outcomes of the jobs that have these ids, which are JSON text: all of them, or none."""
