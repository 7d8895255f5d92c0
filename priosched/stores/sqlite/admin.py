"""The `Admin` for SQLite."""

import os
import sqlite3
import time
from typing import Any

from ...jobs import RunningJob
from .. import admin
from ..format import decode
from . import file
from .lock import board_path, is_held, lock_path, read_board
from .tables import WITH_OUTCOMES, BatchTables


def _up_to_size(rows: sqlite3.Cursor, most_bytes: int) -> list[Any]:
    page, size = [], 0
    while size <= most_bytes and (row := rows.fetchone()):
        page.append(row)
        size += len(str(row[-1]))
    return page


class Admin(admin.Admin):
    """Reads and changes the batches in a file."""

    def read(self, *statements: admin.Statement, most_bytes: int | None = None) -> list[list[Any]]:
        def read(db: sqlite3.Connection) -> list[list[Any]]:
            if not file.is_store(db, path):
                return [[] for _ in statements]
            details = "NULL, NULL" if file.version(db) == 1 else "traceback, attempts"
            parts = {"jobs": WITH_OUTCOMES, "details": details, "has_id": "id = $2"}
            cursors = (db.execute(sql.format(**parts).replace("$", "?"), args) for sql, *args in statements)
            return [_up_to_size(rows, most_bytes) if most_bytes else list(rows) for rows in cursors]

        path = os.path.realpath(self.location)
        with file.as_store_error(self.location):
            return file.read(path, read)

    def running(self) -> dict[str, list[RunningJob]]:
        path, running = os.path.realpath(self.location), {}
        for name in (decode(text) for (text,) in self.read(("SELECT name FROM batches",))[0]):
            with file.as_store_error(self.location):
                if not is_held(lock_path(path, name)):
                    continue
                board, now = read_board(board_path(path, name)), time.time()
            numbers = ",".join(map(str, board.started_at))
            sql = f"SELECT number, id FROM jobs WHERE batch + 0 = $1 AND number IN ({numbers})"
            jobs = sorted(self.read((sql, board.batch))[0], key=lambda job: board.started_at[job[0]])
            running[name] = [
                RunningJob(decode(id), max(0.0, now - board.started_at[number]), board.worker)
                for number, id in jobs
            ]
        return running

    def reset(self, name: str, ids: list[str]) -> None:
        with BatchTables(self.location, name) as tables, tables.changing() as (db, batch):
            for id in ids:
                found = db.execute("SELECT number FROM jobs WHERE batch = ? AND id = ?", [batch, id])
                if (number := found.fetchone()) is None:
                    raise KeyError(decode(id))
                db.execute("DELETE FROM outcomes WHERE job = ?", number)
                db.execute("UPDATE jobs SET crashes = 0 WHERE number = ? AND crashes > 0", number)

    def delete(self, name: str) -> None:
        with BatchTables(self.location, name) as tables, tables.changing() as (db, batch):
            db.execute("DELETE FROM outcomes WHERE job IN (SELECT number FROM jobs WHERE batch = ?)", [batch])
            tables.remove_board()
            db.execute("DELETE FROM jobs WHERE batch = ?", [batch])
            db.execute("DELETE FROM batches WHERE number = ?", [batch])
