"""Why a download has failed, in a user's words. No text has any part of a URL, which may hold a secret."""

import re
import socket
import ssl
from itertools import product
from urllib.parse import unquote, urlsplit

from requests import exceptions

from ..errors import RetryAfter, TaskTimeout
from ..http.download import Download, WrongSize
from ..http.errors import ResponseTooLarge
from ..sizes import format_part
from ..throttle.retry import RefusedTooLong
from ..throttle.verdict import causes
from .names import DATA_NAME

_PAGE_NAME = re.compile(r"\.x?html?\Z", re.IGNORECASE)
_PROLOGUE = rb"(?:\xef\xbb\xbf)?(?:\s+|<\?xml[^>]*>|<!--.*?-->)*+"
# A page is known by its first element. Only `html` settles that if there is no Content-Type.
_SURELY_HTML = re.compile(_PROLOGUE + rb"<(!doctype\s+)?html[\s>]", re.I | re.S)
_FIRST_ELEMENTS = rb"!doctype\s+html|html|head|body|title|meta|script|link|style|div|form|h1|p|a"
_HTML = re.compile(_PROLOGUE + rb"<(%b)[\s>]" % _FIRST_ELEMENTS, re.I | re.S)
_SAMPLE = 4096  # bytes
# The first of these that is anywhere among an error's causes says what has happened.
_BY_CAUSE: list[tuple[type[BaseException] | tuple[type[BaseException], ...], str]] = [
    (exceptions.ProxyError, "the proxy could not be reached, or refused the request"),
    (socket.gaierror, "the host's name was not found"),
    (ConnectionRefusedError, "the host refused the connection"),
    (exceptions.ConnectTimeout, "the host did not accept the connection in time"),
    (exceptions.TooManyRedirects, "it was redirected too many times"),
    (exceptions.InvalidSchema, "a redirect or the proxy setting has a kind of URL that is not supported"),
    (exceptions.InvalidURL, "a redirect or the proxy setting has a URL that is not valid"),
    (exceptions.ContentDecodingError, "its compressed body is damaged"),
    (ssl.SSLCertVerificationError, "the host's certificate was not accepted: {cause.verify_message}"),
    (TaskTimeout, "it was stopped at the time limit{so_far}"),
    (TimeoutError, "the host went silent{so_far}"),
    ((ConnectionError, ssl.SSLEOFError, exceptions.ChunkedEncodingError), "the connection closed{when}"),
    (exceptions.SSLError, "no secure connection could be made"),
]


def is_page_in_place_of_file(saved_at: str, name: str, url: str, content_type: str | None) -> bool:
    """Whether the bytes at `saved_at` are HTML, although the file's name or its URL says something else.

    `content_type` is None if it is not known any more.
    """
    if content_type is not None and "html" not in content_type.lower():
        return False
    is_data = DATA_NAME.search(name) or DATA_NAME.search(unquote(urlsplit(url).path))
    if _PAGE_NAME.search(name) or not is_data:
        return False
    with open(saved_at, "rb") as file:
        return bool((_SURELY_HTML if content_type is None else _HTML).match(file.read(_SAMPLE)))


def reason_for(error: BaseException, download: Download | None = None) -> str:
    response, chain = getattr(error, "response", None), list(causes(error, implicit_too=True))
    if response is not None and response.status_code >= 400:
        return f"HTTP {response.status_code}"
    if isinstance(error, (RefusedTooLong, ResponseTooLarge, WrongSize)):
        return str(error)
    if isinstance(error, RetryAfter):
        return f"the host says to {error}"
    so_far = f" after {format_part(download.saved, download.size)}" if download and download.saved else ""
    for (kind, text), cause in product(_BY_CAUSE, chain):
        if isinstance(cause, kind):
            return text.format(cause=cause, so_far=so_far, when=so_far or " before the file began")
    if "CA certificate bundle" in str(error):  # requests raises a plain OSError
        return "the file that REQUESTS_CA_BUNDLE or CURL_CA_BUNDLE names does not exist"
    texts = (cause.strerror for cause in chain if isinstance(cause, OSError) and cause.strerror)
    return next(texts, type(error).__name__)
