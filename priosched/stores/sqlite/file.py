"""The store as a file: its format, and how to open it, with or without writing."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from ...errors import StoreError
from ..format import FAILED, VERSION, check_version, older_process_error
from ..rows import redact_failure
from .lock import is_held, lock_files

T = TypeVar("T")

_APPLICATION_ID = int.from_bytes(b"prio")
BUSY_SECONDS = 300  # another batch in the same file may be taking in a million jobs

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
)
_ADDED_IN_VERSION_2 = (
    "ALTER TABLE jobs ADD cost TEXT NOT NULL DEFAULT '1'",
    # By `add_jobs`, and so part of every later call.
    "ALTER TABLE jobs ADD is_added INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE jobs ADD crashes INTEGER NOT NULL DEFAULT 0",  # how often its process died while it ran
    "CREATE INDEX added ON jobs (batch) WHERE is_added",
    "CREATE INDEX suspects ON jobs (batch) WHERE crashes > 0",
    "ALTER TABLE outcomes ADD attempts INTEGER",
    "ALTER TABLE outcomes ADD traceback TEXT",
    # The shared rates of each key, as `limits/shared.py` writes them. Times are seconds since the epoch.
    "CREATE TABLE spending (key TEXT PRIMARY KEY, record TEXT NOT NULL, written_at REAL, expires_at REAL)",
    "CREATE INDEX spending_by_expiry ON spending (expires_at)",
)
_STEPS = (_SCHEMA, _ADDED_IN_VERSION_2)  # `format.py` says what each version has changed


@contextmanager
def as_store_error(what: str) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError, MemoryError) as error:
        raise StoreError(f"{what}: {str(error) or 'out of memory'}") from error


def connect(path: str, mode: str) -> sqlite3.Connection:
    if sqlite3.sqlite_version_info < (3, 24):  # which brought ON CONFLICT DO UPDATE
        raise StoreError(f"a store needs SQLite 3.24 or later, and this Python has {sqlite3.sqlite_version}")
    # The separators are escaped too. Otherwise SQLite would refuse a UNC path, taking its server for a host.
    uri = f"file:{quote(os.fsencode(path), safe='')}?{mode}"
    return sqlite3.connect(uri, timeout=0.1, isolation_level=None, check_same_thread=False, uri=True)


def is_busy(error: Exception) -> bool:
    return str(getattr(error, "sqlite_errorname", "")).startswith("SQLITE_BUSY")


def execute(
    db: sqlite3.Connection, sql: str, values: Any = (), stop: Callable[[], bool] = lambda: False
) -> sqlite3.Cursor:
    """Run a statement. This waits for a busy file itself, because Ctrl-C cannot interrupt SQLite's wait."""
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            return db.execute(sql, values)
        except sqlite3.OperationalError as error:
            if not is_busy(error) or stop() or time.monotonic() > deadline:
                raise
        time.sleep(0.01)


def version(db: sqlite3.Connection, path: str) -> int:
    """The format version, or 0 for an empty database. Anything else that is not ours is refused."""
    refusal = StoreError(f"{path} is not a priosched store")
    sql = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    try:
        owner, found, tables = execute(db, sql).fetchone()
    except sqlite3.DatabaseError as error:
        raise refusal if getattr(error, "sqlite_errorname", "") == "SQLITE_NOTADB" else error from None
    # SQLite takes a file of one byte for an empty one.
    if owner != _APPLICATION_ID and (owner or found or tables or os.path.getsize(path) == 1):
        raise refusal
    check_version(path, found)
    return int(found)


def read(path: str, reader: Callable[[sqlite3.Connection], T]) -> T:
    """Call `reader` on one snapshot of the store, without creating or changing any file."""

    def closed_mtime() -> int | None:
        return None if os.path.exists(f"{path}-wal") else os.stat(path).st_mtime_ns

    if not os.path.isfile(path):
        raise StoreError(f"{path} is not a priosched store: there is no such file")
    # Even a read-only connection would leave a -wal and a -shm file beside a store that nobody has open. So
    # such a store is read as immutable, and read again in the usual way if it turns out to have changed.
    if (before := closed_mtime()) is not None:
        with suppress(sqlite3.DatabaseError), closing(connect(path, "immutable=1")) as db:
            answer = reader(db)
            if closed_mtime() == before:
                return answer
    with closing(connect(path, "mode=ro")) as db:
        db.execute("BEGIN")
        return reader(db)


def check_path(path: str, display_name: str) -> int:
    """Return the version, or refuse a path that is no store and no place for one. This never writes."""
    if not os.path.isdir(os.path.dirname(path)):
        raise StoreError(f"the folder of {display_name} does not exist")
    return read(path, lambda db: version(db, path)) if os.path.exists(path) else 0


def open_for_writing(path: str, stop: Callable[[], bool] = lambda: False) -> sqlite3.Connection:
    """Return a durable connection to a store, which is first created or brought up to date if need be."""
    with ExitStack() as stack:
        db = stack.enter_context(closing(connect(path, "mode=rwc")))
        for setting in ("journal_mode = WAL", "synchronous = FULL", "fullfsync = ON", "cache_size = -16000"):
            execute(db, f"PRAGMA {setting}", stop=stop)
        if version(db, path) < VERSION:
            execute(db, "BEGIN IMMEDIATE", stop=stop)
            if (found := version(db, path)) < VERSION:  # unless another process has been faster
                _migrate(db, path, found)
            db.execute("COMMIT")
        stack.pop_all()
    return db


def _migrate(db: sqlite3.Connection, path: str, found: int) -> None:
    # A process of this version migrates before it takes a batch's lock, so whoever holds one is older.
    if found and any(map(is_held, lock_files(path))):
        raise older_process_error(path)
    for statement in chain(*_STEPS[found:], [f"PRAGMA user_version = {VERSION}"]):
        db.execute(statement)
    if found:
        errors = db.execute(f"SELECT value, traceback, job FROM outcomes WHERE state >= {FAILED}").fetchall()
        db.execute("PRAGMA secure_delete = ON")  # or the old texts would stay in the file's free space
        sql = "UPDATE outcomes SET value = ?, traceback = ? WHERE job = ?"
        db.executemany(sql, map(redact_failure, errors))
        # Version 2 kept the list of running jobs in the lock file, after its first 16 bytes.
        for lock in lock_files(path):
            Path("-running-".join(lock.rsplit("-lock-", 1))).write_bytes(Path(lock).read_bytes()[16:])
