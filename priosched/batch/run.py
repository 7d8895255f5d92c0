"""The public functions: arguments checked, and calls handed to a store."""

import inspect
import os
import re
import shlex
import threading
from collections.abc import Iterable, Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any, Protocol

from .. import checks
from ..policy import Limit, Retry
from . import sqlite
from .conversion import encode
from .intake import Intake, take_in
from .plan import Handler, OnProgress, Plan, reset_command
from .values import BatchError, BatchResult, BatchStatus, Job, JobId, StoreError, check_id

Place = str | os.PathLike[str]


class Store(Protocol):
    """The seam: a kind of store is a module with these functions."""

    def run(
        self, place: str, plan: Plan, jobs: Intake, handler: Handler, on_progress: OnProgress | None
    ) -> tuple[BatchResult, str | None]:
        """Run what is to do. The text says why it stopped early, if a result was not JSON."""

    def status(self, place: str) -> list[BatchStatus]: ...

    def has_batch(self, place: str, name: str) -> bool: ...

    def reset(self, place: str, name: str, ids: list[str]) -> None:
        """Forget the outcomes of these jobs, whose ids are JSON text. All of it, or nothing."""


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
    # A URL is left out of the command, as it may hold a password.
    plan = replace(plan, reset_command=reset_command(shlex.quote(place) if kind is sqlite else "STORE", name))
    with take_in(jobs) as intake:
        plan.check_tiers(intake.ranks)
        result, complaint = kind.run(place, plan, intake, handler, on_progress)
    if result.completed == result.total:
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


class StoredBatch:
    """One batch in a store, as `open_batch` returns it. It holds no file or connection between calls."""

    def __init__(self, store: Place, name: str) -> None:
        if not isinstance(name, str):
            raise checks.wrong_type("name", "text", name)
        self.name = name
        self._store, self._place = _store(store)
        if not self._store.has_batch(self._place, name):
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
        self._store.reset(self._place, self.name, [encode(check_id(id)) for id in ids])


def open_batch(store: Place, name: str) -> StoredBatch:
    """Open a batch that `run_batch` has recorded, without running it.

    Args:
        store: The path of the SQLite file, or the `postgresql://` URL.
        name: The batch's name.

    Raises:
        StoreError: The store cannot be read, or has no such batch.
    """
    return StoredBatch(store, name)
