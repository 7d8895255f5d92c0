"""`add_jobs`: a handler adds jobs to its own batch."""

from collections.abc import Iterable
from contextvars import ContextVar

from .. import checks
from ..jobs import Job
from ..rules.cost import check_cost
from ..stores.rows import Row
from .config import BatchConfig

_additions: ContextVar["Additions"] = ContextVar("additions")


class Additions:
    """The jobs that one attempt has added. They are recorded with its result, or not at all."""

    def __init__(self, config: BatchConfig, parent: Row) -> None:
        self._config = config
        self._parent = parent
        self._rows: list[Row] | None = []  # None once the attempt has ended
        _additions.set(self)

    def add(self, jobs: Iterable[Job]) -> None:
        rows = [self._row_of(job) for job in jobs]
        if self._rows is None:
            raise RuntimeError("add_jobs was called after its job had ended")
        self._rows += rows

    def _row_of(self, job: Job) -> Row:
        if not isinstance(job, Job):
            raise checks.wrong_type("each of jobs", "a Job", job)
        row, parent = Row.of(job, position=0), self._parent
        if self._config.strict and row.rank < parent.rank:  # its own tier is over
            row = row._replace(rank=parent.rank, named=parent.named)
        self._config.check_tiers([row.rank])
        self._config.check_cost(job.id, job.key, check_cost(job.cost))
        return row

    def close(self) -> list[Row]:
        rows, self._rows = self._rows, None
        return rows or []


def add_jobs(jobs: Iterable[Job]) -> None:
    """Inside a handler, add jobs to the batch that is running, such as one for the next page.

    They are recorded in the same transaction as this job's result. So an attempt that fails adds nothing, and
    a crash loses nothing. They belong to every later call of `run_batch` for this batch.

    Args:
        jobs: The new jobs. One whose id this call already has, or that has a result, is ignored. With
            `strict`, one that is more urgent than this job runs in this job's tier.

    Raises:
        RuntimeError: The caller is not a batch's handler.
        TypeError: One of `jobs` is not a `Job`.
        ValueError: `run_batch` would have refused one of the jobs. None of them is added.
    """
    if not isinstance(jobs, Iterable):
        raise checks.wrong_type("jobs", "an iterable of Jobs", jobs)
    if (additions := _additions.get(None)) is None:
        raise RuntimeError("add_jobs can be called only inside the handler of a batch")
    additions.add(jobs)
