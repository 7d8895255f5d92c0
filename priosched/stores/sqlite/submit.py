"""Entering jobs into a SQLite store: those of a call, and those that a job adds.

Both need an open transaction.
"""

import sqlite3
from collections.abc import Iterable, Mapping, Sequence

from ..format import ADDED_POSITION, DONE, FAILED, PENDING, encode
from ..rows import CRASHED, CRASHES_TO_FAIL, Row, check_same_data
from .lock import Board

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


def submit(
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


def add(db: sqlite3.Connection, this_call: Mapping[str, int], rows: Sequence[Row]) -> list[int]:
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
