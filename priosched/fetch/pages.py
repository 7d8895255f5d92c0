"""Noticing a web page, such as a sign-in page, that a server has sent in place of a file."""

import re
from urllib.parse import unquote, urlsplit

from .names import DATA_NAME

_PAGE_NAME = re.compile(r"\.x?html?\Z", re.IGNORECASE)
_PROLOGUE = rb"(?:\xef\xbb\xbf)?(?:\s+|<\?xml[^>]*>|<!--.*?-->)*+"
# A page is known by its first element. Only `html` settles that if there is no Content-Type.
_SURELY_HTML = re.compile(_PROLOGUE + rb"<(!doctype\s+)?html[\s>]", re.I | re.S)
_FIRST_ELEMENTS = rb"!doctype\s+html|html|head|body|title|meta|script|link|style|div|form|h1|p|a"
_HTML = re.compile(_PROLOGUE + rb"<(%b)[\s>]" % _FIRST_ELEMENTS, re.I | re.S)
_SAMPLE = 4096  # bytes


def is_page_in_place_of_file(saved_at: str, name: str, url: str, content_type: str | None) -> bool:
    """Whether the bytes at `saved_at` are HTML, although the file's name or its URL says something else.

    `content_type` is None if it is not known any more.
    """
    if content_type is not None and "html" not in content_type.lower():
        return False
    if _PAGE_NAME.search(name) or not (
        DATA_NAME.search(name) or DATA_NAME.search(unquote(urlsplit(url).path))
    ):
        return False
    with open(saved_at, "rb") as file:
        return bool((_SURELY_HTML if content_type is None else _HTML).match(file.read(_SAMPLE)))
