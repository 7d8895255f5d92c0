"""Reading and checking all of a call's jobs before any store is touched."""

import sqlite3
from collections.abc import Hashable, Iterable, Iterator
from contextlib import closing, contextmanager

from .. import checks
from ..jobs import Job, JobId
from ..limits.cost import Cost, check_cost
from ..redaction import shown
from .format import decode, decode_key
from .rows import Row
from .sqlite.file import as_store_error

_CHUNK = 100_000  # how many characters of data are written at once
_ROW_SIZE = 200  # what a job counts for, apart from its data


class JobSpool:
    """The jobs of one call, in a temporary SQLite file, so that memory does not grow with their number."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self.count = 0
        self.ranks: set[float] = set()

    def add(self, rows: list[Row]) -> None:
        with as_store_error("the temporary list of jobs"):
            try:
                self._db.executemany("INSERT INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
            except sqlite3.IntegrityError:
                twice = rows[self._db.total_changes - self.count].id
                raise ValueError(f"the id {shown(decode(twice))} is used twice") from None
        self.count += len(rows)
        self.ranks.update(row.rank for row in rows)

    def rows(self) -> Iterable[tuple[str, str, str, float, int, int, str]]:
        """The fields of each `Row`, in order."""
        with as_store_error("the temporary list of jobs"):
            return self._db.execute("SELECT * FROM jobs")

    def keys_and_costs(self) -> Iterator[tuple[JobId, Hashable, Cost]]:
        """Each different pair of a key and a cost, after the id of the first job that has it."""
        with as_store_error("the temporary list of jobs"):
            for id, key, cost, _ in self._db.execute(
                "SELECT id, key, cost, min(position) FROM jobs GROUP BY key, cost"
            ):
                yield decode(id), decode_key(key), check_cost(decode(cost))


@contextmanager
def spool_jobs(jobs: Iterable[Job]) -> Iterator[JobSpool]:
    if not isinstance(jobs, Iterable):
        raise checks.wrong_type("jobs", "an iterable of Jobs", jobs)
    with as_store_error("the temporary list of jobs"):
        db = sqlite3.connect("", check_same_thread=False)
    with closing(db):
        with as_store_error("the temporary list of jobs"):
            db.execute("PRAGMA cache_size = -16000")
            db.execute(
                "CREATE TABLE jobs (id UNIQUE, data, key, rank, named, position INTEGER PRIMARY KEY, cost)"
            )
        spool, chunk, size = JobSpool(db), [], 0
        for position, job in enumerate(jobs):
            if not isinstance(job, Job):
                raise checks.wrong_type("each of jobs", "a Job", job)
            chunk.append(row := Row.of(job, position))
            if (size := size + len(row.data) + _ROW_SIZE) > _CHUNK:
                spool.add(chunk)
                chunk, size = [], 0
        spool.add(chunk)
        yield spool
