"""Starting each job's download, and moving the finished file into the output folder.

A new file is downloaded into the staging folder, then its success is recorded, and only then is it moved.
Because of this order, a file in the output folder that has no record was not written by `fetch`. A file that
replaces an older version is moved first, so that a record never claims a version that is not there yet.
"""

import hashlib
import json
import os
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import formatdate
from functools import cached_property
from typing import Any

from requests import PreparedRequest, Response

from ..batch.local import Review
from ..http.download import Download, StartAgain, Version, time_of, validators_of
from ..http.signatures import source_of
from ..redaction import logger
from .folder import PARTIAL_SUFFIX, VERSION_SUFFIX, Folder, Record, older_job_id, path_in, sha256_of
from .headers import HostHeaders
from .items import Wanted
from .reasons import is_page_in_place_of_file, reason_for

# The version of a smaller file is written down only when its download fails, since most never need it.
_WORTH_NOTING_AT_ONCE = 1 << 17  # bytes
_WEB_PAGE = (
    "the server sent a web page, such as a sign-in page, in place of the file: "
    "if you want the page, pass --allow-html"
)

Recorder = Callable[[object], bool]  # it writes a job's result to the store, and says whether it could


class KeptDownload(Download):
    """Beside the partial file is a small one that says which version of the file that is a part of.

    Args:
        path: Where the complete file goes, in the staging folder.
        name: Its path in the output folder.
        max_size: The most bytes that it may have.
        earlier: The record of the file that is there already, if any. The URL that sent that file is asked to
            answer 304 unless the file has changed.
        may_exist: Whether an earlier run may have left a partial file.
    """

    def __init__(
        self, path: str, name: str, max_size: int | None, earlier: Record | None, may_exist: bool
    ) -> None:
        super().__init__(path, path + PARTIAL_SUFFIX, max_size)
        self.name = name
        self._earlier = earlier
        self.conditions: dict[str, str] = {}  # such as the latest attempt's If-None-Match
        self._is_noted = may_exist
        with suppress(OSError, ValueError, TypeError):  # the process may have died while it wrote the version
            if may_exist:
                with open(path + VERSION_SUFFIX, "rb") as file:
                    version = Version(*json.load(file))
                self.saved, self.size = os.path.getsize(path + PARTIAL_SUFFIX), version.size
                self._version, self._begun = version, (version.source, version.validator)

    def begin_attempt(self, request: PreparedRequest) -> None:
        # A validator says nothing about the file at another URL, to which a redirect may now lead.
        earlier = self._earlier
        self.conditions = earlier.conditions() if earlier and earlier.source == source_of(request.url) else {}
        request.headers.update(self.conditions)
        super().begin_attempt(request)

    def check_answer(self, response: Response, **settings: object) -> None:
        """A server may answer 304 although an older file has replaced ours. Its time then shows that."""
        super().check_answer(response)
        since = self.conditions.get("If-Modified-Since")
        is_another = since is not None and response.headers.get("Last-Modified", since) != since
        # A record with no digest has the time of the file on disk in place of the server's.
        if response.status_code == 304 and is_another and self._earlier and self._earlier.sha256:
            self._earlier = None
            raise StartAgain

    def takes(self, response: Response) -> bool:
        """Other statuses of success, such as 202 and 204, come without the file."""
        status = response.status_code
        return status in (200, 203) or (status == 206 and (self._asks_for_rest or self._asks_for_part))

    def _set_version(self, version: Version | None) -> None:
        super()._set_version(version)
        if version is None and self._is_noted:
            with suppress(FileNotFoundError):
                os.unlink(self.path + VERSION_SUFFIX)
            self._is_noted = False
        elif version is not None and (version.size or _WORTH_NOTING_AT_ONCE) >= _WORTH_NOTING_AT_ONCE:
            self._note_version(version)

    def _note_version(self, version: Version) -> None:
        self._is_noted = True
        # Without it, the download starts again.
        with suppress(OSError), open(self.path + VERSION_SUFFIX, "w") as file:
            json.dump(version, file)

    def forget_version(self) -> None:
        """Until this is called, a later run could take up the complete file. Call it before moving that."""
        self._set_version(None)

    def give_up(self) -> None:
        if (version := self._version) is None or not self.saved:
            super().give_up()
        elif not self._is_noted:
            self._note_version(version)


