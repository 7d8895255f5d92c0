"""Reading and checking all of a call's jobs before any store is touched."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager

from .. import checks
from ..storage.format import decode
from ..storage.sqlite.file import as_store_error
from .rows import Row
from .values import Job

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
                self._db.executemany("INSERT INTO jobs VALUES (?, ?, ?, ?, ?, ?)", rows)
            except sqlite3.IntegrityError:
                twice = rows[self._db.total_changes - self.count].id
                raise ValueError(f"the id {decode(twice)!r} is used twice") from None
        self.count += len(rows)
        self.ranks.update(row.rank for row in rows)

    def rows(self) -> Iterable[tuple[str, str, str, float, int, int]]:
        """The fields of each `Row`, in order."""
        return self._db.execute("SELECT * FROM jobs")


@contextmanager
def spool_jobs(jobs: Iterable[Job]) -> Iterator[JobSpool]:
    if not isinstance(jobs, Iterable):
        raise checks.wrong_type("jobs", "an iterable of Jobs", jobs)
    with as_store_error("the temporary list of jobs"):
        db = sqlite3.connect("", check_same_thread=False)
    with closing(db):
        with as_store_error("the temporary list of jobs"):
            db.execute("PRAGMA cache_size = -16000")
            db.execute("CREATE TABLE jobs (id UNIQUE, data, key, rank, named, position INTEGER PRIMARY KEY)")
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
