"""Reading a response's body into memory or into a file, and copying a response for each of its callers."""

import copy
import errno
import io
import os
import secrets
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import suppress

from requests import Response

from .abort import AbortHandle
from .errors import ResponseTooLarge

_CHUNK = 1 << 17
PARTIAL = ".priosched-*.part"


def _chunks(response: Response) -> Iterator[bytes]:
    if response._content is not False or response.raw is None:  # a hook or an adapter has supplied it
        yield response.content or b""
        return
    yield from response.iter_content(_CHUNK)


def is_gzip_name(path: str) -> bool:
    """Whether a file's path, or a URL's, names a file that is to be saved still packed."""
    return path.lower().endswith((".gz", ".tgz"))


def read(response: Response, max_bytes: float, used: int) -> None:
    """Read the body into memory. `used` is the size of the redirects' bodies, which count too."""
    most = max_bytes - used
    encoded = "content-encoding" in response.headers
    if encoded or (getattr(response.raw, "length_remaining", None) or 0) <= most:
        content = io.BytesIO()
        for chunk in _chunks(response):
            if content.tell() + len(chunk) > most:
                break
            content.write(chunk)
        else:
            response._content = content.getvalue()
            return
    raise ResponseTooLarge(f"the body is larger than max_bytes, {max_bytes:,}: use to=", response=response)


class Download:
    """One attempt to save a body. It is written to a hidden file, which is renamed when it is complete."""

    def __init__(self, path: str, handle: AbortHandle) -> None:
        folder = os.path.dirname(path)
        if not os.path.isdir(folder):
            raise FileNotFoundError(errno.ENOENT, "the folder for to= does not exist", folder)
        if os.path.exists(path) and not os.path.isfile(path):
            raise FileExistsError(errno.EEXIST, "to= names something that is not a file", path)
        self._path = path
        self._partial = os.path.join(folder, PARTIAL.replace("*", secrets.token_hex(8)))
        self._abort_handle = handle

    def save(self, response: Response) -> None:
        try:
            with self._abort_handle.lock:  # so that an abort either finds the file or prevents it
                self._check()
                file = open(self._partial, "xb")  # noqa: SIM115
            with file:
                for chunk in _chunks(response):
                    file.write(chunk)
                    self._check()
                file.flush()
                os.fsync(file.fileno())
            with self._abort_handle.lock:
                self._check()
                os.replace(self._partial, self._path)
        except BaseException:
            self.discard()
            raise
        response._content = b""

    def _check(self) -> None:
        if self._abort_handle.aborted:
            raise CancelledError

    def discard(self) -> None:
        with suppress(OSError):
            os.unlink(self._partial)


def clone(response: Response, copies: dict[int, Response] | None = None) -> Response:
    """A copy that shares nothing that a caller could change.

    `copies` has those already made, as each redirect is in the history of every later one.
    """
    copies = {} if copies is None else copies
    if id(response) in copies:
        return copies[id(response)]
    other = copies[id(response)] = object.__new__(type(response))
    vars(other).update(vars(response))
    other.headers = copy.deepcopy(response.headers)
    other.cookies = response.cookies.copy()
    other.history = [clone(earlier, copies) for earlier in response.history if earlier is not response]
    other.request = response.request and response.request.copy()
    other._next = response._next and response._next.copy()
    return other
