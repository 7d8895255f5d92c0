"""Jobs and outcomes as every store keeps them: JSON text, never pickle."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..errors import StoreError
from ..priorities import TIER_NAMES
from ..redaction import shown
from ..rules.cost import as_argument, check_cost
from ..storage.format import DONE, FAILED, decode, decode_key, encode, redact_stored
from .conversion import encode_data
from .values import BatchResult, BatchStatus, FailedJob, Job, JobId, TierStatus, priority_number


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
        try:
            data = "null" if job.data is None else encode_data(job.data)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"the data of job {shown(job.id)} is not JSON: {error}") from None
        rank = rank_of(priority_number("priority", job.priority))
        key = "null" if job.key is None else encode(job.key)
        cost = "1" if job.cost == 1 else encode(as_argument(check_cost(job.cost)))
        return cls(encode(job.id), data, key, rank, isinstance(job.priority, str), position, cost)

    def job(self) -> Job:
        priority = TIER_NAMES[-self.rank] if self.named else priority_of(self.rank)
        key, cost = decode_key(self.key), decode(self.cost)
        return Job(decode(self.id), decode(self.data), priority=priority, key=key, cost=cost)


def rank_of(priority: float) -> float:
    return 0.0 - priority  # a plain minus would give -0.0 for 0.0


def priority_of(rank: float) -> float:
    return -int(rank) if rank.is_integer() else -rank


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


def failed_job(id: str, error: str, traceback: str | None, attempts: int | None) -> FailedJob:
    traceback = traceback and decode(redact_stored(traceback))
    return FailedJob(decode(id), decode(redact_stored(error)), traceback, attempts)


def result_of(
    outcomes: Iterable[tuple[str, int | None, int | None, str | None]], load_results: bool
) -> BatchResult[Any]:
    """Build a result from each job's id, state, start number and value, given in start order."""
    order: list[JobId] = []
    skipped: list[JobId] = []
    values: dict[int, dict[JobId, Any]] = {DONE: {}, FAILED: {}}
    for text, state, started, value in outcomes:
        id = decode(text)
        if started is not None:
            order.append(id)
        if state:
            values[DONE if state == DONE else FAILED][id] = decode_result(text, value)
        else:
            skipped.append(id)
    completed, failed = len(values[DONE]), len(values[FAILED])
    return BatchResult(
        completed + failed + len(skipped),
        completed,
        order,
        values[DONE] if load_results else None,
        values[FAILED],
        skipped,
    )


def status_of(
    names: Iterable[str],
    tiers: Iterable[tuple[str, float, int, int, int]],
    errors: Iterable[tuple[str, str, str]],
) -> list[BatchStatus]:
    """Build the statuses from each tier's batch, rank and counts, and each failure's batch, id and error."""
    batches = {name: BatchStatus(decode(name), [], {}) for name in names}
    for name, rank, done, failed, total in tiers:
        batches[name].tiers.append(TierStatus(priority_of(rank), done, failed, total - done - failed))
    for name, id, error in errors:
        batches[name].errors[decode(id)] = decode(redact_stored(error))
    return list(batches.values())
