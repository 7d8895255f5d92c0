"""Reads a list of URLs from plain text, CSV, TSV or JSON Lines, and detects the format and the encoding."""

import csv
import json
import locale
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import charset_normalizer

from ..batch.values import TIERS
from .items import Item, ListError

_COLUMNS = ("url", "priority", "path")
_DELIMITERS = ",;\t|"
_URL = re.compile(r'[\s"]*https?://', re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)(e[+-]?\d+)?|[+-]?inf")
# Matches a line that seems to hold more than a URL. The signs are whitespace, a quote, or a delimiter that
# ends the line or comes before a tier's name. Before the query string, a delimiter followed by a number,
# a second URL or another delimiter is also a sign.
_HAS_CELLS = re.compile(
    rf"""\s|"|[,;|](({"|".join(TIERS)})([,;|]|$)|$)|^[^?]*[,;|]([+-]?[\d.]+([,;|]|$)|https?://|[,;|])""", re.I
)

Fields = dict[str, Any]
Rows = Iterator[tuple[int, Fields | str]]  # a line number, with the row's fields or an error message


def _text(data: bytes) -> str:
    # Use the first of these encodings that fits. The library's own ranking is ignored, because it treats
    # URLs as noise and then misreads UTF-8.
    encodings = ["utf_8", "utf_16", "utf_32", locale.getencoding().lower(), "cp1252"]
    found = charset_normalizer.from_bytes(
        data, threshold=100, cp_isolation=encodings, preemptive_behaviour=False
    )
    text = next(
        (str(match) for name in encodings for match in found if name in match.could_be_from_charset), "\0"
    )
    if "\0" in text:
        raise ListError([(1, "this is not text in a known encoding: save it as CSV or plain text, in UTF-8")])
    return text


def _is_skipped(line: str) -> bool:
    return not line.strip() or line.lstrip().startswith("#")


def _json_rows(lines: list[str]) -> Rows:
    for number, line in enumerate(lines, 1):
        if not _is_skipped(line):
            try:
                pairs = json.loads(line, object_pairs_hook=tuple)
            except (ValueError, RecursionError):
                pairs = None
            if isinstance(pairs, tuple):
                yield number, _fields([name for name, _ in pairs], [value for _, value in pairs])
            else:
                yield number, 'JSON Lines has one object on each line, such as {"url": "https://..."}'


def _less_comment(url: str) -> str:
    return re.split(r"\s#", url)[0].strip()


def _plain_rows(lines: list[str]) -> Rows:
    urls = {number: _less_comment(line) for number, line in enumerate(lines, 1) if not _is_skipped(line)}
    all_have_a_tail = all(re.search(r"[,;|][^=&?,;|]+$", url) for url in urls.values())
    for number, url in urls.items():
        url = url[1:-1] if url[0] == url[-1] == '"' else url
        if "://" in url and (all_have_a_tail or _HAS_CELLS.search(url)):
            yield number, 'more than a URL? Add a header such as "url,priority", or "url" if it is all URL'
        else:
            yield number, {"url": url}


def _fields(names: list[str], values: list[Any]) -> Fields | str:
    pairs = [(name.strip().lower(), value) for name, value in zip(names, values, strict=False)]
    known = [
        (name, value.strip() if isinstance(value, str) else value)
        for name, value in pairs
        if name in _COLUMNS
    ]
    return dict(known) if len(dict(known)) == len(known) else "url, priority or path is given twice"


def _header(lines: list[str]) -> tuple[int, str, list[str]] | None:
    """Find the header, which is the last line above the first URL that has a cell named `url`.

    Returns:
        The header's line number, delimiter and column names, or None if there is no header.
    """
    header = None
    for number, line in enumerate(lines, 1):
        if not _is_skipped(line) and re.search(r'(^|[,;|\t])[\s"]*https?://', line, re.IGNORECASE):
            if header or _URL.match(line):
                break
        elif "url" in line.lower():
            line = line.lstrip()[:10_000]
            for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                names = [cell.strip().lower().removeprefix("#").strip() for cell in cells]
                is_comment = (
                    line[0] == "#" and names[0] and not (len(names) > 1 and set(names) <= set(_COLUMNS))
                )
                if "url" in names and not is_comment:
                    header = number, delimiter, names
                    break
    return header


