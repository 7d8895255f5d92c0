"""Reading and checking all of a call's jobs before any store is touched."""

import sqlite3
from collections.abc import Hashable, Iterable, Iterator
from functools import partial

from .. import checks
from ..jobs import Job, JobId
from ..limits.cost import Cost, check_cost
from ..redaction import shown
from .format import decode, decode_key
from .rows import Row
from .sqlite.file import as_store_error

_CHUNK = 100_000  # how many characters of data are written at once
_ROW_SIZE = 200  # what a job counts for, apart from its data
_SCHEMA = """PRAGMA cache_size = -16000;
CREATE TABLE jobs (id UNIQUE, data, key, rank, named, position INTEGER PRIMARY KEY, cost)"""
_as_store_error = partial(as_store_error, "the temporary list of jobs")


class JobSpool:
    """The jobs of one call, in a temporary SQLite file, so that memory does not grow with their number."""

    def __init__(self) -> None:
        self.count = 0
        self.ranks: set[float] = set()
        with _as_store_error():
            self._db = sqlite3.connect("", check_same_thread=False)
            self._db.executescript(_SCHEMA)

    def close(self) -> None:
        self._db.close()

    def add(self, jobs: Iterable[Job]) -> None:
        checks.collection("jobs", "an iterable of Jobs", jobs)
        chunk, size = [], 0
        for position, job in enumerate(jobs):
            chunk.append(row := Row.of(job, position))
            if (size := size + len(row.data) + _ROW_SIZE) > _CHUNK:
                self._write(chunk)
                chunk, size = [], 0
        self._write(chunk)

    def _write(self, rows: list[Row]) -> None:
        with _as_store_error():
            try:
                self._db.executemany("INSERT INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
            except sqlite3.IntegrityError:
                twice = rows[self._db.total_changes - self.count].id
                raise ValueError(f"the id {shown(decode(twice))} is used twice") from None
        self.count += len(rows)
        self.ranks.update(row.rank for row in rows)

    def rows(self) -> Iterable[tuple[str, str, str, float, int, int, str]]:
        """The fields of each `Row`, in order."""
        with _as_store_error():
            return self._db.execute("SELECT * FROM jobs")

    def keys_and_costs(self) -> Iterator[tuple[JobId, Hashable, Cost]]:
        """Each different pair of a key and a cost, after the id of the first job that has it."""
        sql = "SELECT id, key, cost, min(position) FROM jobs GROUP BY key, cost"
        with _as_store_error():
            for id, key, cost, _ in self._db.execute(sql):
                yield decode(id), decode_key(key), check_cost(decode(cost))
