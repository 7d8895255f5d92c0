"""Reading a list's bytes as lines of text, within limits on its size."""

import codecs
import locale
import re
from typing import BinaryIO

import charset_normalizer

from ..redaction import logger
from .items import unreadable

LONGEST_LINE = 32_000_000  # bytes
_LARGEST_LIST = 256_000_000  # bytes
_MOST_LINES = 5_000_000
_CHUNK = 1 << 20
_NOT_UNICODE = "the list is not Unicode, and was read as %s: if that is wrong, name its --encoding"
_TOO_LARGE = f"the list has over {_MOST_LINES:,} lines or {_LARGEST_LIST // 10**6} MB: split it"


def read_lines(source: BinaryIO, encoding: str | None) -> list[str]:
    data = _read_within_limits(source)
    text = _guess_text(data) if encoding is None else _decode(data, encoding)
    if "\0" in text:
        raise unreadable(1, "this is not text in a known encoding: save it as CSV or plain text, in UTF-8")
    # Each of several files that were joined may have a BOM.
    return [line.removeprefix("\ufeff") for line in re.split(r"\r{0,2}\n|\r", text)]


def _read_within_limits(source: BinaryIO) -> bytes:
    data, line_start, newlines, returns = bytearray(), 0, 0, 0
    while chunk := source.read(_CHUNK):
        if (end := max(chunk.rfind(b"\n"), chunk.rfind(b"\r"))) >= 0:
            line_start = len(data) + end + 1
        data += chunk
        newlines, returns = newlines + chunk.count(b"\n"), returns + chunk.count(b"\r")
        line = max(newlines, returns) + 1
        if len(data) - line_start > LONGEST_LINE:
            raise unreadable(line, f"the line is longer than {LONGEST_LINE // 10**6} MB")
        if len(data) > _LARGEST_LIST or line > _MOST_LINES + 1:
            raise unreadable(line, _TOO_LARGE)
    return bytes(data)


def _decode(data: bytes, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except LookupError:
        raise ValueError(
            f"the encoding {encoding!r} is unknown: try a name such as cp1251 or shift_jis"
        ) from None
    except UnicodeDecodeError as error:
        raise unreadable(data.count(b"\n", 0, error.start) + 1, f"this is not text in {encoding}") from None


def _guess_text(data: bytes) -> str:
    # The first of these that fits is used. The library's own ranking treats URLs as noise, and then misreads
    # UTF-8.
    names = ["utf_8", "utf_16", "utf_32", locale.getencoding().lower(), "cp1252"]
    found = charset_normalizer.from_bytes(data, threshold=100, cp_isolation=names, preemptive_behaviour=False)
    for name in names:
        for match in found:
            if name in match.could_be_from_charset:
                if not codecs.lookup(name).name.startswith("utf"):
                    logger.warning(_NOT_UNICODE, name)
                return str(match)
    raise unreadable(1, "this is not text in a known encoding: name its --encoding, or save it as UTF-8")
