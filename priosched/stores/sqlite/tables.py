"""The SQL for one batch in a SQLite file."""

import os
import sqlite3
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, Generic, Self, TypeVar

from ...errors import StoreError
from ...jobs import BatchProgress, BatchResult
from ..admin import no_such_batch
from ..format import ADDED_POSITION, DONE, FAILED, NEEDS_RESET, PENDING, VERSION, decode, encode
from ..rows import (
    CRASHED,
    CRASHES_TO_FAIL,
    CRASHES_TO_RUN_ALONE,
    Claim,
    Outcome,
    Row,
    check_same_data,
    key_ranges,
    result_columns,
    result_of,
)
from . import file
from .file import as_store_error
from .lock import Board, inode, locked

T = TypeVar("T")
SortKey = tuple[float, float]  # a job's rank, and its place in the call's list
Numbered = list[tuple[int, Row]]  # jobs, each with its number

WITH_OUTCOMES = "jobs LEFT JOIN outcomes ON job = jobs.number"
_THIS_CALL = "batch = :batch AND run = :run"
_RESULTS = f"""SELECT job, id, value, state FROM {WITH_OUTCOMES}
    WHERE batch = :batch AND state <= {DONE} AND value NOTNULL"""
_SMALL_DATA = 1000  # characters; more is read only when the job starts
# A commit that overwrites a part of the -wal file is synced sooner than one that makes the file longer. So
# SQLite is to start that file afresh after so many pages, and not after its default of 1,000.
_WAL_PAGES = 200
_MAX_GROUP_SIZE = 160  # SQLite before 3.32 allows 999 values in a statement
_COLUMNS = f"batch, run, {', '.join(Row._fields)}"
_STATE = f"coalesce((SELECT state FROM outcomes WHERE job = jobs.number), {PENDING})"
# The added jobs join this call, a job with an outcome is no suspect any more, and failed jobs run again.
_AFTER_ENTERING = (
    f"""UPDATE jobs INDEXED BY added SET run = :run, position = {ADDED_POSITION} + number
    WHERE batch = :batch AND is_added AND run != :run""",
    f"""UPDATE jobs INDEXED BY suspects SET crashes = 0
    WHERE batch = :batch AND crashes > 0 AND {_STATE} != {PENDING}""",
    f"""UPDATE outcomes SET state = {PENDING}, value = NULL, attempts = NULL, traceback = NULL
    WHERE state = {FAILED} AND (SELECT batch = :batch AND run = :run FROM jobs WHERE number = job)""",
)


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


