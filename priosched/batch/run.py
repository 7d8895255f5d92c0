"""The public functions: arguments checked, and calls handed to a store."""

import inspect
import os
import re
import threading
from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any, Protocol

from .. import checks
from ..policy import Limit, Retry
from . import sqlite
from .intake import Intake, take_in
from .plan import Handler, OnProgress, Plan
from .values import BatchError, BatchResult, BatchStatus, Job, StoreError

Place = str | os.PathLike[str]


class Store(Protocol):
    """The seam: a kind of store is a module with these two functions."""

    def run(
        self, place: str, plan: Plan, jobs: Intake, handler: Handler, on_progress: OnProgress | None
    ) -> tuple[BatchResult, str | None]:
        """Run what is to do. The text says why it stopped early, if a result was not JSON."""

    def status(self, place: str) -> list[BatchStatus]: ...


def _postgres() -> Any:
    try:
        return import_module(".postgres", __package__)
    except ModuleNotFoundError:
        raise StoreError(
            'a postgresql:// store needs the "postgres" extra: pip install ".[postgres]"'
        ) from None


def _store(place: Place) -> tuple[Store, str]:
    if not isinstance(place, (str, os.PathLike)):
        raise checks.wrong_type("store", "a path or a postgresql:// URL", place)
    text = os.fspath(place)
    if text.startswith(("postgresql://", "postgres://")):
        return _postgres(), text
    if text in ("", ":memory:") or re.search(r"^\s*([\w+]{2,}://|postgres\S*:)|password\s*=", text, re.I):
        raise ValueError("store must be the path of a file, or a URL that begins with postgresql://")
    return sqlite, text


def _check_handler(handler: Handler) -> None:
    if not callable(handler):
        raise checks.not_callable("handler", handler)
    if inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler):
        raise TypeError("handler must return its result: the body of a generator would never run")


def run_batch(
    handler: Handler,
    jobs: Iterable[Job],
    *,
    store: Place,
    name: str,
    concurrency: int | Mapping[Any, int] = 8,
    strict: bool = True,
    retry: Retry | int | None = 3,
    limits: Mapping[Any, Limit] | None = None,
    default_limit: Limit | None = None,
    on_progress: OnProgress | None = None,
) -> BatchResult:
    """Call `handler(job)` for each job that `store` has no result for under `name`, the most urgent first."""
    _check_handler(handler)
    if on_progress is not None and not callable(on_progress):
        raise checks.not_callable("on_progress", on_progress)
    plan = Plan.checked(name, concurrency, strict, retry=retry, limits=limits, default_limit=default_limit)
    kind, place = _store(store)
    with take_in(jobs) as intake:
        plan.check_tiers(intake.ranks)
        result, complaint = kind.run(place, plan, intake, handler, on_progress)
    if complaint is None and result.completed == result.total:
        return result
    counts = f"{result.completed} of {result.total} jobs completed, {len(result.errors)} failed"
    first = next((f"job {id!r}: {error}" for id, error in result.errors.items()), "it was stopped")
    raise BatchError(f"batch {name!r}: {counts}, {len(result.skipped)} skipped; {complaint or first}", result)


def run_worker(
    handler: Handler,
    *,
    store: str,
    name: str,
    concurrency: int | None = None,
    stop: threading.Event | None = None,
) -> None:
    """Work on a batch in a PostgreSQL store, whenever it has jobs, until `stop` is set."""
    _check_handler(handler)
    Plan.checked(
        name, 1 if concurrency is None else concurrency, True, retry=0, limits=None, default_limit=None
    )
    kind, place = _store(store)
    if kind is sqlite:
        raise ValueError("a worker's store must be a postgresql:// URL: a file serves one process")
    _postgres().work(place, name, handler, concurrency, stop or threading.Event())


def batch_status(store: Place) -> list[BatchStatus]:
    """Every batch in a store. It works while they run, and never writes."""
    kind, place = _store(store)
    return kind.status(place)
