"""The public functions for batches: they check their arguments, and put a store and the runner together."""

import inspect
import shlex
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Required, TypedDict, Unpack, overload

from .. import checks
from ..events import task_name
from ..jobs import BatchError, BatchResult, Job, JobId
from ..policy import MAX_PAUSE, LimitOrList, Retry
from ..redaction import redact
from ..scheduler import Scheduler
from ..stores import Location, checked_location, is_postgres, module_for
from ..stores.spool import JobSpool
from .config import BatchConfig
from .handler import MOST_HANGING, Handler, HandlerExecutor
from .runner import Observe, OnProgress, ProgressReporter, Runner, recording_sigterm


def check_handler(handler: Callable[[Any], object], name: str = "handler") -> None:
    checks.function(name, handler)
    if inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler):
        raise TypeError(f"{name} must return its result: the body of a generator would never run")


def name_of(handler: Callable[..., object]) -> str:
    return name_of(handler.func) if isinstance(handler, partial) else task_name(handler)


def _run(runner: Runner, location: str, handler: Handler, observe: Observe = nullcontext) -> int:
    """Returns how many jobs have started."""
    shown = "STORE" if is_postgres(location) else shlex.quote(location)  # a URL may hold a password
    command = f"priosched reset {shown} --name={shlex.quote(runner.config.name)} --failed"
    executor = HandlerExecutor(runner, handler, command)
    settings = runner.config.scheduler_settings(limit_store=runner.limit_store)
    sched = Scheduler(1, "batch", max_abandoned=MOST_HANGING, **settings)
    with recording_sigterm(runner):
        runner.run(sched, executor, observe)
    return executor.started


class _Options(TypedDict, total=False):
    """The keywords of `run_batch` that have no bearing on the type of its result."""

    store: Required[Location]
    name: Required[str]
    concurrency: int | Mapping[Any, int]
    strict: bool
    retry: Retry | int | None
    limits: Mapping[Any, LimitOrList] | None
    default_limit: LimitOrList | None
    max_pause: float
    max_outage: float | None
    attempt_timeout: float | None
    on_progress: OnProgress | None
    observe: Observe


@overload
def run_batch(
    handler: Handler, jobs: Iterable[Job], *, load_results: Literal[True] = True, **options: Unpack[_Options]
) -> BatchResult: ...


@overload
def run_batch(
    handler: Handler, jobs: Iterable[Job], *, load_results: bool, **options: Unpack[_Options]
) -> BatchResult[dict[JobId, Any] | None]: ...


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
    max_outage: float | None = None,
    attempt_timeout: float | None = None,
    load_results: bool = True,
    on_progress: OnProgress | None = None,
    observe: Observe = nullcontext,
) -> BatchResult[Any]:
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
        max_outage: The most seconds for which a key's jobs wait when their service is down. 0 means no wait.
            With None, it depends on how many jobs remain: usually a minute for a few, and up to an hour.
        attempt_timeout: How many seconds one attempt may take. It is then signalled, and has failed. If it
            has not returned a second later, it is left behind and not retried in this call.
        load_results: Whether to read all the results into memory at the end. With False, the returned
            `results` is None, and `open_batch(store, name).results()` gives them one at a time.
        on_progress: It is called with a `BatchProgress` after each job, in order, on a thread of its own.
            Jobs that other processes finish may be reported together.
        observe: It is called with the batch's scheduler, and returns a context manager inside which the jobs
            run. Use it to attach `trace`, or to read `metrics()`.

    Returns:
        The results of these jobs, including those from earlier calls.

    Raises:
        BatchError: Some job has no result. The error's `result` has everything else.
        StoreError: The store has refused the batch, or has failed.
    """
    check_handler(handler)
    if on_progress is not None and not callable(on_progress):
        raise checks.not_callable("on_progress", on_progress)
    checks.function("observe", observe)
    settings = {"limits": limits, "default_limit": default_limit, "max_pause": max_pause}
    config = BatchConfig.checked(name, concurrency, strict, retry=retry, max_outage=max_outage, **settings)
    config.attempt_timeout = checks.time_limit("attempt_timeout", attempt_timeout)
    config.handler_name, config.load_results = name_of(handler), bool(load_results)
    location = checked_location("store", store)
    open_runner = module_for(location, "batch.single", "batch.cluster").open_runner
    with closing(JobSpool()) as spool:
        spool.add(jobs)
        config.check_tiers(spool.ranks)
        config.check_limits(spool)
        reporter = ProgressReporter(on_progress)
        with reporter, open_runner(location, config, spool, reporter) as runner:
            started = _run(runner, location, handler, observe)
            stored, stop_reason = runner.read()
    result: BatchResult[Any] = replace(stored, started=started)
    if result.completed == result.total:
        return result
    counts = f"{result.completed} of {result.total} jobs completed, {len(result.errors)} failed"
    first = next((f"job {id!r}: {error}" for id, error in result.errors.items()), "it was stopped")
    why = redact(stop_reason or first)  # the id in it may be a URL
    was_stopped = stop_reason is not None or runner.is_stopped
    raise BatchError(f"batch {name!r}: {counts}, {len(result.skipped)} skipped; {why}", result, was_stopped)


def run_worker(
    handler: Handler,
    *,
    store: str,
    name: str,
    concurrency: int | None = None,
    stop: threading.Event | None = None,
    any_handler: bool = False,
) -> None:
    """Work on a batch in a PostgreSQL store whenever it has jobs, which another process supplies.

    Args:
        handler: As for `run_batch`.
        store: The `postgresql://` URL.
        name: The batch's name. It need not exist yet.
        concurrency: How many jobs run at once in this process. By default, it is the batch's own.
        stop: When this is set, the running jobs finish and the call returns. Without it, the call never
            returns.
        any_handler: Whether to work on the batch even if it was submitted with a function of another name.

    Raises:
        StoreError: The store has failed, the batch was submitted with another handler, or it has a
            `Retry(on=...)`, which a worker cannot know.
    """
    check_handler(handler)
    config = BatchConfig.checked(name, 1 if concurrency is None else concurrency, True)
    config.handler_name = None if any_handler else name_of(handler)
    if not is_postgres(location := checked_location("store", store)):
        raise ValueError("a worker's store must be a postgresql:// URL: a file serves one process")
    new_runner = module_for(location, "batch.single", "batch.cluster").WorkerRunner
    with closing(new_runner(location, config, concurrency, stop or threading.Event())) as runner:
        _run(runner, location, handler)
