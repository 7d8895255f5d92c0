"""The SQL for one batch in a SQLite file."""

import os
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from typing import Self

from ...errors import StoreError
from ...storage.format import DONE, FAILED, PENDING, UNSTORABLE, decode, encode
from ...storage.sqlite import file
from ...storage.sqlite.file import as_store_error
from ..rows import Row, check_same_data, result_of
from ..spool import JobSpool
from ..values import BatchResult
from .commits import GroupCommit
from .lock import inode, locked

SortKey = tuple[float, int]  # a job's rank, and its place in the call's list
OutcomeRow = tuple[int, int, int | None, str]  # the job's number, state, start number and value

WITH_OUTCOMES = "jobs LEFT JOIN outcomes ON job = jobs.number"
_THIS_CALL = "batch = :batch AND run = :run"
_SMALL_DATA = 1000  # characters; more is read only when the job starts


class BatchTables:
    """One batch's rows. `with` takes the batch's lock. Any thread may call its methods."""

    def __init__(self, path: str, name: str) -> None:
        self._display_name, self._path, self._name = path, os.path.realpath(path), name
        self._this_call: dict[str, int] = {}
        self._closing = False
        # These are reentrant, so that closing still works if Ctrl-C has left one taken on the main thread.
        self._writing, self._reading = threading.RLock(), threading.RLock()
        self._commits = GroupCommit(self._write)

    def __enter__(self) -> Self:
        with ExitStack() as stack, as_store_error(self._display_name):
            file.check_path(self._path, self._display_name)
            stack.enter_context(locked(self._path, self._name))
            self._writer = stack.enter_context(closing(file.connect(self._path, "mode=rwc")))
            self._reader = stack.enter_context(closing(file.connect(self._path, "mode=rw")))
            self._close = stack.pop_all().close
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._closing = True
        with self._writing, self._reading, as_store_error(self._display_name):
            self._close()

    def submit_jobs(self, jobs: JobSpool) -> None:
        """In one transaction, make these the batch's jobs, and set the failed ones to run again."""
        db = self._writer
        changed: list[str] = []
        with self._writing, as_store_error(self._display_name):
            # The statement below calls this for each completed job whose data differs. It is a function
            # written in C, since SQLite would turn a Ctrl-C inside a Python one into an error of its own.
            db.create_function("changed", 1, changed.append)
            file.prepare(db, self._path)
            name = (encode(self._name),)
            db.execute(
                "INSERT INTO batches VALUES (NULL, ?, 1) ON CONFLICT (name) DO UPDATE SET run = run + 1", name
            )
            batch, run = db.execute("SELECT number, run FROM batches WHERE name = ?", name).fetchone()
            self._this_call = {"batch": batch, "run": run}
            db.executemany(
                f"""INSERT INTO jobs VALUES (NULL, {batch}, {run}, ?, ?, ?, ?, ?, ?, ?)
                ON CONFLICT (batch, id) DO UPDATE SET run = excluded.run, key = excluded.key,
                    rank = excluded.rank, cost = excluded.cost,
                    named = excluded.named, position = excluded.position,
                    data = CASE WHEN data != excluded.data
                        AND (SELECT state FROM outcomes WHERE job = number) = {DONE}
                        THEN coalesce(changed(id || char(10) || data || char(10) || excluded.data), data)
                        ELSE excluded.data END""",
                jobs.rows(),
            )
            for lines in changed:
                check_same_data(*lines.split("\n"))
            db.execute(
                f"""UPDATE outcomes SET state = {PENDING}, value = NULL
                WHERE state = {FAILED} AND (SELECT {_THIS_CALL} FROM jobs WHERE number = job)""",
                self._this_call,
            )
            db.execute("COMMIT")
            self._wal_inode = inode(f"{self._path}-wal")

    def forget(self, should_forget: Callable[[str], bool]) -> None:
        """Drop the results of the jobs, of this call or an earlier one, whose ids `should_forget` selects."""
        sql = f"SELECT job, id FROM {WITH_OUTCOMES} WHERE batch = :batch AND state = {DONE}"
        with self._query(sql) as cursor:
            void = [(number,) for number, id in cursor if should_forget(decode(id))]
        with self._writing, as_store_error(self._display_name):
            file.execute(self._writer, "BEGIN IMMEDIATE")
            self._writer.executemany("DELETE FROM outcomes WHERE job = ?", void)
            self._writer.execute("COMMIT")

    def reset(self, ids: list[str]) -> None:
        db = self._writer
        with self._writing, as_store_error(self._display_name):
            file.prepare(db, self._path)
            sql = (
                "SELECT number FROM jobs WHERE batch = (SELECT number FROM batches WHERE name = ?) AND id = ?"
            )
            for id in ids:
                if (number := db.execute(sql, (encode(self._name), id)).fetchone()) is None:
                    raise KeyError(decode(id))
                db.execute("DELETE FROM outcomes WHERE job = ?", number)
            db.execute("COMMIT")

    def unstorable_ranks(self) -> list[float]:
        """The rank of each of this call's jobs that stays failed until it is reset."""
        sql = f"SELECT rank FROM {WITH_OUTCOMES} WHERE {_THIS_CALL} AND state = {UNSTORABLE}"
        with self._query(sql) as cursor:
            return [rank for (rank,) in cursor]

    def record(self, outcome: OutcomeRow) -> None:
        """Write an outcome, and return once it is on disk."""
        self._commits.save(outcome)

    def _write(self, outcomes: list[OutcomeRow]) -> None:
        sql = f"""INSERT INTO outcomes VALUES {",".join(["(?,?,?,?)"] * len(outcomes))}
            ON CONFLICT (job) DO UPDATE SET state = excluded.state, value = excluded.value,
                started = coalesce(started, excluded.started)"""
        with self._writing, as_store_error(self._display_name):
            file.execute(self._writer, sql, [*chain(*outcomes)], lambda: self._closing)
            if inode(f"{self._path}-wal") != self._wal_inode:
                raise StoreError(f"{self._display_name}: its -wal file was removed while the batch ran")

    @contextmanager
    def _query(self, sql: str, **values: object) -> Iterator[sqlite3.Cursor]:
        with self._reading, as_store_error(self._display_name):
            yield file.execute(self._reader, sql, self._this_call | values)

    def _scalar(self, sql: str) -> int:
        with self._query(sql) as cursor:
            number: int = cursor.fetchall()[0][0]
            return number

    def count_done(self) -> int:
        return self._scalar(f"SELECT count(*) FROM {WITH_OUTCOMES} WHERE {_THIS_CALL} AND state = {DONE}")

    def count_keys(self) -> int:
        return self._scalar(f"SELECT count(DISTINCT key) FROM jobs WHERE {_THIS_CALL}")

    def last_start_number(self) -> int:
        return self._scalar("SELECT coalesce(max(started), 0) FROM outcomes")

    def pending(
        self, after: SortKey, last_rank: float, most: int, key: str | None = None
    ) -> Sequence[tuple[int, Row]]:
        """The next jobs that are still to do, with their numbers. Large data is left out: see `with_data`."""
        select = f"""SELECT jobs.number, id, CASE WHEN length(data) <= {_SMALL_DATA} THEN data ELSE '' END,
                key, rank, named, position, cost
            FROM jobs INDEXED BY {"line" if key is None else "line_by_key"}
                LEFT JOIN outcomes ON job = jobs.number
            WHERE {_THIS_CALL} AND coalesce(state, {PENDING}) = {PENDING}
                {"" if key is None else "AND key = :key"}"""
        sql = f"""
            SELECT * FROM ({select} AND rank = :rank AND position > :position ORDER BY position LIMIT :most)
            UNION ALL
            SELECT * FROM ({select} AND rank > :rank AND rank <= :last ORDER BY rank, position LIMIT :most)
            LIMIT :most"""
        with self._query(sql, rank=after[0], position=after[1], last=last_rank, most=most, key=key) as cursor:
            return [(number, Row(*fields)) for number, *fields in cursor.fetchall()]

    def with_data(self, number: int, row: Row) -> Row:
        if row.data:
            return row
        with self._query("SELECT data FROM jobs WHERE number = :number", number=number) as cursor:
            return row._replace(data=cursor.fetchall()[0][0])

    def result(self) -> BatchResult:
        sql = f"""SELECT id, state, started, value FROM {WITH_OUTCOMES} WHERE {_THIS_CALL}
            ORDER BY started, rank, position"""
        with self._query(sql) as cursor:
            return result_of(cursor)
