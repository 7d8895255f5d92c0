"""Reading a response's body into memory, and copying a response for each of its callers."""

import copy
import io
from collections.abc import Iterator

from requests import Response

from .errors import ResponseTooLarge

_CHUNK = 1 << 17


def chunks(response: Response) -> Iterator[bytes]:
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
        for chunk in chunks(response):
            if content.tell() + len(chunk) > most:
                break
            content.write(chunk)
        else:
            response._content = content.getvalue()
            return
    raise ResponseTooLarge(f"the body is larger than max_bytes, {max_bytes:,}: use to=", response=response)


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