class BatchTables:
    """One batch's rows. `with` takes the batch's lock. Any thread may call its methods."""

    def __init__(self, path: str, name: str) -> None:
        self._display_name, self.path, self._name = path, os.path.realpath(path), name
        self.board = Board(self.path, name)
        self._this_call: dict[str, int] = {}
        self._closing = False
        # These are reentrant, so that closing still works if Ctrl-C has left one taken on the main thread.
        self._writing, self._reading = threading.RLock(), threading.RLock()
        self._commits = GroupCommit(self._write)

    def __enter__(self) -> Self:
        with ExitStack() as stack, as_store_error(self._display_name):
            if 0 < file.check_path(self.path, self._display_name) < VERSION:
                file.open_for_writing(self.path).close()  # this migrates it, which must come before the lock
            stack.enter_context(locked(self.path, self._name))
            self._writer = stack.enter_context(closing(file.open_for_writing(self.path)))
            self._writer.execute(f"PRAGMA wal_autocheckpoint = {_WAL_PAGES}")
            self._reader = stack.enter_context(closing(file.connect(self.path, "mode=rw")))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._closing = True
        with self._writing, self._reading, as_store_error(self._display_name):
            self._stack.close()

    def submit_jobs(self, jobs: Iterable[Sequence[object]], counts_crashes: bool = True) -> None:
        """In one transaction, make these the batch's jobs, and set the failed ones to run again."""
        with self._transaction() as db:
            self._this_call = _submit(db, self._name, jobs, self.board if counts_crashes else None)
        with as_store_error(self._display_name):
            self._wal_inode = inode(f"{self.path}-wal")
            self._stack.enter_context(self.board.writing(**self._this_call))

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
            db.executemany("DELETE FROM outcomes WHERE ? ISNULL AND job = ?", changes)
            db.executemany("UPDATE outcomes SET state = ? WHERE job = ?", changes)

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
        with self._transaction() as db:
            row = db.execute("SELECT number FROM batches WHERE name = ?", [encode(self._name)]).fetchone()
            if row is None:
                raise no_such_batch(self._name)
            yield db, row[0]

    def record(self, claim: Claim, outcome: Outcome) -> None:
        """Write an outcome together with the jobs that it adds, and return once they are on disk."""
        self._commits.save((claim, outcome))

    def _write(self, entries: list[tuple[Claim, Outcome]]) -> None:
        sql = f"""INSERT INTO outcomes (job, started, attempts, state, value, traceback)
            VALUES {",".join(["(?,?,?,?,?,?)"] * len(entries))}
            ON CONFLICT (job) DO UPDATE SET state = excluded.state, value = excluded.value,
                started = coalesce(started, excluded.started), attempts = excluded.attempts,
                traceback = excluded.traceback"""
        values: list[object] = []
        for claim, outcome in entries:
            values += claim.number, claim.start_number, claim.attempts, *outcome[:3]
        with self._writing, as_store_error(self._display_name):
            if adding := [entry for entry in entries if entry[1].added]:
                with self._transaction() as db:
                    db.execute(sql, values)
                    for claim, outcome in adding:
                        claim.added_numbers = _add(db, self._this_call, outcome.added)
            else:
                file.execute(self._writer, sql, values, lambda: self._closing)
            if inode(f"{self.path}-wal") != self._wal_inode:
                raise StoreError(f"{self._display_name}: its -wal file was removed while the batch ran")

    @contextmanager
    def _query(self, sql: str, **values: object) -> Iterator[sqlite3.Cursor]:
        with self._reading, as_store_error(self._display_name):
            yield file.execute(self._reader, sql, self._this_call | values)

    def _fetch(self, sql: str, **values: object) -> list[Any]:
        with self._query(sql, **values) as cursor:
            return cursor.fetchall()

    def progress(self) -> BatchProgress:
        """What the store has recorded of this call's jobs."""
        sql = f"SELECT count(*), total(state = {DONE}), total(state = {NEEDS_RESET}) FROM {WITH_OUTCOMES}"
        return BatchProgress(*map(int, self._fetch(f"{sql} WHERE {_THIS_CALL}")[0]))

    def count_keys(self) -> int:
        return int(self._fetch(f"SELECT count(DISTINCT key) FROM jobs WHERE {_THIS_CALL}")[0][0])

    def count_never_failed(self, key: str, most: int, failed: Container[int]) -> int | None:
        """Count up to `most` pending jobs, of a key and the keys inside it, that have never failed.

        `failed` has the numbers of those that have failed in this call. The count is None if the key has no
        pending job at all.
        """
        # The last jobs are the most likely to be pending. A failed job has left an outcome with no value.
        sql = f"""SELECT jobs.number, job ISNULL OR value NOTNULL {_pending("line_by_key")}
            AND key BETWEEN :first AND :last ORDER BY key DESC, rank DESC, position DESC"""
        count = None
        for first, last in key_ranges(key):
            with self._query(sql, first=first, last=last) as cursor, closing(cursor):
                for number, is_fresh in cursor:
                    if (count := (count or 0) + (is_fresh and number not in failed)) >= most:
                        return count
        return count

    def last_start_number(self) -> int:
        return self._fetch("SELECT max(started) FROM outcomes")[0][0] or 0

    def open_rank(self, first: float) -> float | None:
        """The rank of the first tier, from this rank on, that has a job which has not succeeded."""
        sql = f"""SELECT rank FROM {WITH_OUTCOMES}
            WHERE {_THIS_CALL} AND rank >= :first AND state IS NOT {DONE} ORDER BY rank LIMIT 1"""
        return next((rank for (rank,) in self._fetch(sql, first=first)), None)

    def pending(self, after: SortKey, up_to: SortKey, most: int, key: str = "") -> Numbered:
        """The next jobs that are still to do, apart from those that must run alone.

        A `key` that is empty or ends in a comma stands for all the keys that begin with it.
        """
        is_one_key = key and not key.endswith(",")
        has_key = "key = :key" if is_one_key else "substr(key, 1, length(:key)) = :key"
        sql = f"""{_pending("line_by_key" if is_one_key else "line")} AND {has_key}
            AND (rank, position) > (:rank, :position) AND (rank, position) <= (:last, :end)
            AND crashes < {CRASHES_TO_RUN_ALONE} ORDER BY rank, position LIMIT :most"""
        (rank, position), (last, end) = after, up_to
        return self._jobs(sql, rank=rank, position=position, last=last, end=end, most=most, key=key)

    def pending_among(self, numbers: Sequence[int]) -> Numbered:
        return self._jobs(f"{_pending(None)} AND jobs.number IN ({','.join(map(str, numbers))})")

    def suspects(self) -> Numbered:
        """The jobs that are still to do and must run alone."""
        # The index needs the first part of this condition.
        must_run_alone = f"crashes > 0 AND crashes >= {CRASHES_TO_RUN_ALONE}"
        return self._jobs(f"{_pending('suspects')} AND {must_run_alone} ORDER BY rank, position")

    def _jobs(self, source: str, **values: object) -> Numbered:
        """Large data is left out: see `with_data`."""
        sql = f"""SELECT jobs.number, id, CASE WHEN length(data) <= {_SMALL_DATA} THEN data ELSE '' END,
            key, rank, named, position, cost {source}"""
        return [(row[0], Row._make(row[1:])) for row in self._fetch(sql, **values)]

    def with_data(self, number: int, row: Row) -> Row:
        sql = "SELECT data FROM jobs WHERE number = :number"
        return row if row.data else row._replace(data=self._fetch(sql, number=number)[0][0])

    def result(self, load_results: bool) -> BatchResult[Any]:
        sql = f"SELECT {result_columns(load_results)} FROM {WITH_OUTCOMES} WHERE {_THIS_CALL}"
        with self._query(f"{sql} ORDER BY started, rank, position") as cursor:
            return result_of(cursor, load_results)


