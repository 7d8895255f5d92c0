"""What the store keeps about a download: its job's id, and the result of that job."""

import hashlib
from typing import NamedTuple

from ..http.signatures import without_signature
from . import names
from .items import Wanted


class Record(NamedTuple):
    """The result of a finished download. Format version 1 kept nothing, and version 2 the first three."""

    sha256: str | None = None
    etag: str | None = None
    last_modified: str | None = None
    source: str | None = None  # a hash of the URL that sent the file, after any redirects
    path: str | None = None  # only if the file has kept a name from an older version, and not its id's

    def conditions(self) -> dict[str, str]:
        """The headers that ask for the file only if it is no longer this version."""
        if self.etag:
            return {"If-None-Match": self.etag}
        return {"If-Modified-Since": self.last_modified} if self.last_modified else {}


def _id(path: str, url: str) -> str:
    return f"{path} {hashlib.sha256(url.encode()).hexdigest()[:16]}"


def job_id(wanted: Wanted) -> str:
    """Return the job's id: its path and a hash of its URL, which stays the same when a link is signed again.

    The id does not contain the URL itself, because ids are printed and a URL may hold a secret.
    """
    return _id(wanted.path, without_signature(wanted.url))


def older_job_id(wanted: Wanted, layout: str) -> str:
    """Return the id that format versions 1 and 2 gave the same row. Their hashes included the signature."""
    path = wanted.path if wanted.has_own_path else names.older_name(layout, wanted.url)
    return _id(path, wanted.url)


def path_in(id: str) -> str:
    return id.rpartition(" ")[0]
