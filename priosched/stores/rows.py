"""Jobs and outcomes as every store keeps them: JSON text, never pickle."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from .. import checks
from ..errors import StoreError
from ..jobs import BatchResult, Job, JobId, priority_number
from ..limits.cost import Demand, as_argument, check_cost
from ..policy import TIER_NAMES
from ..redaction import shown
from .format import DONE, NEEDS_RESET, decode, decode_key, encode, encode_data, redact_stored


class Row(NamedTuple):
    """A job as it is stored. Its id, data, key and cost are JSON text."""

    id: str
    data: str
    key: str
    rank: float  # the priority, negated, so that the most urgent job sorts first
    named: bool  # whether the priority was given as a tier's name
    position: int  # in the call's list of jobs
    cost: str

    @classmethod
    def of(cls, job: Job, position: int) -> "Row":
        if not isinstance(job, Job):
            raise checks.wrong_type("each of jobs", "a Job", job)
        try:
            data = "null" if job.data is None else encode_data(job.data)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"the data of job {shown(job.id)} is not JSON: {error}") from None
        rank = rank_of(priority_number("priority", job.priority))
        key = "null" if job.key is None else encode(job.key)
        cost = "1" if job.cost == 1 else encode(as_argument(check_cost(job.cost)))
        return cls(encode(job.id), data, key, rank, isinstance(job.priority, str), position, cost)

    def job(self) -> Job:
        """The job was checked when it was entered, and is not checked again."""
        job, priority = object.__new__(Job), TIER_NAMES[-self.rank] if self.named else priority_of(self.rank)
        values = (decode(self.id), decode(self.data), priority, decode_key(self.key), decode(self.cost))
        for name, value in zip(("id", "data", "priority", "key", "cost"), values, strict=True):
            object.__setattr__(job, name, value)
        return job


class Outcome(NamedTuple):
    """A job's state and value, with what is recorded beside them."""

    state: int
    value: str  # the result or the error's text, as JSON
    traceback: str | None = None  # as JSON
    added: Sequence[Row] = ()  # the jobs that it has added
    stops_batch: bool = False  # whether no more jobs may start


# A job's crash count goes up when its process dies while it runs. After two crashes the job runs with no
# other job in its process, to find out whether it is the cause. After three, it fails.
CRASHES_TO_RUN_ALONE, CRASHES_TO_FAIL = 2, 3
_CRASH_TEXT = f"the process that ran it died or froze, {CRASHES_TO_FAIL} times in a row"
CRASHED = Outcome(NEEDS_RESET, encode(f"RuntimeError: {_CRASH_TEXT}. It runs again only after a reset."))


@dataclass(eq=False, slots=True)
class Claim:
    """A job that a store has handed to this process, and what has become of it here."""

    number: int  # of the job's row
    row: Row
    key: str  # as JSON; it is the row's, unless `Requeue` has changed it
    earlier_attempts: int = 0
    # The first fields of a `History`, if the store keeps it.
    history: tuple[int, int, int, float] | None = None
    attempts: int = 0  # in this process
    start_number: int | None = None  # its place in the order of starts, if this claim has given it one
    added_numbers: Sequence[int] = ()  # of the jobs that SQLite has entered together with its outcome
    outcome: Outcome | None = None
    task: Any = None  # what runs it, for as long as that is on the scheduler
    is_recalled: bool = False  # whether it was cancelled only in order to go back to the store
    id: JobId = field(init=False)

    def __post_init__(self) -> None:
        self.id = decode(self.row.id)

    @property
    def stop_reason(self) -> str | None:
        """Why the batch must start no more jobs, if this job's outcome means that."""
        if self.outcome is None or not self.outcome.stops_batch:
            return None
        return f"job {shown(self.id)}: {decode(self.outcome.value)}"


@lru_cache(1024)
def demand_of(key: str, cost: str, rank: float) -> Demand:
    return Demand(decode_key(key), check_cost(decode(cost)), -rank)


def rank_of(priority: float) -> float:
    return 0.0 - priority  # a plain minus would give -0.0 for 0.0


def priority_of(rank: float) -> float:
    return -int(rank) if rank.is_integer() else -rank


def key_ranges(key: str) -> set[tuple[str, str]]:
    """The first and last text of each range that holds a stored key, or the keys inside it."""
    start = key[:-1] if key.startswith("[") else f"[{key}"
    return {(key, key), (f"{start}]", f"{start}]"), (f"{start},", f"{start}-")}  # "-" comes after ","


def check_same_data(id: str, recorded: str, given: str) -> None:
    """Refuse new data for a job that is done. The order of an object's keys does not count."""
    if json.dumps(decode(recorded), sort_keys=True) != json.dumps(decode(given), sort_keys=True):
        raise StoreError(
            f"job {shown(decode(id))} is recorded with other data: give it a new id, or the batch a new name"
        )


def decode_result(id: str, value: str | None) -> Any:
    try:
        return decode(value or "null")
    except RecursionError:  # format version 1 had no limit on the nesting
        raise StoreError(
            f"the result of job {shown(decode(id))} is nested too deeply to be read here: reset that job"
        ) from None


def redact_failure(row: Sequence[Any]) -> tuple[Any, ...]:
    """Redact the error and the traceback with which a row begins, as older format versions kept secrets."""
    return *(text and redact_stored(text) for text in row[:2]), *row[2:]


def result_columns(load_results: bool) -> str:
    """The SQL that selects what `result_of` needs."""
    return f"id, state, started, CASE WHEN state != {DONE} OR {int(load_results)} = 1 THEN value END"


def result_of(
    outcomes: Iterable[tuple[str, int | None, int | None, str | None]], load_results: bool
) -> BatchResult[Any]:
    """Build a result from each job's id, state, start number and value, given in start order."""
    order: list[JobId] = []
    skipped: list[JobId] = []
    results: dict[JobId, Any] = {}
    errors: dict[JobId, str] = {}
    for text, state, started, value in outcomes:
        id = decode(text)
        if started is not None:
            order.append(id)
        if state:
            (results if state == DONE else errors)[id] = decode_result(text, value)
        else:
            skipped.append(id)
    total = len(results) + len(errors) + len(skipped)
    return BatchResult(total, len(results), order, results if load_results else None, errors, skipped)
