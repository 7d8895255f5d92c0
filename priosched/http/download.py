"""Saving a body to a file, over as many attempts as it takes.

The body is written to a partial file, which is renamed when it is complete. If a transfer is cut, the next
attempt asks for the rest with `Range`. Two versions of a file must never be spliced, so it does that only if
the first answer had a strong validator, and it appends only an answer that has the same validator and the
same size.
"""

import errno
import hashlib
import os
import re
import secrets
from collections.abc import Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import BinaryIO, NamedTuple
from urllib.parse import urlsplit

from requests import PreparedRequest, Response
from requests.exceptions import ChunkedEncodingError

from .abort import AbortHandle
from .body import chunks
from .errors import ResponseTooLarge

PARTIAL = ".priosched-*.part"
# The parts of a query that are new each time that S3, CloudFront, Google Cloud or Azure signs a link.
_SIGNING = re.compile(
    r"(x-amz-[\w-]+|x-goog-[\w-]+|awsaccesskeyid|googleaccessid|key-pair-id|policy|signature|expires"
    r"|sig|se|st|sk[et]|jwt)=.*",
    re.IGNORECASE,
)
_CONTENT_RANGE = re.compile(r"bytes (\d{1,19})-(\d{1,19})/(\d{1,19})")


class StartAgain(Exception):
    """The server has answered a request for the rest of a file with something that is not the rest."""


class Version(NamedTuple):
    """What identifies one version of a file on a server."""

    source: str  # a hash of the URL, without any signature
    header: str  # the one that has the validator
    validator: str
    size: int | None


def _source(url: str | None) -> str:
    parts = urlsplit(url or "")
    query = [each for each in parts.query.split("&") if not _SIGNING.fullmatch(each)]
    return hashlib.sha256(ascii((*parts[:3], query)).encode()).hexdigest()[:16]


def _is_encoded(headers: Mapping[str, str]) -> bool:
    return headers.get("Content-Encoding", "identity").lower() != "identity"


def _size(response: Response) -> int | None:
    length = response.headers.get("Content-Length", "")
    return int(length) if re.fullmatch(r"[0-9]{1,19}", length) and not _is_encoded(response.headers) else None


def _version(response: Response) -> Version | None:
    """None if the rest of this body could not be asked for safely."""
    headers = response.headers
    if response.status_code != 200 or response.request.method != "GET" or _is_encoded(headers):
        return None
    if "ETag" in headers:
        name = None if headers["ETag"].startswith("W/") else "ETag"
    else:
        name = None
        # A file that is under a second old may change unnoticed.
        with suppress(KeyError, ValueError, TypeError):
            if parsedate_to_datetime(headers["Last-Modified"]) < parsedate_to_datetime(headers["Date"]):
                name = "Last-Modified"
    return (
        Version(_source(response.request.url), name, headers[name], _size(response))
        if name and headers[name]
        else None
    )


