"""A response's body: into memory within a bound, into a file whole or not at all, and to each caller."""

import copy
import errno
import os
import secrets
from concurrent.futures import CancelledError
from contextlib import suppress

from requests import Response

from .errors import ResponseTooLarge
from .wire import Wire

_CHUNK = 1 << 17
PARTIAL = ".priosched-*.part"


def read(response: Response, most: float) -> None:
    size, chunks = 0, []
    if "content-encoding" not in response.headers:
        size = getattr(response.raw, "length_remaining", None) or 0
    if size <= most and response.raw is not None:
        size = 0
        for chunk in response.iter_content(_CHUNK):
            chunks.append(chunk)
            size += len(chunk)
            if size > most:
                break
        response._content = b"".join(chunks) if size <= most else b""
    if size > most:
        raise ResponseTooLarge(f"the body is larger than max_bytes, {most:,}: use to=", response=response)


class Download:
    """One attempt at a file. The body goes to a hidden file beside it, which then takes its name."""

    def __init__(self, path: str, wire: Wire) -> None:
        folder = os.path.dirname(path)
        if not os.path.isdir(folder):
            raise FileNotFoundError(errno.ENOENT, "the folder for to= does not exist", folder)
        if os.path.exists(path) and not os.path.isfile(path):
            raise FileExistsError(errno.EEXIST, "to= names something that is not a file", path)
        self._path = path
        self._partial = os.path.join(folder, PARTIAL.replace("*", secrets.token_hex(8)))
        self._wire = wire

    def save(self, response: Response) -> None:
        try:
            with self._wire.lock:  # so that an abort either finds the file or prevents it
                self._check()
                file = open(self._partial, "xb")  # noqa: SIM115
            with file:
                for chunk in response.iter_content(_CHUNK):
                    file.write(chunk)
                    self._check()
                file.flush()
                os.fsync(file.fileno())
            with self._wire.lock:
                self._check()
                os.replace(self._partial, self._path)
        except BaseException:
            self.discard()
            raise
        response._content = b""

    def _check(self) -> None:
        if self._wire.aborted:
            raise CancelledError

    def discard(self) -> None:
        with suppress(OSError):
            os.unlink(self._partial)


def clone(response: Response) -> Response:
    """A copy that shares nothing that a caller could change."""
    other = object.__new__(type(response))
    vars(other).update(vars(response))
    other.headers = copy.deepcopy(response.headers)
    other.cookies = response.cookies.copy()
    other.history = [clone(earlier) for earlier in response.history if earlier is not response]
    other.request = response.request and response.request.copy()
    other._next = response._next and response._next.copy()
    return other
