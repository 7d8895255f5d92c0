"""`run_map`: one function over many inputs, as a batch whose jobs are named after their items."""

import json
import re
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from hashlib import sha256
from typing import Any, Generic, Literal, Required, TypedDict, TypeVar, Unpack, overload

from . import checks, observe
from .batch import run_batch
from .batch.config import MAP_HANDLER
from .batch.run import check_handler, name_of
from .jobs import BatchError, BatchResult, Job, JobId
from .limits.cost import CostArgument
from .policy import MAX_PAUSE, LimitOrList, Priority, Retry, check_limit_or_list
from .stores import Location
from .stores.format import convert

Item = TypeVar("Item")
Parsed = TypeVar("Parsed")

_PLAIN = (str, int, float, bool, type(None))
_KNOWN_BY_TEXT = ("pydantic.networks", "ipaddress")  # the modules of the URLs and addresses in a model
_NAMED_JOB = re.compile(r"\bjob '([^']+)'")  # as a batch's errors do it
_to_text = json.JSONEncoder(separators=(",", ":")).encode


def _typed(value: Any) -> Any:
    """A value as a store would keep it, with its keys sorted, and with the name of each converted type.

    Stored results are found by a digest of this, so it must never change.
    """
    if (kind := type(value := checks.from_numpy(value))) in _PLAIN:
        return value
    content: Any
    if isinstance(value, (dict, set, frozenset)):
        members = value.items() if isinstance(value, dict) else value
        content = sorted(_to_text(_typed(each)) for each in members)
    elif isinstance(value, tuple) and hasattr(kind, "_fields"):
        content = _typed(dict(zip(kind._fields, value, strict=True)))
    elif isinstance(value, (list, tuple, deque)):
        content = [_typed(each) for each in value]
    elif isinstance(value, _PLAIN):  # such as an IntEnum
        content = value
    elif hasattr(kind, "model_fields"):  # pydantic's own dump loses the inner types, and sorts no set
        fields = {name: getattr(value, name) for name in (*kind.model_fields, *kind.model_computed_fields)}
        content = _typed(fields | (value.model_extra or {}))
    elif hasattr(kind, "tolist") and hasattr(kind, "items"):  # the labels of a pandas Series count too
        content = _typed(list(value.items()))
    elif kind.__module__ in _KNOWN_BY_TEXT or kind is timedelta:
        content = str(value)
    else:
        content = _typed(convert(value))
    return {kind.__name__: content}


def _job_ids(items: list[Any], identify: Callable[[Any], object] | None) -> list[str]:
    """Equal items are told apart by how many of them came before."""
    ids, seen = [], Counter[str]()
    for position, item in enumerate(items):
        identity = item if identify is None else identify(item)
        try:
            digest = sha256(_to_text(_typed(identity)).encode()).hexdigest()[:32]
        except (TypeError, ValueError, RecursionError) as error:
            raise TypeError(
                f"item {position:,} cannot be recognized in a later call ({error}): "
                "pass id=, a function that gives a text or a number for each item"
            ) from None
        seen[digest] += 1
        ids.append(digest if seen[digest] == 1 else f"{digest}-{seen[digest]}")
    return ids


class _Handler:
    """Calls the user's function on a job's item, which only this process has."""

    def __init__(self, fn: Callable[[Any], object], items: dict[JobId, Any], keeps_errors: bool) -> None:
        self.__name__ = f"{MAP_HANDLER}{name_of(fn)}"
        self._fn, self._items, self._keeps_errors = fn, items, keeps_errors
        self.errors: dict[JobId, Exception] = {}  # of each job's latest attempt

    def __call__(self, job: Job) -> object:
        self.errors.pop(job.id, None)
        try:
            return self._fn(self._items[job.id])
        except Exception as error:
            if self._keeps_errors and not isinstance(error, CancelledError):  # that one follows a time-out
                self.errors[job.id] = error
            raise


def _display(is_wanted: bool) -> AbstractContextManager[Any]:
    try:
        display = observe.Progress() if is_wanted else None
    except ImportError:  # it needs the `cli` extra
        display = None
    return display if display is not None and display.is_live else nullcontext()


def _failure(name: str, ids: list[str], result: BatchResult[Any]) -> BatchError:
    position, error = next((n, result.errors[id]) for n, id in enumerate(ids) if id in result.errors)
    return BatchError(
        f"map {name!r}: {len(result.errors):,} of {len(ids):,} items failed. The first is item {position:,}: "
        f"{error}\nThe other results are stored, so the next call runs only the failed items. "
        "To get those results now, pass return_exceptions=True.",
        result,
    )


class _Options(TypedDict, Generic[Item], total=False):
    """The keywords of `run_map` that have no bearing on the type of its result."""

    store: Required[Location]
    name: Required[str]
    concurrency: int
    limit: LimitOrList | None
    key: Hashable | Callable[[Item], Hashable]
    cost: CostArgument | Callable[[Item], CostArgument]
    priority: Priority | Callable[[Item], Priority]
    retry: Retry | int | None
    id: Callable[[Item], object] | None
    progress: bool
    attempt_timeout: float | None
    max_pause: float
    max_outage: float | None


