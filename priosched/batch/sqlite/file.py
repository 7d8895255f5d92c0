"""The store as a file: its format, how to look at it without writing, and the lock on a batch."""

import hashlib
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from ..rows import check_version
from ..values import StoreError

T = TypeVar("T")

VERSION = 1
_APPLICATION_ID = int.from_bytes(b"prio")
_BUSY_SECONDS = 300  # another batch in the same file may be taking in a million jobs

# Names, ids, data, keys and values are JSON text. `run` counts the calls of run_batch, and a job
# belongs to the latest call that named it.
_SCHEMA = (
    "CREATE TABLE batches (number INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, run INTEGER NOT NULL)",
    """CREATE TABLE jobs (
        number INTEGER PRIMARY KEY, batch INTEGER NOT NULL, run INTEGER NOT NULL,
        id TEXT NOT NULL, data TEXT NOT NULL, key TEXT NOT NULL,
        rank REAL NOT NULL, named INTEGER NOT NULL, position INTEGER NOT NULL, UNIQUE (batch, id))""",
    "CREATE INDEX line ON jobs (batch, run, rank, position)",
    "CREATE INDEX line_by_key ON jobs (batch, run, key, rank, position)",
    "CREATE TABLE outcomes (job INTEGER PRIMARY KEY, state INTEGER NOT NULL, started INTEGER, value TEXT)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)


def connect(path: str, mode: str) -> sqlite3.Connection:
    uri = f"{Path(path).as_uri()}?{mode}"
    return sqlite3.connect(uri, _BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True)


def is_store(db: sqlite3.Connection, path: str) -> bool:
    """False for an empty database. Anything else that is not ours is refused."""
    refusal = StoreError(f"{path} is not a priosched store")
    try:
        owner, version, tables = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
    except sqlite3.DatabaseError as error:
        raise refusal if getattr(error, "sqlite_errorname", "") == "SQLITE_NOTADB" else error from None
    if owner == _APPLICATION_ID:
        check_version(path, version, VERSION)
    elif owner or version or tables or os.path.getsize(path) == 1:  # SQLite takes one byte for none
        raise refusal
    return bool(owner)


def read(path: str, reader: Callable[[sqlite3.Connection], T]) -> T:
    """Read one snapshot, and leave no trace."""

    def at_rest() -> int | None:
        return None if os.path.exists(f"{path}-wal") else os.stat(path).st_mtime_ns

    if not os.path.isfile(path):
        raise StoreError(f"{path} is not a priosched store: there is no such file")
    # Even a read-only connection would leave a -wal and a -shm file beside a store at rest.
    if (before := at_rest()) is not None:
        with suppress(sqlite3.DatabaseError), closing(connect(path, "immutable=1")) as db:
            answer = reader(db)
            if at_rest() == before:
                return answer
    with closing(connect(path, "mode=ro")) as db:
        db.execute("BEGIN")
        return reader(db)


def prepare(db: sqlite3.Connection, path: str) -> None:
    """Make a connection durable, begin a transaction, and create the tables if there are none."""
    for tries_left in reversed(range(500)):
        try:
            db.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:  # this one statement does not wait for a lock
            if not tries_left or getattr(error, "sqlite_errorname", "") != "SQLITE_BUSY":
                raise
            time.sleep(0.01)
    for setting in ("synchronous = FULL", "fullfsync = ON", "cache_size = -16000"):
        db.execute(f"PRAGMA {setting}")
    db.execute("BEGIN IMMEDIATE")
    if not is_store(db, path):
        for statement in _SCHEMA:
            db.execute(statement)


def _inode(path: str) -> int | None:
    with suppress(FileNotFoundError):
        return os.stat(path).st_ino
    return None


@contextmanager
def locked(path: str, name: str) -> Iterator[None]:
    """Hold the right to run one batch.

    The lock is SQLite's own, on an empty file beside the store. So it holds between threads too, no
    forked child inherits it, and it ends with the process.
    """
    lock = f"{path}-lock-{hashlib.sha256(ascii(name).encode()).hexdigest()[:16]}"
    while True:
        before = _inode(lock)
        with closing(sqlite3.connect(lock, 0.1, isolation_level=None)) as db:
            try:
                db.execute("PRAGMA journal_mode = OFF")
                db.execute("BEGIN EXCLUSIVE")
            except sqlite3.OperationalError as error:
                if getattr(error, "sqlite_errorname", "") == "SQLITE_BUSY":
                    raise StoreError(f"the batch {name!r} is already running on {path}") from None
                if _inode(lock) == before:
                    raise
                continue
            if before is not None and _inode(lock) == before:  # else its last holder has just deleted it
                try:
                    yield
                finally:
                    with suppress(OSError):
                        os.unlink(lock)
                return