class Download:
    """One request's file. Its attempts never overlap, but any thread may read its numbers, or call `discard`.

    Attributes:
        name: What a progress display calls it.
        saved: How many bytes the partial file has.
        size: How many it will have, if that is known.
        received: How many bytes have arrived, in all attempts together.
        has_open_file: Whether an attempt is writing to the partial file.
        is_over: Whether the request has settled.
    """

    def __init__(self, path: str, partial: str | None = None, max_size: int | None = None) -> None:
        self.path = self.name = path
        self._partial = partial or os.path.join(
            os.path.dirname(path), PARTIAL.replace("*", secrets.token_hex(8))
        )
        self._max_size = max_size
        self.saved = self.received = 0
        self.size: int | None = None
        self.has_open_file = self.is_over = False
        self._version: Version | None = None  # that of the partial file, if it can be resumed
        self._has_asked_for_rest = self._is_complete = False
        self._longest = self._longest_before = 0  # of the resumable files: so far, and before this attempt

    @property
    def has_advanced(self) -> bool:
        """Whether the latest attempt has left a resumable file that is longer than any before it."""
        return self._version is not None and self.saved > self._longest_before

    def begin_attempt(self, request: PreparedRequest) -> None:
        """Check that the file can be written, and have the request ask for only the part that is missing."""
        if not os.path.isdir(folder := os.path.dirname(self.path)):
            raise FileNotFoundError(errno.ENOENT, "the folder for to= does not exist", folder)
        if os.path.exists(self.path) and not os.path.isfile(self.path):
            raise FileExistsError(errno.EEXIST, "to= names something that is not a file", self.path)
        version = self._version
        self._longest = self._longest_before = max(self._longest, self.saved if version else 0)
        self._has_asked_for_rest = self._is_complete = False
        if (
            version is not None
            and self.saved
            and version.source == _source(request.url)
            and "Range" not in request.headers
        ):
            self._has_asked_for_rest = True
            start = min(self.saved, (version.size or self.saved + 1) - 1)  # an empty range would be refused
            request.headers.update(
                {"Range": f"bytes={start}-", "If-Range": version.validator, "Accept-Encoding": "identity"}
            )

    def takes(self, response: Response) -> bool:
        return 200 <= response.status_code < 300 or (response.status_code == 416 and self._has_asked_for_rest)

    def save(self, response: Response, handle: AbortHandle) -> None:
        is_rest = self._has_asked_for_rest and response.status_code in (206, 416)
        try:
            with handle.lock:  # so that an abort either finds the file or prevents it
                _check(handle)
                file = self._open_to_append(response) if is_rest else self._open_anew(response)
            with file:
                self.has_open_file = True
                self._check_size(self.size or 0, response)
                for chunk in chunks(response):
                    self._check_size(self.saved + len(chunk), response)
                    file.write(chunk)
                    file.flush()
                    self.saved, self.received = self.saved + len(chunk), self.received + len(chunk)
                    _check(handle)
                if is_rest and self.saved != self.size:
                    raise ChunkedEncodingError("the server sent only a part of the rest of the file")
                os.fsync(file.fileno())
                self.has_open_file = False
            with handle.lock:
                _check(handle)
                os.replace(self._partial, self.path)
        except BaseException as error:
            self.has_open_file = False
            if self._version is None or isinstance(error, (StartAgain, ResponseTooLarge)):
                self.discard()
            raise
        self._is_complete, self._version = True, None
        response._content = b""
        if is_rest:  # the caller asked for the whole file, and has got it
            response.status_code, response.reason = 200, "OK"
            response.headers["Content-Length"] = str(self.saved)
            del response.headers["Content-Range"]

    def _open_anew(self, response: Response) -> BinaryIO:
        self._set_version(None)  # first, so that the new bytes are never taken for the old version's
        file = open(self._partial, "wb")  # noqa: SIM115 (the caller closes it)
        self.saved, self.size = 0, _size(response)
        self._set_version(_version(response))
        return file

    def _open_to_append(self, response: Response) -> BinaryIO:
        """A server may send more than it was asked for, or less. Both will do if they join up."""
        version, match = self._version, _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
        if version is None or match is None or response.status_code != 206 or _is_encoded(response.headers):
            raise StartAgain
        start, end, size = map(int, match.groups())
        is_same = response.headers.get(version.header) == version.validator and version.size in (None, size)
        on_disk = os.path.getsize(self._partial) if os.path.exists(self._partial) else -1
        if not is_same or start > min(self.saved, on_disk) or _size(response) not in (None, end + 1 - start):
            raise StartAgain
        file = open(self._partial, "r+b")  # noqa: SIM115 (the caller closes it)
        file.truncate(file.seek(start))
        self.saved, self.size = start, size
        return file

    def _check_size(self, size: int, response: Response) -> None:
        if self._max_size is not None and size > self._max_size:
            raise ResponseTooLarge(
                f"it is larger than the limit of {self._max_size:,} bytes", response=response
            )

    def _set_version(self, version: Version | None) -> None:
        self._version = version

    def on_settled(self, future: object) -> None:
        self.is_over = True
        self.give_up()

    def give_up(self) -> None:
        """No more attempts will follow."""
        if not self._is_complete:
            self.discard()

    def discard(self) -> None:
        self._set_version(None)
        with suppress(OSError):
            os.unlink(self._partial)


def _check(handle: AbortHandle) -> None:
    if handle.aborted:
        raise CancelledError
