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


class Admin(admin.Admin):
    """Reads and changes the batches in a file."""

    def read(self, *statements: admin.Statement, most_bytes: int | None = None) -> list[list[Any]]:
        def read(db: sqlite3.Connection) -> list[list[Any]]:
            answers: list[list[Any]] = [[] for _ in statements]
            details = (
                "NULL, NULL" if (is_store := file.is_store(db, path)) and file.version(db) == 1 else None
            )
            for rows, (sql, *args) in zip(answers, statements if is_store else (), strict=False):
                sql = sql.format(
                    jobs=WITH_OUTCOMES, details=details or "traceback, attempts", has_id="id = $2"
                )
                size = 0
                for row in db.execute(sql.replace("$", "?"), args):
                    rows.append(row)
                    if (
                        most_bytes
                        and rows is answers[-1]
                        and (size := size + len(row[-1] or "")) > most_bytes
                    ):
                        break
            return answers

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
                number = db.execute(
                    "SELECT number FROM jobs WHERE batch = ? AND id = ?", [batch, id]
                ).fetchone()
                if number is None:
                    raise KeyError(decode(id))
                db.execute("DELETE FROM outcomes WHERE job = ?", number)
                db.execute("UPDATE jobs SET crashes = 0 WHERE number = ? AND crashes > 0", number)

    def delete(self, name: str) -> None:
        with BatchTables(self.location, name) as tables, tables.changing() as (db, batch):
            db.execute("DELETE FROM outcomes WHERE job IN (SELECT number FROM jobs WHERE batch = ?)", [batch])
            tables.remove_board()
            db.execute("DELETE FROM jobs WHERE batch = ?", [batch])
            db.execute("DELETE FROM batches WHERE number = ?", [batch])
