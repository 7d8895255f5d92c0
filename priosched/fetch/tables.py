"""Lists that are CSV or TSV: finding the header and the delimiter, and reading the rows."""

import csv
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from .text import LONGEST_LINE

COLUMNS = ("url", "priority", "path", "sha256")
SAMPLE = 1000  # how many lines or rows are looked at to find out what a list is
_DELIMITERS = ",;\t|"
_LONGEST_HEADER = 100_000  # characters

Row = list[tuple[str, Any]]  # each cell, with its column's name in lower case
Rows = Iterator[tuple[int, Row | str]]  # a line's number, with its row or with what is wrong with it


class Header(NamedTuple):
    """A table's header."""

    position: int  # the index of its line
    delimiter: str
    names: list[str]


def is_url(cell: object) -> bool:
    return isinstance(cell, str) and cell.lstrip(' \t\xa0"')[:8].lower().startswith(("http://", "https://"))


def is_skipped(line: str) -> bool:
    return not line.strip() or line.lstrip().startswith("#")


def _reader(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))  # the module has only this global setting
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(_reader([line[:_LONGEST_HEADER]], delimiter), [])


def _names(line: str, delimiter: str) -> list[str]:
    return [cell.strip().lower().removeprefix("#").strip() for cell in _cells(line.lstrip(" "), delimiter)]


def find_header(lines: list[str], url_column: str) -> Header | None:
    """The header is above the first URL.

    It has a cell named `url_column`, or else as many cells as the rows.
    """
    named = None
    for index, line in enumerate(lines[:SAMPLE]):
        if not is_skipped(line) and any(is_url(cell) for each in _DELIMITERS for cell in _cells(line, each)):
            if named or is_url(line) or url_column not in line.lower():
                return named or _header_like_rows(lines, index)
        else:
            named = _header_with(url_column, index, line) or named
    return named


def _header_with(url_column: str, index: int, line: str) -> Header | None:
    for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True) if url_column in line.lower() else ():
        names = _names(line, delimiter)
        is_comment = is_skipped(line) and names[0] and not (len(names) > 1 and set(names) <= set(COLUMNS))
        if url_column in names and not is_comment:
            return Header(index, delimiter, names)
    return None


def _header_like_rows(lines: list[str], first_row: int) -> Header | None:
    above = [(index, line) for index, line in enumerate(lines[:first_row]) if not is_skipped(line)]
    sample = [f"{line}\n" for line in lines[first_row : first_row + SAMPLE] if not is_skipped(line)]
    for delimiter in _DELIMITERS if above else ():
        widths = [len(cells) for cells in islice(_reader(sample, delimiter), 100)]
        for index, line in above:
            names = _names(line, delimiter)  # a title in a spreadsheet ends in empty cells
            if len(names) > 1 and names[-1] and widths.count(len(names)) > len(widths) / 2:
                return Header(index, delimiter, names)
    # A single word above a plain list is the name of its one column.
    if above and is_url(lines[first_row]) and not any(sign in above[-1][1] for sign in f"./:{_DELIMITERS}"):
        return Header(above[-1][0], "\t", _names(above[-1][1], "\t"))
    return None


def table_rows(lines: list[str], header: Header) -> Rows:
    names, delimiter = header.names, header.delimiter if len(header.names) > 1 else "\t"
    record: list[tuple[int, str]] = []  # the lines of the row that is being read

    def source() -> Iterator[str]:
        for number, line in enumerate(islice(lines, header.position + 1, None), header.position + 2):
            # A first cell such as "#12" is a row's label, and does not start a comment.
            first, _, rest = line.strip().partition(delimiter)
            is_label = rest and " " not in first and not is_url(first[1:])
            if record or is_label or not is_skipped(line):
                record.append((number, line))
                yield f"{line}\n"

    try:
        for cells in _reader(source(), delimiter):
            number, later_lines = record[0][0], [line.split(delimiter) for _, line in record[1:]]
            record.clear()
            if any(len(parts) >= len(names) and any(map(is_url, parts)) for parts in later_lines):
                yield (
                    number,
                    f"a quote is not closed on this line, and takes in the {len(later_lines):,} lines below",
                )
            elif any(cell.strip() for cell in cells[len(names) :]):
                yield number, f"it has more cells than the header: put quotes around one with a {delimiter!r}"
            elif "".join(cells).strip() and [cell.strip().lower() for cell in cells] != names:
                yield number, list(zip(names, cells, strict=False))
    except csv.Error as error:
        yield record[0][0], f"this is not CSV, so the rest of the list was not read: {error}"
