"""The `Admin` for SQLite."""

import os
import sqlite3
import time
from typing import Any

from .. import admin
from ..format import decode
from . import file
from .lock import Board
from .tables import WITH_OUTCOMES, BatchTables


def _up_to_size(rows: sqlite3.Cursor, most_bytes: int) -> list[Any]:
    page, size = [], 0
    while size <= most_bytes and (row := rows.fetchone()):
        page.append(row)
        size += len(row[2] or "")
    return page


class Admin(admin.Admin):
    """Reads and changes the batches in a file."""

    def read(self, *statements: admin.Statement) -> list[list[Any]]:
        def read(db: sqlite3.Connection) -> list[list[Any]]:
            if not (version := file.version(db, path)):
                return [[] for _ in statements]
            details, answers = "NULL, NULL" if version == 1 else "traceback, attempts", []
            for sql, args, most_bytes in statements:
                sql = sql.format(jobs=WITH_OUTCOMES, details=details, has_id="id = $2")
                rows = db.execute(sql.replace("$", "?"), args)
                answers.append(_up_to_size(rows, most_bytes) if most_bytes else list(rows))
            return answers

        path = os.path.realpath(self.location)
        with file.as_store_error(self.location):
            return file.read(path, read)

    def read_running(self) -> list[tuple[str, str, float, str]]:
        running = []
        with file.as_store_error(self.location):
            for (name,) in self.read(admin.Statement("SELECT name FROM batches"))[0]:
                if (board := Board(os.path.realpath(self.location), decode(name))).is_live():
                    (batch, _, worker, started_at), now = board.read(), time.time()
                    numbers = ",".join(map(str, started_at))
                    sql = f"SELECT number, id FROM jobs WHERE batch + 0 = {batch} AND number IN ({numbers})"
                    (jobs,) = self.read(admin.Statement(sql))
                    running += [(name, id, max(0.0, now - started_at[number]), worker) for number, id in jobs]
        return sorted(running, key=lambda job: -job[2])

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
            tables.board.delete()
            db.execute("DELETE FROM jobs WHERE batch = ?", [batch])
            db.execute("DELETE FROM batches WHERE number = ?", [batch])