def _table_rows(lines: list[str], start: int, delimiter: str, names: list[str]) -> Rows:
    delimiter, column = delimiter if len(names) > 1 else "\t", names.index("url")
    record: list[tuple[int, str]] = []  # the lines of the row that is being read

    def source() -> Iterator[str]:
        for number, line in enumerate(lines[start:], start + 1):
            # A first cell such as "#12" is a row's label, and does not start a comment.
            is_label = column and re.match(rf"\s*#\S*{re.escape(delimiter)}", line)
            if record or is_label or not _is_skipped(line):
                record.append((number, line))
                yield f"{line}\n"

    try:
        for cells in csv.reader(source(), delimiter=delimiter, skipinitialspace=True):
            number, more = record[0][0], [line.split(delimiter)[column:] for _, line in record[1:]]
            record.clear()
            if any(rest and _URL.match(rest[0]) for rest in more):
                yield number, "a quote is not closed on this line, and takes in the rows below"
            elif any(cell.strip() for cell in cells[len(names) :]):
                yield number, f"it has more cells than the header: put quotes around one with a {delimiter!r}"
            elif (
                len(cells) == 1 < len(names)
                and _URL.match(cells[0])
                and _HAS_CELLS.search(_less_comment(cells[0]))
            ):
                yield number, f"more than a URL? Divide its cells by {delimiter!r}, or end it with one"
            elif "".join(cells).strip() and [cell.strip().lower() for cell in cells] != names:
                cells[column : column + 1] = map(_less_comment, cells[column : column + 1])
                yield number, _fields(names, cells)
    except csv.Error as error:
        yield record[0][0], f"this is not CSV: {error}"


def _priority(value: Any) -> Any:
    if not isinstance(value, str):
        return value or 0
    text = value.lower().replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", text):
        raise ValueError(
            f"the priority {value} may be thousands or a fraction: leave out the separator, or add a 0"
        )
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else text[:40] or 0


def read_list(source: str | os.PathLike[str] | BinaryIO) -> Iterator[Item]:
    """Read a list of URLs in plain text, CSV, TSV or JSON Lines. The format is detected.

    Plain text has one URL on each line. CSV and TSV need a header with `url`, and may have `priority` and
    `path` columns. JSON Lines has an object with those fields on each line. Blank lines and `#` comments are
    skipped.

    Args:
        source: The path of the list, or a file that is open in binary mode. It is read when iteration begins.

    Yields:
        An `Item` for each row that can be parsed. Its URL and path are checked later, by `fetch`.

    Raises:
        ListError: The encoding is unknown, or some rows cannot be parsed. Such rows are reported together,
            after the other rows have been yielded.
        OSError: The file cannot be read.
    """
    data = Path(source).read_bytes() if isinstance(source, (str, os.PathLike)) else source.read()
    lines = re.split(r"(?:\r*\n|\r)\ufeff?", _text(data))  # each concatenated file may have a BOM
    first = next((line.lstrip() for line in lines if not _is_skipped(line)), "")
    if first.startswith(("{", "[")) and re.match(r'[{\[\s]*("|$)', first):
        rows = _json_rows(lines)
    elif header := _header(lines):
        rows = _table_rows(lines, *header)
    else:
        rows = _plain_rows(lines)
    problems = []
    for number, fields in rows:
        try:
            if isinstance(fields, str):
                raise ValueError(fields)
            priority = _priority(fields.get("priority"))
        except ValueError as error:
            problems.append((number, str(error)))
        else:
            yield Item(fields.get("url") or "", priority=priority, path=fields.get("path"), line=number)
    if problems:
        raise ListError(problems)
