"""Lists that are CSV or TSV: finding the header and the delimiter, and reading the rows."""

import csv
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

LARGEST_LIST = 256_000_000  # bytes
COLUMNS = ("url", "priority", "path", "sha256")
SAMPLE = 1000  # how many lines or rows are looked at to find out what a list is
_DELIMITERS = ",;\t|"
_LONGEST_HEADER = 100_000  # characters
_MOST_TITLES = 10  # how far below a title with a link in it the header may be, in lines

Lines = Iterator[tuple[int, str]]  # a line's number, with its text
Row = list[tuple[str, Any]]  # each column's name in lower case, with its cell without outer spaces
Rows = Iterator[tuple[int, Row | str]]  # a line's number, with its row or with what is wrong with it


class Header(NamedTuple):
    """A table's header."""

    position: int  # the index of its line
    delimiter: str
    names: list[str]


def is_url(cell: object) -> bool:
    return isinstance(cell, str) and cell.lstrip(' \t\xa0"')[:8].lower().startswith(("http://", "https://"))


def is_skipped(line: str) -> bool:
    return line.lstrip()[:1] in ("", "#")


def _reader(lines: Iterable[str], delimiter: str, strict: bool = False) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_LIST))  # the module has only this global setting
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(_reader([line[:_LONGEST_HEADER]], delimiter), [])


def _names(line: str, delimiter: str) -> list[str]:
    return [cell.strip().lower().removeprefix("#").strip() for cell in _cells(line.lstrip(" "), delimiter)]


def _has_url(line: str) -> bool:
    return not is_skipped(line) and any(is_url(cell) for each in _DELIMITERS for cell in _cells(line, each))


def find_header(lines: list[str], url_column: str) -> Header | None:
    """The header is the last line above the rows that has a cell named `url_column`.

    If there is none, it is a line above the first URL that names another known column, or is as wide as the
    rows.
    """
    named = first_url = None
    for index, line in enumerate(lines[:SAMPLE]):
        if not _has_url(line):
            named = _header_with(url_column, index, line) or named
            continue
        first_url = index if first_url is None else first_url
        if named or is_url(line) or index > first_url + _MOST_TITLES:
            break
    return named or (None if first_url is None else _header_like_rows(lines, first_url))


def _header_with(name: str, index: int, line: str) -> Header | None:
    """The line as a header, if one of its cells is this name."""
    for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True) if name in line.lower() else ():
        names = _names(line, delimiter)
        is_comment = is_skipped(line) and names[0] and not (len(names) > 1 and set(names) <= set(COLUMNS))
        if name in names and not is_comment:
            return Header(index, delimiter, names)
    return None


def _header_like_rows(lines: list[str], first_row: int) -> Header | None:
    for index in reversed(range(first_row)):
        for name in COLUMNS[1:]:
            if header := _header_with(name, index, lines[index]):
                return header
    above = [(index, line) for index, line in enumerate(lines[:first_row]) if not is_skipped(line)]
    sample = [f"{line}\n" for line in lines[first_row : first_row + SAMPLE] if not is_skipped(line)]
    for delimiter in _DELIMITERS if above else ():
        widths = [len(cells) for cells in islice(_reader(sample, delimiter), 100)]
        for index, line in above:
            names = _names(line, delimiter)
            is_title = not any(names[1:])  # a spreadsheet saves a title with empty cells after it
            if not is_title and widths.count(len(names)) > len(widths) / 2:
                return Header(index, delimiter, names)
    # A single word above a plain list is the name of its one column.
    if above and is_url(lines[first_row]) and not any(sign in above[-1][1] for sign in f"./:{_DELIMITERS}"):
        return Header(above[-1][0], "\t", _names(above[-1][1], "\t"))
    return None


def _is_row(line: str, delimiter: str) -> bool:
    """A first cell such as "#12" or "#1 Dad mug" does not start a comment."""
    if not is_skipped(line):
        return True
    first, *others = line.strip().split(delimiter)
    if not others or is_url(first[1:]) or first[1:2] == " ":
        return False
    return " " not in first or any(map(is_url, others))


def _has_swallowed_rows(lines: list[str], delimiter: str, width: int) -> bool:
    """Whether a row of several lines looks like several rows, the first of which has a stray quote."""
    below = [cells for line in lines[1:] if any(map(is_url, cells := line.split(delimiter)))]
    try:
        if below:
            next(_reader(lines, delimiter, strict=True))
    except csv.Error:
        return True
    return any(len(cells) >= width for cells in below)


def table_rows(lines: Lines, header: Header) -> Rows:
    """Read the rows from the lines below the header. Empty rows and copies of the header are left out."""
    names, delimiter = header.names, header.delimiter if len(header.names) > 1 else "\t"
    record: dict[int, str] = {}  # the lines of the row that is being read, by their numbers

    def source() -> Iterator[str]:
        for number, line in lines:
            if record or _is_row(line, delimiter):
                record[number] = line
                yield f"{line}\n"

    for cells in _reader(source(), delimiter):
        number, cells = next(iter(record)), list(map(str.strip, cells))
        if len(record) > 1 and _has_swallowed_rows(list(record.values()), delimiter, len(names)):
            yield number, f"a quote is not closed, so nothing up to line {max(record)} is read"
        elif any(cells[len(names) :]):
            yield number, f"it has more cells than the header: put quotes around one with a {delimiter!r}"
        elif any(cells) and list(map(str.lower, cells)) != names:
            yield number, list(zip(names, cells, strict=False))
        record.clear()
