"""Reading and changing the batches in a store, without running them. Reading never writes."""

from abc import ABC, abstractmethod
from typing import Any

from ..errors import StoreError
from ..jobs import BatchStatus, FailedJob, RunningJob, TierStatus
from .format import DONE, FAILED, decode, encode, redact_stored
from .rows import priority_of

PAGE_ROWS, PAGE_BYTES = 2000, 8_000_000  # a page of results ends at either

Statement = tuple[Any, ...]  # SQL, and then its arguments
_BATCH = "SELECT number FROM batches WHERE name = $1"
# A page goes on from a job's number. The `+ 0` keeps the planner from using an index that has another order.
_PAGE = f"FROM {{jobs}} WHERE batch + 0 = ({_BATCH}) AND jobs.number > $2 AND %s ORDER BY 1 LIMIT {PAGE_ROWS}"


def no_such_batch(name: str) -> StoreError:
    return StoreError(f"the store has no batch named {name!r}")


class Admin(ABC):
    """The queries that are the same for every kind of store. Each kind has a subclass with the rest.

    In these statements, the subclass replaces `{jobs}` with its jobs joined to their outcomes, `{details}`
    with a failure's traceback and attempts, and `{has_id}` with the condition that a job's id is `$2`.
    """

    def __init__(self, location: str) -> None:
        self.location = location

    @abstractmethod
    def read(self, *statements: Statement, most_bytes: int | None = None) -> list[list[Any]]:
        """Return the rows of each statement, all from one snapshot. There are none if the store is empty.

        With `most_bytes`, the last statement's rows end once their last column adds up to more than that.
        """

    @abstractmethod
    def running(self) -> dict[str, list[RunningJob]]:
        """The running jobs of each batch that has any, the longest first."""

    @abstractmethod
    def reset(self, name: str, ids: list[str]) -> None:
        """Forget the outcomes of the jobs that have these ids, which are JSON text: all of them, or none."""

    @abstractmethod
    def delete(self, name: str) -> None: ...

    def _read_batch(self, name: str, sql: str, *args: object, most_bytes: int | None = None) -> list[Any]:
        batches, rows = self.read((_BATCH, encode(name)), (sql, encode(name), *args), most_bytes=most_bytes)
        if not batches:
            raise no_such_batch(name)
        return rows

    def check_exists(self, name: str) -> None:
        self._read_batch(name, _BATCH)

    def results(self, name: str, after: int) -> list[tuple[int, str, str]]:
        """The number, id and result of the next completed jobs. There are so few that they fit in memory."""
        sql = f"SELECT jobs.number, id, value {_PAGE % f'state = {DONE}'}"
        return self._read_batch(name, sql, after, most_bytes=PAGE_BYTES)

    def result(self, name: str, id: str) -> str | None:
        sql = f"SELECT value FROM {{jobs}} WHERE batch = ({_BATCH}) AND {{has_id}} AND state = {DONE}"
        return next((value or "null" for (value,) in self._read_batch(name, sql, id)), None)

    def failures(self, name: str, after: int) -> list[tuple[int, FailedJob]]:
        """The next failed jobs, each with its number."""
        sql = f"SELECT jobs.number, id, value, {{details}} {_PAGE % f'state >= {FAILED}'}"
        return [
            (number, FailedJob(decode(id), _error(error), traceback and _error(traceback), attempts))
            for number, id, error, traceback, attempts in self._read_batch(name, sql, after)
        ]

    def status(self) -> list[BatchStatus]:
        jobs = "{jobs} JOIN batches ON batch = batches.number"
        names, tiers, errors = self.read(
            ("SELECT name FROM batches ORDER BY number",),
            (
                f"""SELECT name, jobs.rank, count(CASE WHEN state = {DONE} THEN 1 END),
                    count(CASE WHEN state >= {FAILED} THEN 1 END), count(*)
                FROM {jobs} GROUP BY 1, 2 ORDER BY 1, 2""",
            ),
            (f"SELECT name, id, value FROM {jobs} WHERE state >= {FAILED} ORDER BY jobs.rank, position",),
        )
        running = self.running()
        batches = {
            name: BatchStatus(decode(name), [], {}, running.get(decode(name), [])) for (name,) in names
        }
        for name, rank, done, failed, total in tiers:
            batches[name].tiers.append(TierStatus(priority_of(rank), done, failed, total - done - failed))
        for name, id, error in errors:
            batches[name].errors[decode(id)] = _error(error)
        return list(batches.values())


def _error(stored: str) -> str:
    return str(decode(redact_stored(stored)))
