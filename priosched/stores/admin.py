"""Reading and changing the batches in a store, without running them. Reading never writes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import StoreError
from ..jobs import BatchStatus, RunningJob, TierStatus
from .format import DONE, FAILED, decode, encode, redact_stored
from .rows import priority_of

PAGE_ROWS, PAGE_BYTES = 2000, 8_000_000  # a page of outcomes ends at either

_BATCH = "SELECT number FROM batches WHERE name = $1"
_NAMES = "SELECT number, name FROM batches ORDER BY number"
_ERRORS = f"SELECT batch, id, value FROM {{jobs}} WHERE state >= {FAILED} ORDER BY rank, position"
_COUNT_TIERS = f"""SELECT batch, rank, count(CASE WHEN state = {DONE} THEN 1 END),
    count(CASE WHEN state >= {FAILED} THEN 1 END), count(*) FROM {{jobs}} GROUP BY 1, 2 ORDER BY 1, 2"""


class Statement(NamedTuple):
    """A query with its arguments."""

    sql: str
    args: tuple[object, ...] = ()
    most_bytes: int | None = None  # for a page of `outcomes`, which ends once its values add up to more


def no_such_batch(name: str) -> StoreError:
    return StoreError(f"the store has no batch named {name!r}")


@dataclass
class Admin(ABC):
    """The queries that are the same for every kind of store. Each kind has a subclass with the rest.

    In these statements, the subclass replaces `{jobs}` with its jobs joined to their outcomes, `{details}`
    with a failure's traceback and attempts, and `{has_id}` with the condition that a job's id is `$2`.
    """

    location: str

    @abstractmethod
    def read(self, *statements: Statement) -> list[list[Any]]:
        """Return the rows of each statement, all from one snapshot. There are none if the store is empty."""

    @abstractmethod
    def read_running(self) -> list[tuple[str, str, float, str]]:
        """The batch's name, the id, the seconds and the worker of each running job, the longest first."""

    @abstractmethod
    def reset(self, name: str, ids: list[str]) -> None:
        """Forget the outcomes of the jobs that have these ids, which are JSON text: all of them, or none."""

    @abstractmethod
    def delete(self, name: str) -> None: ...

    def _read_batch(self, name: str, sql: str, *args: object, most_bytes: int | None = None) -> list[Any]:
        text = encode(name)
        batches, rows = self.read(Statement(_BATCH, (text,)), Statement(sql, (text, *args), most_bytes))
        if not batches:
            raise no_such_batch(name)
        return rows

    def check_exists(self, name: str) -> None:
        self._read_batch(name, _BATCH)

    def outcomes(self, name: str, have_failed: bool) -> Iterator[Any]:
        """The id, value, traceback and attempts of each completed job, or of each failed one."""
        # The `+ 0` keeps the planner from using an index that has another order.
        sql = f"""SELECT jobs.number, id, value, {{details}} FROM {{jobs}}
            WHERE batch + 0 = ({_BATCH}) AND jobs.number > $2
                AND state {f">= {FAILED}" if have_failed else f"= {DONE}"} ORDER BY 1 LIMIT {PAGE_ROWS}"""
        after = 0
        while page := self._read_batch(name, sql, after, most_bytes=PAGE_BYTES):
            yield from (row[1:] for row in page)
            after = page[-1][0]

    def result(self, name: str, id: str) -> str | None:
        sql = f"SELECT value FROM {{jobs}} WHERE batch = ({_BATCH}) AND {{has_id}} AND state = {DONE}"
        return next((value or "null" for (value,) in self._read_batch(name, sql, id)), None)

    def running(self) -> dict[str, list[RunningJob]]:
        """The running jobs of each batch that has any."""
        running: dict[str, list[RunningJob]] = {}
        for name, id, seconds, worker in self.read_running():
            running.setdefault(decode(name), []).append(RunningJob(decode(id), seconds, worker))
        return running

    def status(self) -> list[BatchStatus]:
        names, tiers, errors = self.read(*map(Statement, (_NAMES, _COUNT_TIERS, _ERRORS)))
        running = self.running()
        batches = {n: BatchStatus(decode(name), [], {}, running.get(decode(name), [])) for n, name in names}
        for batch, rank, done, failed, total in tiers:
            batches[batch].tiers.append(TierStatus(priority_of(rank), done, failed, total - done - failed))
        for batch, id, error in errors:
            batches[batch].errors[decode(id)] = decode_error(error)
        return list(batches.values())


def decode_error(stored: str) -> str:
    return str(decode(redact_stored(stored)))
