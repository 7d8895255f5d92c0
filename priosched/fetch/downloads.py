"""Starting each job's download, and moving the finished file into the output folder.

A new file is downloaded into the staging folder, then its success is recorded, and only then is it moved.
Because of this order, a file in the output folder that has no record was not written by `fetch`. A file that
replaces an older version is moved first, so that a record never claims a version that is not there yet.
"""

import hashlib
import logging
import os
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import formatdate, parsedate_to_datetime
from typing import Any, NamedTuple

from requests import Response

from ..batch.local import Review
from ..http import RequestScheduler
from .folder import PARTIAL_SUFFIX, Folder
from .headers import HostHeaders
from .items import Wanted
from .partial import KeptDownload
from .reasons import reason_for

logger = logging.getLogger("priosched")


class Record(NamedTuple):
    """What is kept of a finished download, as its job's result. Format version 1 kept nothing."""

    sha256: str | None = None
    etag: str | None = None
    last_modified: str | None = None

    def conditions(self) -> dict[str, str]:
        """The headers that ask for the file only if it is no longer this version."""
        if self.etag:
            return {"If-None-Match": self.etag}
        return {"If-Modified-Since": self.last_modified} if self.last_modified else {}


def job_id(wanted: Wanted) -> str:
    """Return the job's id: its path and a hash of its URL.

    The id does not contain the URL itself, because `priosched status` prints ids and a URL may hold a secret.
    """
    return f"{wanted.path} {hashlib.sha256(wanted.url.encode()).hexdigest()[:16]}"


def sha256_of(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass
class Downloads:
    """The `LocalWork` of `fetch`."""

    http: RequestScheduler
    folder: Folder
    wanted: dict[str, Wanted]  # by job id
    headers: HostHeaders
    update: bool
    max_size: int | None
    options: dict[str, Any]  # for each request
    fetched: set[str] = field(default_factory=set)  # the jobs whose files this call has written
    # For the finished files that are asked for again.
    _earlier: dict[str, Record] = field(default_factory=dict)
    _downloads: dict[str, KeptDownload] = field(default_factory=dict)
    _staged_before: set[str] = field(default_factory=set)

    def prepare(self) -> None:
        self.folder.tidy_staging()
        self.folder.staging.mkdir(exist_ok=True)
        self._staged_before = set(os.listdir(self.folder.staging))

    def review(self, id: str, result: Any) -> Review:
        """Say whether a file that an earlier call has downloaded is to be asked for again."""
        path, wanted, record = id.rpartition(" ")[0], self.wanted.get(id), Record(*result or ())
        if not self.folder.has(path):
            return Review.FORGET
        if wanted is not None and wanted.sha256 not in (None, record.sha256):
            if wanted.sha256 != sha256_of(os.path.join(self.folder.root, path)):
                self._earlier[id] = Record(record.sha256)  # with no validator, as this version is not wanted
                return Review.RUN_AGAIN
            record = record._replace(sha256=wanted.sha256)
        if wanted is None or not self.update:
            return Review.KEEP
        if result is None:  # the file is then as new as its own time says
            record = record._replace(
                last_modified=formatdate(os.path.getmtime(self.folder.root / path), usegmt=True)
            )
        self._earlier[id] = record
        return Review.RUN_AGAIN

    def schedule(self, id: str) -> Future[Any]:
        wanted, earlier = self.wanted[id], self._earlier.get(id)
        try:
            self.folder.full_path(wanted.path, must_be_free=earlier is None)
        except OSError as error:
            refused: Future[Any] = Future()
            refused.set_exception(error)
            return refused
        name = hashlib.sha256(id.encode()).hexdigest()[:32]
        self._downloads[id] = download = KeptDownload(
            os.path.join(self.folder.staging, name),
            wanted.path,
            self.max_size,
            earlier.conditions() if earlier else {},
            may_exist=name + PARTIAL_SUFFIX in self._staged_before,
        )
        headers = self.headers.for_url(wanted.url)
        return self.http.get(
            wanted.url, priority=wanted.priority, id=id, to=download, headers=headers, **self.options
        )

    def finish(self, id: str, future: Future[Any], record: Callable[[object], bool]) -> str | None:
        """Record a successful download and move its file. Return why it failed, or None if it did not."""
        download, earlier = self._downloads.pop(id, None), self._earlier.pop(id, None)
        if (error := future.exception()) is not None or download is None:
            return reason_for(error or RuntimeError(), download)
        wanted, response = self.wanted[id], future.result()
        status = response.status_code
        if status in (304, 404, 410):
            download.discard()
        try:
            if status == 304 and earlier is not None and earlier.conditions():
                full = self.folder.full_path(wanted.path, must_be_free=False)
                at = self._time_to_set(response)
                # A file that has been edited keeps its own time.
                if at is not None and at != os.path.getmtime(full) and sha256_of(full) == earlier.sha256:
                    os.utime(full, (at, at))
                record(earlier)
                return None
            # A 202 means that the file is not ready, and a 206 that this is only a part of it.
            is_unfinished = status == 202 or (
                status == 206 and "Range" not in self.headers.for_url(wanted.url)
            )
            failure = (
                f"HTTP {status}"
                if not 200 <= status < 300 or is_unfinished
                else self._place(id, download, response, earlier, record)
            )
        except OSError as fault:
            failure = reason_for(fault)
        if failure is not None:
            with suppress(OSError):
                os.unlink(download.path)
        return failure

    def _place(
        self,
        id: str,
        download: KeptDownload,
        response: Response,
        earlier: Record | None,
        record: Callable[[object], bool],
    ) -> str | None:
        wanted, staged = self.wanted[id], download.path
        new = Record(sha256_of(staged), response.headers.get("ETag"), response.headers.get("Last-Modified"))
        download.forget_version()
        if wanted.sha256 not in (None, new.sha256):
            return f"its sha256 is {new.sha256}, and not the one in the list"
        if (at := self._time_to_set(response)) is not None:
            os.utime(staged, (at, at))
        full = self.folder.full_path(wanted.path, must_be_free=earlier is None)
        if earlier is None:
            if record(new):
                self.folder.place(staged, full)
        else:
            if os.path.exists(full) and sha256_of(full) not in (earlier.sha256, new.sha256):
                if earlier.sha256 is not None:
                    return "the file has been edited since it was downloaded, and was not replaced"
                copy = self.folder.set_aside(full)  # its record cannot tell whether it has been edited
                logger.warning("%s is replaced, and its earlier content is kept as %s", wanted.path, copy)
            os.replace(staged, full)
            record(new)
        self.fetched.add(id)
        return None

    def _time_to_set(self, response: Response) -> float | None:
        with suppress(KeyError, ValueError, OverflowError):
            if self.update:
                return parsedate_to_datetime(response.headers["Last-Modified"]).timestamp()
        return None
