"""The two small files beside a store: the lock of a running batch, and the list of its running jobs.

The lock lets one process at a time run a batch. Its file is empty and has no other use, because on SMB a
locked file cannot be read or written through a second descriptor.

The list is called the board. Other processes read it to show the running jobs. After a crash it is left
behind, and tells the next call which jobs were running. A write to the database at each start would do the
same, but would cost as much as the commit of the result. The board is mapped into memory, so a start costs no
system call.
"""

import glob
import hashlib
import mmap
import os
import struct
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from ...errors import StoreError
from ..format import worker_name

_PATIENCE = 0.1  # seconds; `is_held` takes the lock for a moment
_HEADER = struct.Struct("<qq96s")  # the batch's number, the number of the call, and the worker's name
_ENTRY = struct.Struct("<qd")  # a job's number, or 0, and when it started, in seconds since the epoch
_CHUNK = mmap.ALLOCATIONGRANULARITY

_held: set[int] = set()

if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int, is_shared: bool) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    def _lock(descriptor: int, is_shared: bool) -> None:
        # Unlike lockf, flock holds between threads, and is not lost when a job opens and closes the file.
        fcntl.flock(descriptor, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)

    def _close_in_child() -> None:
        while _held:
            os.close(_held.pop())

    os.register_at_fork(after_in_child=_close_in_child)


def inode(path: str) -> int | None:
    with suppress(FileNotFoundError):
        return os.stat(path).st_ino
    return None


def _digest(name: str) -> str:
    return hashlib.sha256(ascii(name).encode()).hexdigest()[:16]


def lock_path(store: str, name: str) -> str:
    return f"{store}-lock-{_digest(name)}"


def board_path(store: str, name: str) -> str:
    """The file in which the holder of a batch's lock lists the running jobs."""
    return f"{store}-running-{_digest(name)}"


def _try_to_lock(descriptor: int, patience: float, is_shared: bool = False) -> bool:
    deadline = time.monotonic() + patience
    while True:
        try:
            _lock(descriptor, is_shared)
        except (BlockingIOError, PermissionError):
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.005)
        else:
            return True


def is_held(path: str) -> bool:
    """Whether a live process has the lock. This writes nothing."""
    try:
        _held.add(descriptor := os.open(path, os.O_RDONLY))
    except FileNotFoundError:
        return False
    try:
        # NFS gives only a shared lock to a descriptor that is open for reading. Windows has no shared lock,
        # so there this may have to wait for another reader that is asking the same.
        return not _try_to_lock(descriptor, 0.01, is_shared=True)
    finally:
        _held.discard(descriptor)
        os.close(descriptor)


def lock_files(store: str) -> list[str]:
    return glob.glob(f"{glob.escape(store)}-lock-*")


@contextmanager
def locked(store: str, name: str) -> Iterator[None]:
    """Hold a batch's lock, and delete its file at the end."""
    path = lock_path(store, name)
    while True:
        _held.add(descriptor := os.open(path, os.O_RDWR | os.O_CREAT, 0o666))
        try:
            if not _try_to_lock(descriptor, _PATIENCE):
                raise StoreError(f"the batch {name!r} is already running on {store}")
            if inode(path) == os.fstat(descriptor).st_ino:  # else its last holder has just deleted it
                try:
                    yield
                finally:
                    with suppress(OSError):
                        os.unlink(path)
                return
        finally:
            if descriptor in _held:
                _held.remove(descriptor)
                os.close(descriptor)


class Snapshot(NamedTuple):
    """What a board says."""

    batch: int
    run: int
    worker: str
    started_at: dict[int, float]  # by job number


def read_board(path: str) -> Snapshot:
    data = b""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        data = file.read()
    if len(data) < _HEADER.size:
        return Snapshot(0, 0, "", {})
    batch, run, worker = _HEADER.unpack_from(data)
    entries = _ENTRY.iter_unpack(data[_HEADER.size : len(data) - len(data) % _ENTRY.size])
    return Snapshot(
        batch, run, worker.rstrip(b"\0").decode(errors="replace"), {job: at for job, at in entries if job}
    )


def remove_board(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


class Board:
    """The writer of a board, which must hold the batch's lock. Any thread may call it."""

    def __init__(self, path: str, batch: int, run: int) -> None:
        remove_board(path)  # it may be another user's, or still be mapped by a dead process's child
        self._file = open(path, "w+b", buffering=0)  # noqa: SIM115 (`close` closes it)
        self._file.write(_HEADER.pack(batch, run, worker_name().encode()))
        self._lock = threading.Lock()
        self._maps: list[mmap.mmap] = []
        self._free: list[tuple[mmap.mmap, int]] = []
        self._places: dict[int, tuple[mmap.mmap, int]] = {}

    def add(self, job: int) -> None:
        with self._lock:
            if not self._file.closed and job not in self._places:
                if not self._free:
                    self._grow()
                self._places[job] = place = self._free.pop()
                _ENTRY.pack_into(*place, job, time.time())

    def remove(self, job: int) -> None:
        with self._lock:
            if (place := self._places.pop(job, None)) is not None:
                _ENTRY.pack_into(*place, 0, 0)
                self._free.append(place)

    def _grow(self) -> None:
        offset, first = len(self._maps) * _CHUNK, 0 if self._maps else _HEADER.size
        # Written out, so that a full disk is an error here and no signal later.
        self._file.write(bytes(_CHUNK - first))
        self._maps.append(chunk := mmap.mmap(self._file.fileno(), _CHUNK, offset=offset))
        self._free += [(chunk, at) for at in reversed(range(first, _CHUNK, _ENTRY.size))]

    def close(self) -> None:
        with self._lock:
            self._places.clear()
            self._file.close()
            for chunk in self._maps:
                chunk.close()
            remove_board(self._file.name)
