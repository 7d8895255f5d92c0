"""Which jobs are running, kept in a small file beside the store.

Other processes read it to show the running jobs. After a crash the file is left behind, and tells the next
call which jobs were running. A write to the database at each start would do the same, but would cost as much
as the commit of the result. The file is mapped into memory, so a start costs no system call.
"""

import mmap
import os
import struct
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from ..format import worker_name

_HEADER = struct.Struct("<qq96s")  # the batch's number, the number of the call, and the worker's name
_ENTRY = struct.Struct("<qd")  # a job's number, or 0, and when it started, in seconds since the epoch
_CHUNK = mmap.ALLOCATIONGRANULARITY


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