def _pending(index: str | None) -> str:
    """The FROM and WHERE of a query for this call's pending jobs."""
    return f"""FROM jobs {f"INDEXED BY {index}" if index else "NOT INDEXED"}
        LEFT JOIN outcomes ON job = jobs.number
        WHERE {_THIS_CALL} AND coalesce(state, {PENDING}) = {PENDING}"""


# Entering jobs. These functions need an open transaction.


def _submit(
    db: sqlite3.Connection, name: str, jobs: Iterable[Sequence[object]], board: Board | None
) -> dict[str, int]:
    """Make these the batch's jobs.

    Returns the numbers of the batch and of this call, as `batch` and `run`. The jobs that are left on `board`
    count as having crashed.
    """
    text = [encode(name)]
    db.execute("INSERT INTO batches VALUES (NULL, ?, 1) ON CONFLICT (name) DO UPDATE SET run = run + 1", text)
    batch, run = db.execute("SELECT number, run FROM batches WHERE name = ?", text).fetchone()
    this_call = {"batch": batch, "run": run}
    if board is not None and (left := board.read())[:2] == (batch, run - 1):  # an older one was counted
        _count_crash(db, left[3])
    _enter(db, batch, run, jobs)
    for sql in _AFTER_ENTERING:
        db.execute(sql, this_call)
    return this_call


def _count_crash(db: sqlite3.Connection, running: Iterable[int]) -> None:
    these = f"number IN ({','.join(map(str, running))}) AND {_STATE} = {PENDING}"
    db.execute(f"UPDATE jobs SET crashes = crashes + 1 WHERE {these}")
    db.execute(
        f"""INSERT OR REPLACE INTO outcomes (job, state, value, attempts)
        SELECT number, ?, ?, crashes FROM jobs WHERE {these} AND crashes >= {CRASHES_TO_FAIL}""",
        [CRASHED.state, CRASHED.value],
    )


def _enter(db: sqlite3.Connection, batch: int, run: int, jobs: Iterable[Sequence[object]]) -> None:
    # The statement below calls this for each completed job whose data differs. It is a function written in C,
    # since SQLite would turn a Ctrl-C inside a Python one into an error of its own.
    changed: list[str] = []
    db.create_function("changed", 1, changed.append)
    db.executemany(
        f"""INSERT INTO jobs ({_COLUMNS}) VALUES ({batch}, {run}, ?, ?, ?, ?, ?, ?, ?)
        ON CONFLICT (batch, id) DO UPDATE SET run = excluded.run, key = excluded.key, rank = excluded.rank,
            cost = excluded.cost, named = excluded.named, position = excluded.position,
            data = CASE WHEN data != excluded.data AND {_STATE} = {DONE}
                THEN coalesce(changed(id || char(10) || data || char(10) || excluded.data), data)
                ELSE excluded.data END""",
        jobs,
    )
    for lines in changed:
        check_same_data(*lines.split("\n"))


def _add(db: sqlite3.Connection, this_call: Mapping[str, int], rows: Sequence[Row]) -> list[int]:
    """Enter those of these jobs that are new to this call and have no result, and return their numbers.

    A job that only an earlier call has listed is taken into this one, or it would silently never run.
    """
    numbers = []
    for row in rows:
        sql = f"SELECT number, run, {_STATE} FROM jobs WHERE batch = ? AND id = ?"
        known = db.execute(sql, [this_call["batch"], row.id]).fetchone()
        if known is None:
            (number,) = db.execute("SELECT max(number) + 1 FROM jobs").fetchone()
        elif known[1] != this_call["run"] and known[2] in (PENDING, FAILED):
            db.execute("DELETE FROM outcomes WHERE job = ?", [number := known[0]])
        else:
            continue
        db.execute(
            f"""INSERT OR REPLACE INTO jobs (number, {_COLUMNS}, is_added)
            VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 1)""",
            [number, this_call["batch"], this_call["run"], *row._replace(position=ADDED_POSITION + number)],
        )
        numbers.append(number)
    return numbers
