"""Reading a list's bytes as lines of text, within limits on its size."""

import codecs
import locale
import re
from typing import BinaryIO

import charset_normalizer

from ..redaction import logger
from .items import ListError

LONGEST_LINE = 32_000_000  # bytes
LARGEST_LIST = 256_000_000  # bytes
MOST_LINES = 5_000_000
_CHUNK = 1 << 20


def read_lines(source: BinaryIO, encoding: str | None) -> list[str]:
    text = _decode(_read_within_limits(source), encoding)
    if "\0" in text:
        raise ListError([(1, "this is not text in a known encoding: save it as CSV or plain text, in UTF-8")])
    # Each of several files that were joined may have a BOM.
    return [line.removeprefix("\ufeff") for line in re.split(r"\r{0,2}\n|\r", text)]


def _read_within_limits(source: BinaryIO) -> bytes:
    data, line_start, newlines, returns = bytearray(), 0, 0, 0
    while chunk := source.read(_CHUNK):
        line_start = (
            len(data) + end + 1 if (end := max(chunk.rfind(b"\n"), chunk.rfind(b"\r"))) >= 0 else line_start
        )
        data += chunk
        newlines, returns = newlines + chunk.count(b"\n"), returns + chunk.count(b"\r")
        line = max(newlines, returns) + 1
        if len(data) - line_start > LONGEST_LINE:
            raise ListError([(line, f"the line is longer than {LONGEST_LINE // 10**6} MB")])
        if len(data) > LARGEST_LIST or line > MOST_LINES + 1:
            raise ListError(
                [(line, f"the list has over {MOST_LINES:,} lines or {LARGEST_LIST // 10**6} MB: split it")]
            )
    return bytes(data)


def _decode(data: bytes, encoding: str | None) -> str:
    if encoding is not None:
        try:
            return data.decode(encoding)
        except LookupError:
            raise ValueError(
                f"the encoding {encoding!r} is unknown: try a name such as cp1251 or shift_jis"
            ) from None
        except UnicodeDecodeError as error:
            raise ListError(
                [(data.count(b"\n", 0, error.start) + 1, f"this is not text in {encoding}")]
            ) from None
    # The first of these that fits is used. The library's own ranking treats URLs as noise, and then misreads
    # UTF-8.
    names = ["utf_8", "utf_16", "utf_32", locale.getencoding().lower(), "cp1252"]
    found = charset_normalizer.from_bytes(data, threshold=100, cp_isolation=names, preemptive_behaviour=False)
    for name in names:
        for match in found:
            if name in match.could_be_from_charset:
                if not codecs.lookup(name).name.startswith("utf"):
                    logger.warning(
                        "the list is not Unicode, and was read as %s: if that is wrong, name its --encoding",
                        name,
                    )
                return str(match)
    raise ListError([(1, "this is not text in a known encoding: name its --encoding, or save it as UTF-8")])
