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

from ...errors import StoreError
from ..format import worker_name

_PATIENCE = 0.1  # seconds; `is_held` takes the lock for a moment
_HEADER = struct.Struct("<qq96s")  # the batch's number, the number of the call, and the worker's name
_ENTRY = struct.Struct("<qd")  # a job's number, or 0, and when it started, in seconds since the epoch
_GROWTH = 256 * _ENTRY.size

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


def _path(store: str, kind: str, name: str) -> str:
    return f"{store}-{kind}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:16]}"


@contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    """Open a lock file so that the child of a fork closes it, and does not keep the lock."""
    _held.add(descriptor := os.open(path, flags, 0o666))
    try:
        yield descriptor
    finally:
        if descriptor in _held:
            _held.remove(descriptor)
            os.close(descriptor)


def _try_to_lock(descriptor: int, patience: float, is_shared: bool = False) -> bool:
    deadline = time.monotonic() + patience
    while True:
        with suppress(BlockingIOError, PermissionError):
            _lock(descriptor, is_shared)
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.005)


def is_held(path: str) -> bool:
    """Whether a live process has the lock. This writes nothing."""
    with suppress(FileNotFoundError), _opened(path, os.O_RDONLY) as descriptor:
        # NFS gives only a shared lock to a descriptor that is open for reading. Windows has no shared lock,
        # so there this may have to wait for another reader that is asking the same.
        return not _try_to_lock(descriptor, 0.01, is_shared=True)
    return False


def lock_files(store: str) -> list[str]:
    return glob.glob(f"{glob.escape(store)}-lock-*")


@contextmanager
def locked(store: str, name: str) -> Iterator[None]:
    """Hold a batch's lock, and delete its file at the end."""
    path = _path(store, "lock", name)
    while True:
        with _opened(path, os.O_RDWR | os.O_CREAT) as descriptor:
            if not _try_to_lock(descriptor, _PATIENCE):
                raise StoreError(f"the batch {name!r} is already running on {store}")
            if inode(path) == os.fstat(descriptor).st_ino:  # else its last holder has just deleted it
                try:
                    yield
                finally:
                    _remove(path)
                return


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


class Board:
    """One batch's board. Any process may read it, and any thread of the lock's holder may write to it."""

    def __init__(self, store: str, name: str) -> None:
        self._path, self._lock_path = _path(store, "running", name), _path(store, "lock", name)
        self._lock = threading.Lock()
        self._map: mmap.mmap | None = None
        self._free: list[int] = []  # the offsets of the unused entries
        self._offsets: dict[int, int] = {}  # by job number

    def is_live(self) -> bool:
        """Whether its batch is running. Otherwise it is missing, or a crash has left it behind."""
        return is_held(self._lock_path)

    def read(self) -> tuple[int, int, str, dict[int, float]]:
        """The fields of the header, and when each job started, by its number."""
        data = b""
        with suppress(FileNotFoundError), open(self._path, "rb") as file:
            data = file.read()
        batch, run, worker = _HEADER.unpack_from(data.ljust(_HEADER.size, b"\0"))
        entries = _ENTRY.iter_unpack(data[_HEADER.size : len(data) - len(data) % _ENTRY.size])
        return batch, run, worker.rstrip(b"\0").decode(errors="replace"), {n: at for n, at in entries if n}

    def delete(self) -> None:
        """No job is then counted as having crashed. This is safe in a signal handler."""
        _remove(self._path)

    @contextmanager
    def writing(self, batch: int, run: int) -> Iterator[None]:
        """Replace the board with an empty one, and delete that at the end."""
        self.delete()  # it may be another user's, or still be mapped by a dead process's child
        try:
            with open(self._path, "w+b", buffering=0) as self._file:
                self._file.write(_HEADER.pack(batch, run, worker_name().encode()))
                self._grow()
                yield
        finally:
            with self._lock:
                self._map = None  # which unmaps it
            self.delete()

    def add(self, job: int) -> None:
        with self._lock:
            if self._map is not None and job not in self._offsets:
                if not self._free:
                    self._grow()
                self._offsets[job] = offset = self._free.pop()
                _ENTRY.pack_into(self._map, offset, job, time.time())

    def remove(self, job: int) -> None:
        with self._lock:
            if self._map is not None and (offset := self._offsets.pop(job, None)):
                _ENTRY.pack_into(self._map, offset, 0, 0)
                self._free.append(offset)

    def _grow(self) -> None:
        size = self._file.tell()
        self._file.write(bytes(_GROWTH))  # so that a full disk is an error here, and no signal later
        self._map = mmap.mmap(self._file.fileno(), size + _GROWTH)
        self._free += range(size, size + _GROWTH, _ENTRY.size)
