"""`run_batch` and `batch_status`: arguments checked, and calls handed to a store."""

import inspect
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from .. import checks
from ..policy import Limit, Retry
from . import sqlite
from .intake import Intake, take_in
from .plan import Handler, OnProgress, Plan
from .values import BatchError, BatchResult, BatchStatus, Job

Place = str | os.PathLike[str]


class Store(Protocol):
    """The seam: a kind of store is a module with these two functions."""

    def run(
        self, place: str, plan: Plan, jobs: Intake, handler: Handler, on_progress: OnProgress | None
    ) -> tuple[BatchResult, str | None]:
        """Run what is to do. The text says why it stopped early, if a result was not JSON."""

    def status(self, place: str) -> list[BatchStatus]: ...


def _store(place: Place) -> tuple[Store, str]:
    if not isinstance(place, (str, os.PathLike)):
        raise checks.wrong_type("store", "a path", place)
    text = os.fspath(place)
    if text in ("", ":memory:") or re.match(r"[\w+]{2,}://", text):
        raise ValueError("store must be the path of a file")
    return sqlite, text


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
    if not callable(handler):
        raise checks.not_callable("handler", handler)
    if inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler):
        raise TypeError("handler must return its result: the body of a generator would never run")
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


def batch_status(store: Place) -> list[BatchStatus]:
    """Every batch in a store. It works while they run, and never writes."""
    kind, place = _store(store)
    return kind.status(place)
