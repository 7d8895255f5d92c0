"""The SQL for one batch in a SQLite file."""

import math
import os
import sqlite3
import threading
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar, cast

from ...errors import StoreError
from ...jobs import BatchProgress, BatchResult
from ..admin import no_such_batch
from ..format import DONE, NEEDS_RESET, PENDING, decode, encode
from ..rows import CRASHES_TO_RUN_ALONE, Outcome, Row, key_ranges, result_of
from ..spool import JobSpool
from . import file
from .file import as_store_error
from .lock import Board, board_path, inode, locked, read_board, remove_board
from .submit import add, submit

T = TypeVar("T")
SortKey = tuple[float, float]  # a job's rank, and its place in the call's list
Numbered = list[tuple[int, Row]]  # jobs, each with its number

WITH_OUTCOMES = "jobs LEFT JOIN outcomes ON job = jobs.number"
_THIS_CALL = "batch = :batch AND run = :run"
_RESULTS = f"""SELECT job, id, value, state FROM {WITH_OUTCOMES}
    WHERE batch = :batch AND state <= {DONE} AND value NOTNULL"""
_SMALL_DATA = 1000  # characters; more is read only when the job starts
_MAX_GROUP_SIZE = 160  # SQLite before 3.32 allows 999 values in a statement


class _Waiter(Generic[T]):
    """A thread that waits for its item to be written."""

    __slots__ = ("item", "latch", "saved")

    def __init__(self, item: T) -> None:
        self.item, self.saved, self.latch = item, False, threading.Lock()
        self.latch.acquire()


class GroupCommit(Generic[T]):
    """The first thread to arrive writes every waiter's item. Then it wakes them, and the next writer."""

    def __init__(self, write: Callable[[list[T]], object]) -> None:
        self._write = write
        self._waiting: list[_Waiter[T]] = []
        self._lock = threading.Lock()

    def save(self, item: T) -> None:
        """Return once `item` is written. If the write fails, this raises and the next waiter retries."""
        me = _Waiter(item)
        with self._lock:
            self._waiting.append(me)
            first = self._waiting[0] is me
        if not first:
            me.latch.acquire()
            if me.saved:
                return
        written = [me]
        try:
            group = self._waiting[:_MAX_GROUP_SIZE]
            self._write([waiter.item for waiter in group])
            written = group
        finally:
            with self._lock:
                del self._waiting[: len(written)]
                next_writer = self._waiting[:1]
            for waiter in written:
                waiter.saved = True
            for waiter in next_writer + written[1:]:
                waiter.latch.release()


@dataclass(slots=True)
class Entry:
    """An outcome on its way into the store."""

    job: int
    outcome: Outcome
    start_number: int | None
    attempts: int
    added_numbers: Sequence[int] = ()  # of the jobs that it has really added, once it is written

    def columns(self) -> tuple[object, ...]:
        state, value, traceback = self.outcome[:3]
        return self.job, state, self.start_number, value, self.attempts, traceback


