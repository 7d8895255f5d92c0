"""The lock that lets one process at a time run a batch. It is on an empty file beside the store."""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ...errors import StoreError

_held: set[int] = set()

if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    def _lock(descriptor: int) -> None:
        # Unlike lockf, flock holds between threads, and is not lost when a job opens and closes the file.
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _close_in_child() -> None:
        while _held:
            os.close(_held.pop())

    os.register_at_fork(after_in_child=_close_in_child)


def inode(path: str) -> int | None:
    with suppress(FileNotFoundError):
        return os.stat(path).st_ino
    return None


@contextmanager
def locked(store: str, name: str) -> Iterator[None]:
    path = f"{store}-lock-{hashlib.sha256(ascii(name).encode()).hexdigest()[:16]}"
    while True:
        _held.add(descriptor := os.open(path, os.O_RDWR | os.O_CREAT, 0o666))
        try:
            try:
                _lock(descriptor)
            except (BlockingIOError, PermissionError):
                raise StoreError(f"the batch {name!r} is already running on {store}") from None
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
