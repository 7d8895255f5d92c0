"""The jobs of one call, checked and spooled to a temporary file before any store is touched."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice

from .. import checks
from .rows import Row, decode
from .values import Job, StoreError

_CHUNK = 500


@contextmanager
def as_store_error(what: str) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise StoreError(f"{what}: {error}") from error


class Intake:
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


def _row(job: Job, position: int) -> Row:
    if not isinstance(job, Job):
        raise checks.wrong_type("each of jobs", "a Job", job)
    return Row.of(job, position)


@contextmanager
def take_in(jobs: Iterable[Job]) -> Iterator[Intake]:
    if not isinstance(jobs, Iterable):
        raise checks.wrong_type("jobs", "an iterable of Jobs", jobs)
    with as_store_error("the temporary list of jobs"):
        db = sqlite3.connect("", check_same_thread=False)
    with closing(db):
        with as_store_error("the temporary list of jobs"):
            db.execute("PRAGMA cache_size = -16000")
            db.execute("CREATE TABLE jobs (id UNIQUE, data, key, rank, named, position INTEGER PRIMARY KEY)")
        intake, rows = Intake(db), (_row(job, position) for position, job in enumerate(jobs))
        while chunk := list(islice(rows, _CHUNK)):
            intake.add(chunk)
        yield intake
