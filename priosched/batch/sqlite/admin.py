"""Reading and changing the batches in a SQLite store, without running them. Reading never writes."""

import os
import sqlite3
import time
from collections.abc import Callable
from typing import TypeVar

from ...errors import StoreError
from ...storage.format import DONE, FAILED, decode, encode
from ...storage.sqlite import file
from ...storage.sqlite.lock import board_path, is_held, lock_path
from ..rows import failed_job, status_of
from ..store import PAGE_BYTES, PAGE_ROWS
from ..values import BatchStatus, FailedJob, RunningJob
from .board import read_board
from .tables import WITH_OUTCOMES, BatchTables

T = TypeVar("T")

# A page goes on from a job's number. The `+` keeps SQLite from using an index that has another order.
_PAGE = f"""FROM {WITH_OUTCOMES} WHERE +batch = ? AND jobs.number > ? AND {{}}
    ORDER BY jobs.number LIMIT {PAGE_ROWS}"""


def _read(location: str, reader: Callable[[sqlite3.Connection, str], T]) -> T:
    path = os.path.realpath(location)
    with file.as_store_error(location):
        return file.read(path, lambda db: reader(db, path))


def _number_of(db: sqlite3.Connection, path: str, name: str) -> int | None:
    sql = "SELECT number FROM batches WHERE name = ?"
    rows = db.execute(sql, [encode(name)]).fetchall() if file.is_store(db, path) else []
    return rows[0][0] if rows else None


def _read_batch(location: str, name: str, reader: Callable[[sqlite3.Connection, int], T]) -> T:
    def read(db: sqlite3.Connection, path: str) -> T:
        if (number := _number_of(db, path, name)) is None:
            raise StoreError(f"the store has no batch named {name!r}")
        return reader(db, number)

    return _read(location, read)


def has_batch(location: str, name: str) -> bool:
    return _read(location, lambda db, path: _number_of(db, path, name)) is not None


def results(location: str, name: str, after: int) -> list[tuple[int, str, str]]:
    def read(db: sqlite3.Connection, batch: int) -> list[tuple[int, str, str]]:
        page, size = [], 0
        for row in db.execute(
            f"SELECT jobs.number, id, value {_PAGE.format(f'state = {DONE}')}", [batch, after]
        ):
            page.append(row)
            if (size := size + len(row[2] or "")) > PAGE_BYTES:
                break
        return page

    return _read_batch(location, name, read)


def result(location: str, name: str, id: str) -> str | None:
    sql = f"SELECT value FROM {WITH_OUTCOMES} WHERE batch = ? AND id = ? AND state = {DONE}"
    rows = _read_batch(location, name, lambda db, batch: db.execute(sql, [batch, id]).fetchall())
    return rows[0][0] or "null" if rows else None


def failures(location: str, name: str, after: int) -> list[tuple[int, FailedJob]]:
    def read(db: sqlite3.Connection, batch: int) -> list[tuple[int, FailedJob]]:
        details = "NULL, NULL" if file.version(db) == 1 else "traceback, attempts"
        rows = db.execute(
            f"SELECT jobs.number, id, value, {details} {_PAGE.format(f'state >= {FAILED}')}", [batch, after]
        )
        return [(number, failed_job(*fields)) for number, *fields in rows]

    return _read_batch(location, name, read)


def _running(db: sqlite3.Connection, path: str, name: str) -> list[RunningJob]:
    if not is_held(lock_path(path, name)):
        return []
    board, now = read_board(board_path(path, name)), time.time()
    return [
        RunningJob(decode(id), max(0.0, now - at), board.worker)
        for number, at in sorted(board.started_at.items(), key=lambda entry: entry[1])
        for (id,) in db.execute("SELECT id FROM jobs WHERE number = ? AND batch = ?", [number, board.batch])
    ]


def running(location: str, name: str) -> list[RunningJob]:
    return _read_batch(location, name, lambda db, _: _running(db, os.path.realpath(location), name))


def status(location: str) -> list[BatchStatus]:
    def read(db: sqlite3.Connection, path: str) -> list[BatchStatus]:
        if not file.is_store(db, path):
            return []
        jobs = f"{WITH_OUTCOMES} JOIN batches ON batch = batches.number"
        batches = status_of(
            [name for (name,) in db.execute("SELECT name FROM batches ORDER BY number")],
            db.execute(
                f"""SELECT name, rank, sum(state IS {DONE}), sum(coalesce(state, 0) >= {FAILED}), count(*)
                FROM {jobs} GROUP BY name, rank ORDER BY name, rank"""
            ),
            db.execute(f"SELECT name, id, value FROM {jobs} WHERE state >= {FAILED} ORDER BY rank, position"),
        )
        for batch in batches:
            batch.running.extend(_running(db, path, batch.name))
        return batches

    return _read(location, read)


def reset(location: str, name: str, ids: list[str]) -> None:
    with BatchTables(location, name) as tables, tables.changing() as (db, batch):
        for id in ids:
            if (
                number := db.execute(
                    "SELECT number FROM jobs WHERE batch = ? AND id = ?", [batch, id]
                ).fetchone()
            ) is None:
                raise KeyError(decode(id))
            db.execute("DELETE FROM outcomes WHERE job = ?", number)
            db.execute("UPDATE jobs SET crashes = 0 WHERE number = ? AND crashes > 0", number)


def delete(location: str, name: str) -> None:
    with BatchTables(location, name) as tables, tables.changing() as (db, batch):
        db.execute("DELETE FROM outcomes WHERE job IN (SELECT number FROM jobs WHERE batch = ?)", [batch])
        tables.forget_crash()
        db.execute("DELETE FROM jobs WHERE batch = ?", [batch])
        db.execute("DELETE FROM batches WHERE number = ?", [batch])