@dataclass
class Downloads:
    """The `LocalWork` of `fetch`."""

    get: Callable[..., Future[Response]]  # it schedules a request
    folder: Folder
    wanted: dict[str, Wanted]  # by job id
    headers: HostHeaders
    layout: str
    update: bool
    allow_html: bool
    max_size: int | None
    fetched: set[str] = field(default_factory=set)  # the jobs whose files this call has written
    # For the finished files that are asked for again.
    _earlier: dict[str, Record] = field(default_factory=dict)
    _kept_paths: dict[str, str] = field(default_factory=dict)  # see `Record.path`
    _downloads: dict[str, KeptDownload] = field(default_factory=dict)

    def path_of(self, id: str) -> str:
        return self._kept_paths.get(id) or self.wanted[id].path

    def upgrade(self, id: str, result: Any) -> tuple[str, Record] | None:
        """If an older format version has recorded a row's file under another id, give it the row's id."""
        if (record := Record(*result or ())).source is not None:
            return None
        if (new_id := self._by_older_id.get(id)) is None or not self.folder.has(path := path_in(id)):
            return None
        return new_id, record._replace(path=None if path == path_in(new_id) else path)

    @cached_property
    def _by_older_id(self) -> dict[str, str]:
        pairs = ((older_job_id(each, self.layout), id) for id, each in self.wanted.items())
        return {older: id for older, id in pairs if older != id}

    def review(self, id: str, result: Any) -> Review:
        """Say whether a file that an earlier call has downloaded is to be asked for again."""
        wanted, record = self.wanted.get(id), Record(*result or ())
        if not self.folder.has(path := record.path or path_in(id)):
            return Review.FORGET
        if wanted is None:
            return Review.KEEP
        if record.path is not None:
            self._kept_paths[id] = path
        full, is_old = os.path.join(self.folder.root, path), record.source is None
        has_other_digest = wanted.sha256 not in (None, record.sha256) and wanted.sha256 != sha256_of(full)
        # Older versions saved a sign-in page like any file.
        if has_other_digest or (is_old and self._is_unwanted_page(id, full, None)):
            self._earlier[id] = Record(record.sha256)  # with no validator, as this version is not wanted
            return Review.RUN_AGAIN
        if not self.update:
            return Review.KEEP
        if record.sha256 is None:  # the file is then as new as its own time says
            record = record._replace(last_modified=formatdate(os.path.getmtime(full), usegmt=True))
        self._earlier[id] = record._replace(
            sha256=wanted.sha256 or record.sha256, source=record.source or source_of(wanted.url)
        )
        return Review.RUN_AGAIN

    def _is_unwanted_page(self, id: str, saved_at: str, content_type: str | None) -> bool:
        wanted = self.wanted[id]
        if self.allow_html or wanted.sha256 is not None:
            return False
        return is_page_in_place_of_file(saved_at, self.path_of(id), wanted.url, content_type)

    def schedule(self, id: str) -> Future[Any]:
        wanted, path, earlier = self.wanted[id], self.path_of(id), self._earlier.get(id)
        self.folder.full_path(path, must_be_free=earlier is None)
        name = hashlib.sha256(id.encode()).hexdigest()[:32]
        staged = os.path.join(self.folder.staging, name)
        may_exist = name + PARTIAL_SUFFIX in self.folder.left_over
        download = self._downloads[id] = KeptDownload(staged, path, self.max_size, earlier, may_exist)
        headers = self.headers.for_origin(wanted.origin)
        return self.get(wanted.url, priority=wanted.priority, id=id, to=download, headers=headers)

    def finish(self, id: str, future: Future[Any], record: Recorder) -> str | None:
        """Record a successful download and move its file. Return why it failed, or None if it did not."""
        download, earlier = self._downloads.pop(id, None), self._earlier.pop(id, None)
        if (error := future.exception()) is not None or download is None:
            return reason_for(error or RuntimeError(), download)
        response = future.result()
        status = response.status_code
        if status in (304, 404, 410):
            download.discard()
        try:
            if status == 304 and earlier is not None and download.conditions:
                full = self.folder.full_path(download.name, must_be_free=False)
                at = self._time_to_set(response)
                # A file that has been edited keeps its own time.
                if at is not None and at != os.path.getmtime(full) and sha256_of(full) == earlier.sha256:
                    os.utime(full, (at, at))
                record(earlier)
                return None
            if not download.takes(response):
                return f"HTTP {status}"
            failure = self._place(id, download, response, earlier, record)
        except OSError as fault:
            failure = reason_for(fault)
        if failure is not None:
            with suppress(OSError):
                os.unlink(download.path)
        return failure

    def _place(
        self, id: str, download: KeptDownload, response: Response, earlier: Record | None, record: Recorder
    ) -> str | None:
        staged, source = download.path, source_of(response.request.url)
        new = Record(sha256_of(staged), *validators_of(response), source, self._kept_paths.get(id))
        download.forget_version()
        if self.wanted[id].sha256 not in (None, new.sha256):
            return f"its sha256 is {new.sha256}, and not the one in the list"
        if self._is_unwanted_page(id, staged, response.headers.get("Content-Type", "")):
            return _WEB_PAGE
        if (at := self._time_to_set(response)) is not None:
            os.utime(staged, (at, at))
        full = self.folder.full_path(download.name, must_be_free=earlier is None)
        if earlier is None:
            if record(new):
                self.folder.place(staged, full)
        else:
            if os.path.exists(full) and sha256_of(full) not in (earlier.sha256, new.sha256):
                if earlier.sha256 is not None:
                    return "the file has been edited since it was downloaded, and was not replaced"
                copy = self.folder.set_aside(full)  # its record cannot tell whether it has been edited
                logger.warning("%s is replaced, and its earlier content is kept as %s", download.name, copy)
            os.replace(staged, full)
            record(new)
        self.fetched.add(id)
        return None

    def _time_to_set(self, response: Response) -> float | None:
        return time_of(response, "Last-Modified") if self.update else None
