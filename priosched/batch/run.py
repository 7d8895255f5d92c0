"""The public functions for batches: they check their arguments, and put a store and the runner together."""

import inspect
import logging
import shlex
import threading
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from .. import checks
from ..errors import StoreError
from ..policy import MAX_OUTAGE, MAX_PAUSE, LimitOrList, Retry
from ..rules.redaction import redact
from ..scheduler import Scheduler
from ..storage.format import encode
from ..storage.location import Location, backend_for, is_postgres
from .config import BatchConfig, check_name
from .handler import Handler, HandlerExecutor
from .progress import OnProgress, ProgressReporter
from .runner import BatchRunner
from .spool import spool_jobs
from .store import Backend, Store
from .values import BatchError, BatchResult, BatchStatus, Job, JobId, check_id

logger = logging.getLogger("priosched")


def _backend_for(store: Location) -> tuple[Backend, str]:
    return backend_for("store", store, "priosched.batch")


def _check_handler(handler: Handler) -> None:
    if not callable(handler):
        raise checks.not_callable("handler", handler)
    if inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler):
        raise TypeError("handler must return its result: the body of a generator would never run")


def _run(
    store: Store, location: str, config: BatchConfig, handler: Handler, reporter: ProgressReporter
) -> HandlerExecutor:
    limits: dict[str, Any] = {}
    if not store.is_shared:
        table = config.limits
        limit_store = location if table.has_rates() else None
        limits = {"limits": table.limits, "default_limit": table.default_limit, "limit_store": limit_store}
    runner = BatchRunner(store, Scheduler(1, "batch", **limits, **vars(config.patience)), reporter)
    shown = "STORE" if store.is_shared else shlex.quote(location)  # a URL may hold a password
    executor = HandlerExecutor(
        runner, handler, f"priosched reset {shown} --name={shlex.quote(config.name)} --failed"
    )
    runner.run(executor)
    return executor


def run_batch(
    handler: Handler,
    jobs: Iterable[Job],
    *,
    store: Location,
    name: str,
    concurrency: int | Mapping[Any, int] = 8,
    strict: bool = True,
    retry: Retry | int | None = 3,
    limits: Mapping[Any, LimitOrList] | None = None,
    default_limit: LimitOrList | None = None,
    max_pause: float = MAX_PAUSE,
    max_outage: float = MAX_OUTAGE,
    on_progress: OnProgress | None = None,
) -> BatchResult:
    """Call `handler(job)` for each job that has no recorded result yet, the most urgent first.

    Each result is recorded as it comes. So after a crash, the same call runs only what is left.

    Args:
        handler: It is given a `Job`, and returns that job's result, which must be convertible to JSON. It may
            be a coroutine function.
        jobs: The jobs. They are all read, and checked, before the first one starts.
        store: The path of a SQLite file, which is created if need be, or a `postgresql://` URL.
        name: The batch's name in the store. The same name resumes a batch, and a new one starts afresh.
        concurrency: How many jobs run at once in this process. With `strict`, it may be a mapping that has a
            number for each priority.
        strict: Whether a job starts only when all jobs of higher priority have succeeded.
        retry: How a job that raises is retried: a `Retry`, or a number of retries.
        limits: A `Limit`, or a list of them, for each `Job.key` that it names. Spending is recorded in the
            store, so a resumed batch gets no fresh quota, and all batches in one store share a key's rate.
        default_limit: The same for each key that is not in `limits`. Jobs with no key share one such limit.
        max_pause: The most seconds for which a key's jobs wait when their service throttles them.
        max_outage: The most seconds for which a key's jobs wait when their service is down.
        on_progress: It is called with a `BatchProgress` after each job, in order, on a thread of its own.
            Jobs that other processes finish may be reported together.

    Returns:
        The results of these jobs, including those from earlier calls.

    Raises:
        BatchError: Some job has no result. The error's `result` has everything else.
        StoreError: The store has refused the batch, or has failed.
    """
    _check_handler(handler)
    if on_progress is not None and not callable(on_progress):
        raise checks.not_callable("on_progress", on_progress)
    config = BatchConfig.checked(
        name, concurrency, strict, retry, limits, default_limit, max_pause=max_pause, max_outage=max_outage
    )
    backend, location = _backend_for(store)
    with spool_jobs(jobs) as spool:
        config.check_tiers(spool.ranks)
        config.check_limits(spool)
        with ProgressReporter(on_progress) as reporter, backend.open_store(location, config, spool) as opened:
            executor = _run(opened, location, config, handler, reporter)
            result, stop_reason = opened.read()
    result = replace(result, started=executor.started)
    if 0 < result.total == executor.runner.initial_progress.completed:
        logger.warning(
            "batch %r was already complete, so none of its %d jobs ran and the results are the stored ones. "
            "To run them again, give the batch a new name, such as one with the date, or reset the jobs.",
            name,
            result.total,
        )
    if result.completed == result.total:
        return result
    counts = f"{result.completed} of {result.total} jobs completed, {len(result.errors)} failed"
    first = next((f"job {id!r}: {error}" for id, error in result.errors.items()), "it was stopped")
    why = redact(stop_reason or first)  # the id in it may be a URL
    raise BatchError(f"batch {name!r}: {counts}, {len(result.skipped)} skipped; {why}", result)


