"""A download whose partial file outlasts the process, so that a later run can resume it."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress

from requests import PreparedRequest

from ..http.download import Download, Version
from .folder import PARTIAL_SUFFIX, VERSION_SUFFIX

# The version of a smaller file is written down only when its download fails, since most never need it.
_WORTH_NOTING_AT_ONCE = 1 << 17  # bytes


class KeptDownload(Download):
    """Beside the partial file is a small one that says which version of the file that is a part of.

    Args:
        path: Where the complete file goes, in the staging folder.
        name: Its path in the output folder.
        max_size: The most bytes that it may have.
        conditions: Headers such as `If-None-Match`, which go with every hop.
        may_exist: Whether an earlier run may have left a partial file.
    """

    def __init__(
        self, path: str, name: str, max_size: int | None, conditions: Mapping[str, str], may_exist: bool
    ) -> None:
        super().__init__(path, path + PARTIAL_SUFFIX, max_size)
        self.name = name
        self._conditions = conditions
        self._is_noted = may_exist
        with suppress(OSError, ValueError, TypeError):  # the process may have died while it wrote the version
            if may_exist:
                with open(path + VERSION_SUFFIX, "rb") as file:
                    self.saved, self._version = (
                        os.path.getsize(path + PARTIAL_SUFFIX),
                        Version(*json.load(file)),
                    )

    def begin_attempt(self, request: PreparedRequest) -> None:
        request.headers.update(self._conditions)
        super().begin_attempt(request)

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
