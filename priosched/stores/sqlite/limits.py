"""Shared rates in a SQLite file."""

import os
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial

from ... import clock
from ...limits.shared import Ledger, Reply, Request
from . import file
from .lock import inode

_BUSY_SECONDS = 5
_BUSY_NAP = 0.0005  # SQLite's own waits soon grow to tens of milliseconds, in which permits would go unused

# A connection that is open at a fork leaves the child with wrong beliefs about the file's locks. So this lock
# is held for each use of a connection, and a fork waits for it and then closes them all.
_in_use = threading.RLock()
_connected: set["SqliteLimitStore"] = set()


def _before_fork() -> None:
    _in_use.acquire()
    for store in list(_connected):
        store.close()


def _after_fork_in_child() -> None:
    global _in_use
    _in_use = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _in_use.release(), after_in_child=_after_fork_in_child
    )


def prepare(location: str) -> Callable[[], "SqliteLimitStore"]:
    """Create the store or check it, and return a function that makes a `LimitStore` for it."""
    path = os.path.realpath(location)
    with file.as_store_error(location), closing(SqliteLimitStore(path)) as store:
        file.check_path(path, location)
        store.spend(Request([], [], 0), file.BUSY_SECONDS)  # which proves it writable
    return partial(SqliteLimitStore, path)


class SqliteLimitStore:
    """The `LimitStore` for SQLite."""

    def __init__(self, path: str) -> None:
        self._path, self._asker = path, os.urandom(8).hex()
        self._db: sqlite3.Connection | None = None
        self._inode: int | None = None

    def spend(self, request: Request, patience: float = _BUSY_SECONDS) -> list[Reply]:
        """While the file is busy, this tries again for up to `patience` seconds."""
        deadline = time.monotonic() + patience
        with file.as_store_error(self._path):
            while True:
                try:
                    with _in_use:
                        return self._transact(self._connection(), request)
                except Exception as error:
                    if not file.is_busy(error) or time.monotonic() > deadline:
                        self.close()
                        raise
                time.sleep(_BUSY_NAP)

    def _connection(self) -> sqlite3.Connection:
        """If the file has been deleted, this moves to a new one, which new processes are going to use."""
        if self._db is None or inode(self._path) != self._inode:
            self.close()
            self._db, self._inode = file.open_for_writing(self._path, stop=lambda: True), inode(self._path)
            _connected.add(self)
            # A commit then survives the death of the process. Only a power cut can lose the latest ones.
            self._db.executescript("PRAGMA busy_timeout = 0; PRAGMA synchronous = NORMAL")
        return self._db

    def _transact(self, db: sqlite3.Connection, request: Request) -> list[Reply]:
        db.execute("BEGIN IMMEDIATE")
        sql = "SELECT key, record, written_at FROM spending WHERE key = ?"
        rows = [row for key in request.record_keys() for row in db.execute(sql, [key])]
        before, store_time, after = clock.now(), time.time(), clock.now()
        ledger = Ledger(self._asker, rows, store_time, (before, after))
        replies = ledger.run(request)
        db.executemany("INSERT OR REPLACE INTO spending VALUES (?, ?, ?, ?)", ledger.rows())
        db.execute("DELETE FROM spending WHERE expires_at <= ?", [store_time])
        db.execute("COMMIT")
        return replies

    def close(self) -> None:
        with _in_use:
            db, self._db = self._db, None
            _connected.discard(self)
            if db is not None:
                db.close()