@overload
def run_map(
    fn: Callable[[Item], object], items: Iterable[Item], *, parse: None = None,
    return_exceptions: bool = False, **options: Unpack[_Options[Item]],
) -> list[Any]: ...  # fmt: skip


@overload
def run_map(
    fn: Callable[[Item], object], items: Iterable[Item], *, parse: Callable[[Any], Parsed],
    return_exceptions: Literal[False] = False, **options: Unpack[_Options[Item]],
) -> list[Parsed]: ...  # fmt: skip


@overload
def run_map(
    fn: Callable[[Item], object], items: Iterable[Item], *, parse: Callable[[Any], Parsed],
    return_exceptions: bool, **options: Unpack[_Options[Item]],
) -> list[Parsed | Exception]: ...  # fmt: skip


def run_map(
    fn: Callable[[Any], object],
    items: Iterable[Any],
    *,
    store: Location,
    name: str,
    concurrency: int = 8,
    limit: LimitOrList | None = None,
    key: Any = None,
    cost: Any = 1,
    priority: Any = 0,
    retry: Retry | int | None = 3,
    id: Callable[[Any], object] | None = None,
    parse: Callable[[Any], object] | None = None,
    return_exceptions: bool = False,
    progress: bool = True,
    attempt_timeout: float | None = None,
    max_pause: float = MAX_PAUSE,
    max_outage: float | None = None,
) -> list[Any]:
    """Call `fn(item)` for each item that has no stored result yet, and return all the results in order.

    An item is known by its content, so items may be reordered, removed or added between calls. `fn` is not
    part of that: when you change what it does, change `name` too.

    Args:
        fn: It is given an item, and returns a result that can be converted to JSON.
        items: The inputs, such as a list or one column of a DataFrame. Equal items each get their own call.
        store: The path of a SQLite file, which is created if need be, or a `postgresql://` URL.
        name: The map's name in the store. The same name resumes it, and a new one starts afresh.
        concurrency: How many calls run at once.
        limit: A `Limit`, or a list of them, which applies to each key.
        key: The key of each call, or a function that gives it for an item. The default is `name`.
        cost: The permits that each attempt spends, or a function that gives them for an item.
        priority: The priority of each call, or a function that gives it for an item.
        retry: How a call that raises is retried: a `Retry`, or a number of retries.
        id: A function that gives the value by which an item is known, in place of its whole content.
        parse: A function that is applied to each stored result, such as a pydantic model's `model_validate`.
        return_exceptions: Whether to put an exception in the place of a failed item, instead of raising.
        progress: Whether to show progress on a terminal or in a notebook, if the `cli` extra is installed.
        attempt_timeout: As for `run_batch`.
        max_pause: As for `run_batch`.
        max_outage: As for `run_batch`.

    Returns:
        One result for each item, as JSON gives it back, or as `parse` makes it.

    Raises:
        BatchError: An item has failed, or a result could not be stored. All other results are stored.
        StoreError: The store has refused the map, or has failed.
    """
    check_handler(fn, "fn")
    checks.collection("items", "a list of inputs, such as [text] or text.splitlines()", items)
    if hasattr(type(items), "columns"):
        raise checks.wrong_type("items", 'one column, such as df.text, or df.to_dict("records")', items)
    for option, function in (("id", id), ("parse", parse)):
        if function is not None:
            checks.function(option, function)
    ids = _job_ids(items := list(items), id)
    by_id: dict[JobId, Any] = dict(zip(ids, items, strict=True))
    options = {"key": name if key is None else key, "cost": cost, "priority": priority}
    functions = [(option, value) for option, value in options.items() if callable(value)]
    jobs = (
        Job(job_id, **options | {option: function(item) for option, function in functions})
        for job_id, item in by_id.items()
    )
    handler = _Handler(fn, by_id, return_exceptions)
    try:
        with _display(progress) as on_progress:
            result = run_batch(
                handler,
                jobs,
                store=store,
                name=name,
                concurrency=concurrency,
                strict=False,
                retry=retry,
                default_limit=check_limit_or_list("limit", limit),
                max_pause=max_pause,
                max_outage=max_outage,
                attempt_timeout=attempt_timeout,
                on_progress=on_progress,
            )
    except (BatchError, ValueError) as error:
        if not isinstance(error, BatchError) or error.was_stopped or error.result.skipped:
            if (named := _NAMED_JOB.search(str(error))) and named[1] in by_id:
                error.add_note(f"That job is item {ids.index(named[1]):,}.")
            raise
        if not return_exceptions:
            raise _failure(name, ids, error.result) from None
        result = error.result
    errors = {id: handler.errors.get(id, RuntimeError(text)) for id, text in result.errors.items()}
    outcomes = [errors[id] if id in errors else result.results[id] for id in ids]
    for position, job_id in enumerate(ids):
        try:
            if parse is not None and job_id not in errors:
                outcomes[position] = parse(outcomes[position])
        except Exception as error:
            error.add_note(f"parse raised this for the stored result of item {position:,} (job {job_id}).")
            if not return_exceptions:
                raise
            outcomes[position] = error
    return outcomes
