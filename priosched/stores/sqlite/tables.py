"""The SQL for one batch in a SQLite file."""

import os
import sqlite3
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, Generic, Self, TypeVar

from ...errors import StoreError
from ...jobs import BatchProgress, BatchResult
from ..admin import no_such_batch
from ..format import DONE, NEEDS_RESET, PENDING, VERSION, decode, encode
from ..rows import CRASHES_TO_RUN_ALONE, Claim, Outcome, Row, key_ranges, result_columns, result_of
from . import file
from .file import as_store_error
from .lock import Board, inode, locked
from .submit import add, submit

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
            self._this_call = submit(db, self._name, jobs, self.board if counts_crashes else None)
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
                        claim.added_numbers = add(db, self._this_call, outcome.added)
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
