"""Saving a body to a file, over as many attempts as it takes.

The body is written to a partial file, which is renamed when it is complete. If a transfer is cut, the next
attempt asks for the rest with `Range`. Two versions of a file must never be spliced, so it does that only if
the first answer had a strong validator, and it appends only an answer that has the same validator and the
same size. If the server has no use for `Range`, the next attempt asks for the whole file.
"""

import errno
import os
import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from secrets import token_hex
from typing import BinaryIO, NamedTuple
from urllib.parse import urlsplit

from requests import PreparedRequest, Response
from requests.exceptions import ChunkedEncodingError

from ..throttle.tables import UNAVAILABLE_STATUSES
from ..throttle.verdict import Answer, Kind, judge
from .body import chunks
from .connections import AbortHandle
from .errors import ResponseTooLarge
from .signatures import source_of

# Servers also put other things into Content-Encoding, such as "UTF-8", which do not change the bytes.
_COMPRESSION = re.compile(r"\b(gzip|deflate|br|zstd|compress)\b", re.IGNORECASE)
_CONTENT_RANGE = re.compile(r"bytes (\d{1,19})-(\d{1,19})/(\d{1,19})")
# A server may answer `Range` as if it were down, or hang up. After so many tries, one attempt goes without.
_MOST_FRUITLESS_RANGES = 3
_NO_FILE = (202, 204, 205)  # the statuses of success that come without the file


class StartAgain(Exception):
    """The answer is of no use because of what this attempt asked for, and the next one asks differently."""


class WrongSize(ChunkedEncodingError):
    """A body has ended without an error, but is not the whole file."""


class Version(NamedTuple):
    """What identifies one version of a file on a server."""

    source: str  # see `source_of`
    header: str  # the one that has the validator
    validator: str
    size: int | None


def _is_compressed(response: Response) -> bool:
    return bool(_COMPRESSION.search(response.headers.get("Content-Encoding", "")))


def _length_of(response: Response) -> int | None:
    """How many bytes the body has once it is decoded, if the headers say."""
    length = response.headers.get("Content-Length", "")
    return int(length) if re.fullmatch(r"[0-9]{1,19}", length) and not _is_compressed(response) else None


def _range_of(response: Response) -> tuple[int, int, int] | None:
    """Where the body starts and stops in the file, and the file's size, if the headers say."""
    match = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
    return (int(match[1]), int(match[2]) + 1, int(match[3])) if match else None


def time_of(response: Response, header: str) -> float | None:
    with suppress(KeyError, ValueError, OverflowError):
        return parsedate_to_datetime(response.headers[header]).timestamp()
    return None


def validators_of(response: Response) -> tuple[str | None, str | None]:
    """Return the ETag and the Last-Modified, each only if it is sure to change when the file does.

    Last-Modified counts whole seconds. So a file that was changed in this very second may change again
    unnoticed. The same holds for an ETag that is made from that second, as nginx's is.
    """
    etag, modified = response.headers.get("ETag") or None, time_of(response, "Last-Modified")
    if modified is None:
        return etag, None
    if modified < (time_of(response, "Date") or int(time.time())):
        return etag, response.headers["Last-Modified"]
    return None if f"{int(modified):x}-" in (etag or "") else etag, None


def _resumable_version(response: Response, size: int | None) -> Version | None:
    """None if the rest of this body could not be asked for safely."""
    if response.status_code != 200 or response.request.method != "GET" or _is_compressed(response):
        return None
    etag, last_modified = validators_of(response)
    header, validator = ("ETag", etag) if "ETag" in response.headers else ("Last-Modified", last_modified)
    if validator is None or validator.startswith("W/"):
        return None
    return Version(source_of(response.request.url), header, validator, size)


