"""What the headers of a response say about the file in its body: which version it is, and its size."""

import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import NamedTuple

from requests import Response

from .signatures import source_of

# Servers also put other things into Content-Encoding, such as "UTF-8", which do not change the bytes.
_COMPRESSION = re.compile(r"\b(gzip|deflate|br|zstd|compress)\b", re.IGNORECASE)
_CONTENT_RANGE = re.compile(r"bytes (\d{1,19})-(\d{1,19})/(\d{1,19})")


class Version(NamedTuple):
    """What identifies one version of a file on a server."""

    source: str  # see `source_of`
    header: str  # the one that has the validator
    validator: str
    size: int | None


def is_compressed(response: Response) -> bool:
    return bool(_COMPRESSION.search(response.headers.get("Content-Encoding", "")))


def length_of(response: Response) -> int | None:
    """How many bytes the body has once it is decoded, if the headers say."""
    length = response.headers.get("Content-Length", "")
    return int(length) if re.fullmatch(r"[0-9]{1,19}", length) and not is_compressed(response) else None


def range_of(response: Response) -> tuple[int, int, int] | None:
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


def resumable_version(response: Response, size: int | None) -> Version | None:
    """None if the rest of this body could not be asked for safely."""
    if response.status_code != 200 or response.request.method != "GET" or is_compressed(response):
        return None
    etag, last_modified = validators_of(response)
    header, validator = ("ETag", etag) if "ETag" in response.headers else ("Last-Modified", last_modified)
    if validator is None or validator.startswith("W/"):
        return None
    return Version(source_of(response.request.url), header, validator, size)