class BatchTables:
    """One batch's rows. `with` takes the batch's lock. Any thread may call its methods."""

    board: Board  # it is set by `submit_jobs`

    def __init__(self, path: str, name: str) -> None:
        self._display_name, self.path, self._name = path, os.path.realpath(path), name
        self._this_call: dict[str, int] = {}
        self._closing = False
        # These are reentrant, so that closing still works if Ctrl-C has left one taken on the main thread.
        self._writing, self._reading = threading.RLock(), threading.RLock()
        self._commits = GroupCommit(self._write)

    def __enter__(self) -> Self:
        with ExitStack() as stack, as_store_error(self._display_name):
            file.check_path(self.path, self._display_name)
            file.migrate(self.path)
            stack.enter_context(locked(self.path, self._name))
            self._writer = stack.enter_context(closing(file.connect(self.path, "mode=rwc")))
            self._reader = stack.enter_context(closing(file.connect(self.path, "mode=rw")))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._closing = True
        with self._writing, self._reading, as_store_error(self._display_name):
            self._stack.close()

    def submit_jobs(self, jobs: JobSpool, counts_crashes: bool = True) -> None:
        """In one transaction, make these the batch's jobs, and set the failed ones to run again."""
        path = board_path(self.path, self._name)
        with self._writing, as_store_error(self._display_name):
            file.prepare(self._writer, self.path)
            last_board = read_board(path) if counts_crashes else None
            self._this_call = submit(self._writer, self._name, jobs, last_board)
            self._writer.execute("COMMIT")
            self._wal_inode = inode(f"{self.path}-wal")
            self.board = self._stack.enter_context(closing(Board(path, **self._this_call)))

    def rename(self, decide: Callable[[Any, Any], tuple[Any, object] | None]) -> None:
        """Go through the results of the jobs that this call omits, and move some to jobs that it has."""
        with self._query(f"{_RESULTS} AND run != :run") as cursor:
            moves = [
                {**self._this_call, "old": job, "id": encode(new[0]), "value": encode(new[1])}
                for job, id, value, _ in cursor
                if (new := decide(decode(id), decode(value))) is not None
            ]
        with self._transaction() as db:
            for move in moves:
                if db.execute(
                    f"""UPDATE OR REPLACE outcomes SET value = :value,
                        job = (SELECT number FROM jobs WHERE batch = :batch AND id = :id)
                    WHERE job = :old AND NOT EXISTS ({_RESULTS} AND id = :id)""",
                    move,
                ).rowcount:
                    db.execute("DELETE FROM jobs WHERE number = :old", move)

    def review(self, new_state: Callable[[Any, Any], int | None]) -> None:
        """Go through the results, of this call or an earlier one.

        `new_state` is given each one's id and result. It returns None to forget the result, DONE to keep it,
        or PENDING to keep it and yet have the job run again.
        """
        with self._query(_RESULTS) as cursor:
            changes = [
                (state, job)
                for job, id, value, old in cursor
                if (state := new_state(decode(id), decode(value))) != old
            ]
        with self._transaction() as db:
            for state, job in changes:
                if state is None:
                    db.execute("DELETE FROM outcomes WHERE job = ?", [job])
                else:
                    db.execute("UPDATE outcomes SET state = ? WHERE job = ?", [state, job])

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._writing, as_store_error(self._display_name):
            file.execute(self._writer, "BEGIN IMMEDIATE", stop=lambda: self._closing)
            try:
                yield self._writer
                self._writer.execute("COMMIT")
            finally:
                self._writer.rollback()

    @contextmanager
    def changing(self) -> Iterator[tuple[sqlite3.Connection, int]]:
        """A transaction on a batch that exists. This gives the connection and the batch's number."""
        db = self._writer
        with self._writing, as_store_error(self._display_name):
            file.prepare(db, self.path)
            row = db.execute("SELECT number FROM batches WHERE name = ?", [encode(self._name)]).fetchone()
            if row is None:
                raise no_such_batch(self._name)
            yield db, row[0]
            db.execute("COMMIT")

    def remove_board(self) -> None:
        """No job is then counted as having crashed. This is safe in a signal handler."""
        remove_board(board_path(self.path, self._name))

    def ranks_needing_reset(self) -> list[float]:
        """The rank of each of this call's jobs that stays failed until it is reset."""
        sql = f"SELECT rank FROM {WITH_OUTCOMES} WHERE {_THIS_CALL} AND state = {NEEDS_RESET}"
        with self._query(sql) as cursor:
            return [rank for (rank,) in cursor]

    def record(self, entry: Entry) -> None:
        """Write an outcome together with the jobs that it adds, and return once they are on disk."""
        self._commits.save(entry)

    def _write(self, entries: list[Entry]) -> None:
        db, adds_jobs = self._writer, any(entry.outcome.added for entry in entries)
        sql = f"""INSERT INTO outcomes VALUES {",".join(["(?,?,?,?,?,?)"] * len(entries))}
            ON CONFLICT (job) DO UPDATE SET state = excluded.state, value = excluded.value,
                started = coalesce(started, excluded.started), attempts = excluded.attempts,
                traceback = excluded.traceback"""
        values = [value for entry in entries for value in entry.columns()]
        with self._writing, as_store_error(self._display_name):
            if adds_jobs:
                with self._transaction():
                    db.execute(sql, values)
                    for entry in entries:
                        entry.added_numbers = add(db, self._this_call, entry.outcome.added)
            else:
                file.execute(db, sql, values, lambda: self._closing)
            if inode(f"{self.path}-wal") != self._wal_inode:
                raise StoreError(f"{self._display_name}: its -wal file was removed while the batch ran")

    @contextmanager
    def _query(self, sql: str, **values: object) -> Iterator[sqlite3.Cursor]:
        with self._reading, as_store_error(self._display_name):
            yield file.execute(self._reader, sql, self._this_call | values)

    def _scalar(self, sql: str, **values: object) -> Any:
        with self._query(sql, **values) as cursor:
            return cursor.fetchall()[0][0]

    def progress(self) -> BatchProgress:
        """What the store has recorded of this call's jobs."""
        sql = f"SELECT count(*), total(state = {DONE}), total(state = {NEEDS_RESET}) FROM {WITH_OUTCOMES}"
        with self._query(f"{sql} WHERE {_THIS_CALL}") as cursor:
            return BatchProgress(*map(int, cursor.fetchall()[0]))

    def count_keys(self) -> int:
        return int(self._scalar(f"SELECT count(DISTINCT key) FROM jobs WHERE {_THIS_CALL}"))

    def count_never_failed(self, key: str, most: int, failed: Container[int]) -> int | None:
        """Count up to `most` pending jobs, of a key and the keys inside it, that have never failed.

        `failed` has the numbers of those that have failed in this call. The count is None if the key has no
        pending job at all.
        """
        # The last jobs are the most likely to be pending. A failed job has left an outcome with no value.
        sql = f"""SELECT jobs.number, job ISNULL OR value NOTNULL
            FROM jobs INDEXED BY line_by_key LEFT JOIN outcomes ON job = jobs.number
            WHERE {_THIS_CALL} AND key BETWEEN :first AND :last AND coalesce(state, {PENDING}) = {PENDING}
            ORDER BY key DESC, rank DESC, position DESC"""
        count = None
        for first, last in key_ranges(key):
            with self._query(sql, first=first, last=last) as cursor, closing(cursor):
                for number, is_fresh in cursor:
                    if (count := (count or 0) + (is_fresh and number not in failed)) >= most:
                        return count
        return count

    def last_start_number(self) -> int:
        return self._scalar("SELECT max(started) FROM outcomes") or 0

    def next_rank(self, after: float | None) -> float | None:
        """The rank of the first tier, or of the one that follows `after`."""
        condition = "" if after is None else "AND rank > :after"
        sql = f"SELECT min(rank) FROM jobs WHERE {_THIS_CALL} {condition}"
        return cast(float | None, self._scalar(sql, after=after))

    def pending(self, after: SortKey, up_to: SortKey, most: int, key: str | None = None) -> Numbered:
        """The next jobs that are still to do, apart from those that must run alone.

        A `key` that ends in a comma stands for all the keys that begin with it.
        """
        is_one_key = key is not None and not key.endswith(",")
        select = _select_pending("line_by_key" if is_one_key else "line", f"crashes < {CRASHES_TO_RUN_ALONE}")
        if key is not None:
            select += " AND key = :key" if is_one_key else " AND substr(key, 1, length(:key)) = :key"
        sql = f"""
            SELECT * FROM ({select} AND rank = :rank AND position > :position AND position <= :end
                ORDER BY position LIMIT :most)
            UNION ALL
            SELECT * FROM ({select} AND rank > :rank AND (rank, position) <= (:last, :last_position)
                AND rank <= :last ORDER BY rank, position LIMIT :most)
            LIMIT :most"""
        bounds = dict(zip(("rank", "position", "last", "last_position"), (*after, *up_to), strict=True))
        return self._rows(
            sql, **bounds, end=up_to[1] if after[0] == up_to[0] else math.inf, most=most, key=key
        )

    def pending_among(self, numbers: Sequence[int]) -> Numbered:
        return self._rows(_select_pending(None, f"jobs.number IN ({','.join(map(str, numbers))})"))

    def suspects(self) -> Numbered:
        """The jobs that are still to do and must run alone."""
        return self._rows(
            _select_pending("suspects", f"crashes > 0 AND crashes >= {CRASHES_TO_RUN_ALONE}")
            + " ORDER BY rank, position"
        )

    def _rows(self, sql: str, **values: object) -> Numbered:
        with self._query(sql, **values) as cursor:
            return [(number, Row(*fields)) for number, *fields in cursor.fetchall()]

    def with_data(self, number: int, row: Row) -> Row:
        if row.data:
            return row
        return row._replace(data=self._scalar("SELECT data FROM jobs WHERE number = :number", number=number))

    def result(self, load_results: bool) -> BatchResult[Any]:
        value = "value" if load_results else f"CASE WHEN state != {DONE} THEN value END"
        sql = f"""SELECT id, state, started, {value} FROM {WITH_OUTCOMES}
            WHERE {_THIS_CALL} ORDER BY started, rank, position"""
        with self._query(sql) as cursor:
            return result_of(cursor, load_results)


def _select_pending(index: str | None, condition: str) -> str:
    """Large data is left out: see `with_data`."""
    return f"""SELECT jobs.number, id, CASE WHEN length(data) <= {_SMALL_DATA} THEN data ELSE '' END,
            key, rank, named, position, cost
        FROM jobs {f"INDEXED BY {index}" if index else "NOT INDEXED"} LEFT JOIN outcomes ON job = jobs.number
        WHERE {_THIS_CALL} AND coalesce(state, {PENDING}) = {PENDING} AND {condition}"""