class Download:
    """One request's file. Its attempts never overlap, but any thread may read its numbers, or call `discard`.

    Attributes:
        name: What a progress display calls it.
        saved: How many bytes the partial file has.
        size: How many it will have, if that is known.
        received: How many bytes have arrived, in all attempts together.
        has_open_file: Whether an attempt is writing to the partial file.
        stays_packed: Whether its name, or its first or latest URL, says that it is a gzip file, to be saved
            as one.
        is_over: Whether the request has settled.
    """

    def __init__(self, path: str, partial: str | None = None, max_size: int | None = None) -> None:
        self.path = self.name = path
        self._partial = partial or os.path.join(os.path.dirname(path), f".priosched-{token_hex(8)}.part")
        self._max_size = max_size
        self.saved = self.received = 0
        self.size: int | None = None
        self.has_open_file = self.stays_packed = self.is_over = False
        self._first_url: str | None = None  # before any redirect
        self._version: Version | None = None  # that of the partial file, if it can be resumed
        self._asks_for_rest = self._asks_for_part = False  # in this attempt; it is the user who wants a part
        self._has_range_failed = False  # until the next request for the same file
        self._fruitless_ranges = 0  # attempts in a row that asked for the rest, and got nothing
        self._is_complete = False
        # The source and the validator of the latest answer that began the file. `size` belongs to them.
        self._begun: tuple[str, str | None] | None = None
        self._longest_before = 0  # the size of the longest resumable file before this attempt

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
        self._first_url = self._first_url or request.url
        names = (self.name, *(urlsplit(url or "").path for url in (self._first_url, request.url)))
        self.stays_packed = any(name.lower().endswith((".gz", ".tgz")) for name in names)
        if self._asks_for_rest:
            self._fruitless_ranges = 0 if self.has_advanced else self._fruitless_ranges + 1
            self._has_range_failed |= self._fruitless_ranges == _MOST_FRUITLESS_RANGES
        version = self._version
        self._longest_before = max(self._longest_before, self.saved if version else 0)
        self._asks_for_rest = self._is_complete = False
        self._asks_for_part = "Range" in request.headers
        if not (version and self.saved) or self._asks_for_part or version.source != source_of(request.url):
            return
        self._asks_for_rest, self._has_range_failed = not self._has_range_failed, False
        if self._asks_for_rest:
            start = min(self.saved, (version.size or self.saved + 1) - 1)  # an empty range would be refused
            request.headers.update(
                {"Range": f"bytes={start}-", "If-Range": version.validator, "Accept-Encoding": "identity"}
            )

    def check_answer(self, response: Response) -> None:
        """Raise `StartAgain` if the answer may be the fault of our `Range` header.

        The partial file is kept. If a request for the whole file fails too, it can still be resumed.
        """
        if self._asks_for_rest and not self._is_proper_answer_to_range(response):
            self._has_range_failed = True
            raise StartAgain

    def _is_proper_answer_to_range(self, response: Response) -> bool:
        status, version = response.status_code, self._version
        verdict = judge(Answer(status, response.headers), (), time.time())
        if verdict is not None and verdict.kind is Kind.THROTTLED:
            self._fruitless_ranges = -1  # so that this attempt does not count
            return True
        if status >= 300:  # a gateway's or an overloaded server's error is not about the request's headers
            return status == HTTPStatus.NOT_MODIFIED or (status > 500 and status in UNAVAILABLE_STATUSES)
        if version is None or _is_compressed(response):
            return False
        length, part = _length_of(response), _range_of(response)
        if status == 200:  # some servers send only the rest with this status, so the length has to show that
            return length is not None and length == version.size
        if status != 206 or part is None:
            return False
        # A server may send more than it was asked for, or less. Both will do if they join up.
        start, stop, size = part
        is_same = response.headers.get(version.header) == version.validator and version.size in (None, size)
        on_disk = os.path.getsize(self._partial) if os.path.exists(self._partial) else -1
        return is_same and start <= min(self.saved, on_disk) and length in (None, stop - start)

    def takes(self, response: Response) -> bool:
        """Whether this answer's body is to be saved."""
        if response.status_code in (204, 205) and not self._begun:
            return not os.path.exists(self.path)  # an answer with no body must not empty a file
        return 200 <= response.status_code < 300

    def save(self, response: Response, handle: AbortHandle) -> None:
        if self._begun and response.status_code in _NO_FILE:
            raise WrongSize(f"the server had begun the file, and then answered {response.status_code}")
        is_rest = self._asks_for_rest and response.status_code == 206
        try:
            with handle.lock:  # so that an abort either finds the file or prevents it
                handle.raise_if_aborted()
                file = self._open_to_append(response) if is_rest else self._open_anew(response)
            with file:
                self.has_open_file = True
                self._check_size(self.size or 0, response)
                for chunk in chunks(response):
                    self._check_size(self.saved + len(chunk), response)
                    file.write(chunk)
                    file.flush()
                    self.saved, self.received = self.saved + len(chunk), self.received + len(chunk)
                    handle.raise_if_aborted()
                if self.size not in (None, self.saved):
                    raise WrongSize(f"the server sent {self.saved:,} bytes of a file that has {self.size:,}")
                os.fsync(file.fileno())
                self.has_open_file = False
            with handle.lock:
                handle.raise_if_aborted()
                os.replace(self._partial, self.path)
        except BaseException as error:
            self.has_open_file = False
            is_too_long = self.size is not None and self.saved > self.size
            if self._version is None or is_too_long or isinstance(error, ResponseTooLarge):
                self.discard()
            raise
        self._is_complete, self._version = True, None
        response._content = b""
        if is_rest:  # the caller asked for the whole file, and has got it
            response.status_code, response.reason = 200, "OK"
            response.headers["Content-Length"] = str(self.saved)
            del response.headers["Content-Range"]

    def _open_anew(self, response: Response) -> BinaryIO:
        validator = response.headers.get("ETag") or response.headers.get("Last-Modified")
        source, size = source_of(response.request.url), self._stated_size(response)
        if self._must_have_earlier_size(response, source, validator):
            if size not in (None, self.size):
                raise WrongSize(f"the server sent {size:,} bytes of a file that has {self.size:,}")
            size = self.size
        else:
            self._begun = None if response.status_code in _NO_FILE else (source, validator)
        self._set_version(None)  # first, so that the new bytes are never taken for the old version's
        file = open(self._partial, "wb")  # noqa: SIM115 (the caller closes it)
        self.saved, self.size = 0, size
        self._set_version(_resumable_version(response, size))
        return file

    def _stated_size(self, response: Response) -> int | None:
        if not self._asks_for_part and "Content-Range" in response.headers:
            if not response.headers["Content-Range"].startswith("bytes 0-"):
                raise WrongSize("the server sent a part of the file, which was not asked for")
            if (part := _range_of(response)) and not _is_compressed(response):
                return part[2]
        if (length := _length_of(response)) is None or response._content is False:
            return length
        return len(response.content or b"")  # a hook that has read the body may also have replaced it

    def _must_have_earlier_size(self, response: Response, source: str, validator: str | None) -> bool:
        """A size that was stated once holds for later answers, unless they show that the file has changed."""
        if self.size is None or self._begun is None or self._begun[0] != source:
            return False
        if (earlier := self._begun[1]) is not None:
            return validator is None or validator.removeprefix("W/") == earlier.removeprefix("W/")
        # A file with no validator may differ each time. Its earlier size then counts only if nothing else
        # could show a cut, which is when the body simply ends with its connection.
        is_framed = "Content-Length" in response.headers or "Transfer-Encoding" in response.headers
        return not (is_framed or _is_compressed(response))

    def _open_to_append(self, response: Response) -> BinaryIO:
        part = _range_of(response)
        assert part is not None
        file = open(self._partial, "r+b")  # noqa: SIM115 (the caller closes it)
        self.saved, _, self.size = part
        file.truncate(file.seek(self.saved))
        return file

    def _check_size(self, size: int, response: Response) -> None:
        if self._max_size is not None and size > self._max_size:
            message = f"it is larger than the limit of {self._max_size:,} bytes"
            raise ResponseTooLarge(message, response=response)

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
