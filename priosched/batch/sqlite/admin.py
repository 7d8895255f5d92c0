"""Looking at a SQLite store, and resetting its jobs, without running a batch."""

import os
import sqlite3

from ...storage.format import DONE, FAILED, encode
from ...storage.sqlite import file
from ...storage.sqlite.file import as_store_error
from ..rows import status_of
from ..values import BatchStatus
from .tables import WITH_OUTCOMES, BatchTables


def has_batch(location: str, name: str) -> bool:
    path = os.path.realpath(location)
    sql = "SELECT 1 FROM batches WHERE name = ?"
    with as_store_error(location):
        return file.read(
            path, lambda db: file.is_store(db, path) and bool(db.execute(sql, [encode(name)]).fetchall())
        )


def reset(location: str, name: str, ids: list[str]) -> None:
    with BatchTables(location, name) as tables:
        tables.reset(ids)


def status(location: str) -> list[BatchStatus]:
    path = os.path.realpath(location)

    def read(db: sqlite3.Connection) -> list[BatchStatus]:
        if not file.is_store(db, path):
            return []
        jobs = f"{WITH_OUTCOMES} JOIN batches ON batch = batches.number"
        return status_of(
            [name for (name,) in db.execute("SELECT name FROM batches ORDER BY number")],
            db.execute(
                f"""SELECT name, rank, sum(state IS {DONE}), sum(coalesce(state, 0) >= {FAILED}), count(*)
                FROM {jobs} GROUP BY name, rank ORDER BY name, rank"""
            ),
            db.execute(f"SELECT name, id, value FROM {jobs} WHERE state >= {FAILED} ORDER BY rank, position"),
        )

    with as_store_error(location):
        return file.read(path, read)