def run_worker(
    handler: Handler,
    *,
    store: str,
    name: str,
    concurrency: int | None = None,
    stop: threading.Event | None = None,
) -> None:
    """Work on a batch in a PostgreSQL store whenever it has jobs, which another process supplies.

    Args:
        handler: As for `run_batch`.
        store: The `postgresql://` URL.
        name: The batch's name. It need not exist yet.
        concurrency: How many jobs run at once in this process. By default, it is the batch's own.
        stop: When this is set, the running jobs finish and the call returns. Without it, the call never
            returns.

    Raises:
        StoreError: The store has failed, or the batch has a `Retry(on=...)`, which a worker cannot know.
    """
    _check_handler(handler)
    config = BatchConfig.checked(name, 1 if concurrency is None else concurrency, strict=True)
    backend, location = backend_for("store", store, "priosched.batch")
    if not is_postgres(location):
        raise ValueError("a worker's store must be a postgresql:// URL: a file serves one process")
    with backend.WorkerStore(location, name, concurrency, stop or threading.Event()) as opened:
        _run(opened, location, config, handler, ProgressReporter(None))


def batch_status(store: Location) -> list[BatchStatus]:
    """Return the counts and errors of every batch in a store. This works while they run, and never writes.

    Args:
        store: The path of the SQLite file, or the `postgresql://` URL.

    Raises:
        StoreError: The store cannot be read.
    """
    backend, location = _backend_for(store)
    return backend.status(location)


class StoredBatch:
    """One batch in a store, as `open_batch` returns it. It holds no file or connection between calls.

    Args:
        store: The path of the SQLite file, or the `postgresql://` URL.
        name: The batch's name.
    """

    def __init__(self, store: Location, name: str) -> None:
        check_name(name)
        self.name = name
        self._backend, self._location = _backend_for(store)
        if not self._backend.has_batch(self._location, name):
            raise StoreError(f"the store has no batch named {name!r}")

    def reset(self, ids: Iterable[JobId]) -> None:
        """Forget the outcomes of some jobs, so that the next call of `run_batch` runs them.

        Args:
            ids: The ids of the jobs, which may have completed or failed.

        Raises:
            KeyError: The batch has no job with one of these ids. Nothing is reset.
            StoreError: The batch is running.
        """
        if isinstance(ids, (str, bytes)) or not isinstance(ids, Iterable):
            raise checks.wrong_type("ids", "a list of job ids", ids)
        self._backend.reset(self._location, self.name, [encode(check_id(id)) for id in ids])


def open_batch(store: Location, name: str) -> StoredBatch:
    """Open a batch that `run_batch` has recorded, without running it.

    Args:
        store: The path of the SQLite file, or the `postgresql://` URL.
        name: The batch's name.

    Raises:
        StoreError: The store cannot be read, or has no such batch.
    """
    return StoredBatch(store, name)
