"""The lock that lets one process at a time run a batch. It is on an empty file beside the store.

The file has no other use, because on SMB a locked file cannot be read or written through a second descriptor.
"""

import glob
import hashlib
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ...errors import StoreError

_PATIENCE = 0.1  # seconds; `is_held` takes the lock for a moment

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
