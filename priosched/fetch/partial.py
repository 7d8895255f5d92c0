"""A download whose partial file outlasts the process, so that a later run can resume it."""

import json
import os
from contextlib import suppress

from requests import PreparedRequest, Response

from ..http.download import Download, StartAgain
from ..http.signatures import source_of
from ..http.versions import Version
from .folder import PARTIAL_SUFFIX, VERSION_SUFFIX
from .record import Record

# The version of a smaller file is written down only when its download fails, since most never need it.
_WORTH_NOTING_AT_ONCE = 1 << 17  # bytes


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
