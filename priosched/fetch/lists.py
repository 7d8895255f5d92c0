"""Reads a list of URLs from plain text, CSV, TSV, JSON or JSON Lines, and detects which of those it is.

A URL may have commas and spaces in it, so a line with a second cell would pass for a URL. It would then be
requested whole. Such a list is refused, with the header that would settle what it is.
"""

import csv
import json
import locale
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import chain, islice
from typing import Any, BinaryIO, NamedTuple

import charset_normalizer

from ..policy import TIERS
from ..redaction import logger
from .items import MOST_PROBLEMS, Item, ListError, unreadable
from .names import DATA_NAME

_LARGEST_LIST = 256_000_000  # bytes
_MOST_LINES = 5_000_000
_SAMPLE = 1000  # how many lines or rows are looked at to find out what a list is
_PLAIN_SAMPLE = 100_000  # how many lines are looked at to find out whether a list with no header has cells
_COLUMNS = ("url", "priority", "path", "sha256")
_DELIMITERS = ",;\t|"
_LONGEST_HEADER = 100_000  # characters
_MOST_TITLES = 10  # how far below a title with a link in it the header may be, in lines

_NOT_TEXT = "this is not text in a known encoding: name its --encoding, or save it as CSV in UTF-8"
_ADD_A_HEADER = "separate the cells with commas or tabs, and add a header line such as"
_MORE_THAN_A_URL = (
    f'there seems to be more than a URL on the line: {_ADD_A_HEADER} "url,path" or "url,priority". '
    'If it is all URL, make the first line "url"'
)
_URL_IS_NOT_FIRST = f'the URLs are not at the start of their lines: {_ADD_A_HEADER} "folder,url"'
_NOT_A_LIST = (
    "this JSON is not a list of rows: make it an array of URLs, an array of objects such as "
    '{"url": "https://..."}, or one such object on each line'
)
_NOT_A_ROW = 'this is not a URL, or an object such as {"url": "https://..."}'
_UNUSED_COLUMN = (
    "the column %r is not used: to name the files by it, pass --path-column. "
    "Files that already have other names would then be fetched again"
)
_STRAY_HASH = "write a # that is part of the URL as %23, or put a space after one that starts a comment"
_SPACED_HASH = re.compile(r"#(?<=\s#)")  # the # comes first, because a search for it is quick
_END_OF_NAME = re.compile(r"(?=\S).*\.\w{1,5}$")
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)(e[+-]?\d+)?|[+-]?inf")
_LIKELY_PATH = re.compile(r"file.?(name|path)|save.?as")
_POSSIBLE_PATH = re.compile(r"name|file|path|dest|out|target")

Lines = Iterator[tuple[int, str]]  # a line's number, with its text
Row = list[tuple[str, Any]]  # each column's name in lower case, with its cell without outer spaces
Rows = Iterator[tuple[int, Row | str]]  # a line's number, with its row or with what is wrong with it
Columns = dict[str, list[Any]]  # the cells of a list's first rows, by the names of their columns


# Text and lines


def _read_text(file: BinaryIO, encoding: str | None) -> str:
    """Return the list's text, with a single newline for each line ending."""
    data = bytearray()
    while len(data) <= _LARGEST_LIST and (chunk := file.read(1 << 20)):
        data += chunk
    if len(data) > _LARGEST_LIST or max(data.count(b"\n"), data.count(b"\r")) > _MOST_LINES:
        raise unreadable(
            1, f"the list has over {_MOST_LINES:,} lines or {_LARGEST_LIST // 10**6} MB: split it"
        )
    try:
        text = data.decode(encoding := encoding or _encoding_of(data))
    except LookupError:
        raise ValueError(f"the encoding {encoding!r} is unknown: try a name such as cp1251") from None
    except UnicodeDecodeError as error:
        raise unreadable(data.count(b"\n", 0, error.start) + 1, f"this is not text in {encoding}") from None
    if "\0" in text:
        raise unreadable(1, _NOT_TEXT)
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _encoding_of(data: bytearray) -> str:
    # The first of these that fits is used. The library's own ranking treats URLs as noise, and then misreads
    # UTF-8.
    names = ["utf_8", "utf_16", "utf_32", locale.getencoding().lower(), "cp1252"]
    found = charset_normalizer.from_bytes(data, threshold=100, cp_isolation=names, preemptive_behaviour=False)
    name = next((name for name in names for match in found if name in match.could_be_from_charset), None)
    if name is None:
        raise unreadable(1, _NOT_TEXT)
    if not name.startswith("utf"):
        logger.warning(
            "the list is not Unicode, and was read as %s: if that is wrong, name its --encoding", name
        )
    return name


def _lines(text: str) -> Lines:
    """Make the lines one at a time, to save memory. Each of several files that were joined may have a BOM."""
    return enumerate((match[1] for match in re.finditer("(?m)^\ufeff*(.*)", text)), 1)


def _filled_lines(text: str) -> Lines:
    return ((number, line) for number, line in _lines(text) if not _is_skipped(line))


def _is_url(cell: object) -> bool:
    return isinstance(cell, str) and cell.lstrip(' \t\xa0"')[:8].lower().startswith(("http://", "https://"))


def _is_skipped(line: str) -> bool:
    return line.lstrip()[:1] in ("", "#")


# Plain text


def _without_comment(url: str) -> str:
    """What looks like the end of a file's name, as in "Track #1.mp3", is not taken for a comment."""
    mark = _SPACED_HASH.search(url)
    return url if not mark or _END_OF_NAME.match(url, mark.end()) else url[: mark.start()].rstrip()


def _has_second_cell(line: str) -> bool:
    """Whether more follows what is clearly a whole URL."""
    url, _, rest = line.partition(" ")
    if rest and _is_url(url) and (_is_url(rest) or DATA_NAME.search(url.partition("?")[0])):
        return True
    return "\t" in line or '","' in line


def _ends_in_a_cell(line: str) -> bool:
    """Whether the line ends in a separator and a priority or a file's name, as some URLs do too."""
    url, comma, tail = line.rpartition(",")
    tail = tail.strip().lower()
    if comma and "?" not in url and (tail in TIERS or tail.removeprefix("-").isdecimal()):
        return True
    _, *cells = re.split(r"[,;|]", line)
    cell = cells[0] if len(cells) == 1 else ""
    return "=" not in cell and not _is_url(cell) and bool(DATA_NAME.search(cell))


def _plain_rows(lines: Lines, url_column: str) -> Rows:
    numbered = ((number, _without_comment(line.strip())) for number, line in lines)
    sample = dict(islice(numbered, _PLAIN_SAMPLE))
    urls, half = sample.values(), len(sample) / 2
    if sum(not _is_url(url) and bool(re.search(r'[\s,;|]"?https?://', url, re.I)) for url in urls) > half:
        raise unreadable(min(sample), _URL_IS_NOT_FIRST)
    all_have_spaces = len(urls) > 1 and all(_is_url(url) and " " in url for url in urls)
    all_end_in_cells = urls and all(map(_ends_in_a_cell, urls))
    if all_have_spaces or all_end_in_cells or sum(map(_has_second_cell, urls)) > half:
        raise unreadable(min(sample), _MORE_THAN_A_URL)
    for number, url in chain(sample.items(), numbered):
        if _has_second_cell(url):
            yield number, _MORE_THAN_A_URL
        else:
            yield number, [(url_column, url[1:-1].strip() if url[0] == url[-1] == '"' else url)]


# CSV and TSV


class Header(NamedTuple):
    """A table's header."""

    position: int  # the index of its line
    delimiter: str
    names: list[str]


def _reader(lines: Iterable[str], delimiter: str, strict: bool = False) -> Iterator[list[str]]:
    # The module has only a global setting for this limit.
    csv.field_size_limit(max(csv.field_size_limit(), _LARGEST_LIST))
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(_reader([line[:_LONGEST_HEADER]], delimiter), [])


def _names(line: str, delimiter: str) -> list[str]:
    return [cell.strip().lower().removeprefix("#").strip() for cell in _cells(line.lstrip(" "), delimiter)]


def _find_header(lines: list[str], url_column: str) -> Header | None:
    """The header is the last line above the rows that has a cell named `url_column`.

    If there is none, it is a line above the first URL that names another known column, or is as wide as the
    rows.
    """
    named = first_url = None
    for index, line in enumerate(lines[:_SAMPLE]):
        if _is_skipped(line) or not any(_is_url(cell) for each in _DELIMITERS for cell in _cells(line, each)):
            named = _header_with(url_column, index, line) or named
            continue
        first_url = index if first_url is None else first_url
        if named or _is_url(line) or index > first_url + _MOST_TITLES:
            break
    return named or (None if first_url is None else _header_like_rows(lines, first_url))


def _header_with(name: str, index: int, line: str) -> Header | None:
    """The line as a header, if one of its cells is this name."""
    for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True) if name in line.lower() else ():
        names = _names(line, delimiter)
        is_comment = _is_skipped(line) and names[0] and not (len(names) > 1 and set(names) <= set(_COLUMNS))
        if name in names and not is_comment:
            return Header(index, delimiter, names)
    return None


def _header_like_rows(lines: list[str], first_row: int) -> Header | None:
    for index in reversed(range(first_row)):
        for name in _COLUMNS[1:]:
            if header := _header_with(name, index, lines[index]):
                return header
    above = [(index, line) for index, line in enumerate(lines[:first_row]) if not _is_skipped(line)]
    sample = [f"{line}\n" for line in lines[first_row : first_row + _SAMPLE] if not _is_skipped(line)]
    for delimiter in _DELIMITERS if above else ():
        widths = [len(cells) for cells in islice(_reader(sample, delimiter), 100)]
        for index, line in above:
            names = _names(line, delimiter)
            is_title = not any(names[1:])  # a spreadsheet saves a title with empty cells after it
            if not is_title and widths.count(len(names)) > len(widths) / 2:
                return Header(index, delimiter, names)
    # A single word above a plain list is the name of its one column.
    if above and _is_url(lines[first_row]) and not any(sign in above[-1][1] for sign in f"./:{_DELIMITERS}"):
        return Header(above[-1][0], "\t", _names(above[-1][1], "\t"))
    return None


def _is_row(line: str, delimiter: str) -> bool:
    """A first cell such as "#12" or "#1 Dad mug" does not start a comment."""
    if not _is_skipped(line):
        return True
    first, *others = line.strip().split(delimiter)
    if not others or _is_url(first[1:]) or first[1:2] == " ":
        return False
    return " " not in first or any(map(_is_url, others))


def _has_swallowed_rows(lines: list[str], delimiter: str, width: int) -> bool:
    """Whether a row of several lines looks like several rows, the first of which has a stray quote."""
    below = [cells for line in lines[1:] if any(map(_is_url, cells := line.split(delimiter)))]
    try:
        if below:
            next(_reader(lines, delimiter, strict=True))
    except csv.Error:
        return True
    return any(len(cells) >= width for cells in below)


def _table_rows(lines: Lines, header: Header) -> Rows:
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


# JSON and JSON Lines


def _json_row(value: object, url_column: str) -> Row | str:
    """`value` has each JSON object as a tuple of pairs, so that a name which is given twice can be seen."""
    pairs = ((url_column, value),) if isinstance(value, str) else value
    if not isinstance(pairs, tuple):
        return _NOT_A_ROW
    return [(name.strip().lower(), cell.strip() if isinstance(cell, str) else cell) for name, cell in pairs]


def _json_lines_rows(lines: Lines, url_column: str, is_one_line: bool) -> Rows:
    for index, (number, line) in enumerate(lines):
        try:
            row = _json_row(json.loads(line, object_pairs_hook=tuple), url_column)
        except (ValueError, RecursionError):
            row = 'JSON Lines has one object on each line, such as {"url": "https://..."}'
        # One large object is no list, whether it is spread over many lines or is all on one.
        if index == 0 and (isinstance(row, str) or (is_one_line and _is_container(row, url_column))):
            raise unreadable(number, _NOT_A_LIST)
        yield number, row


def _is_container(row: Row, url_column: str) -> bool:
    return any(isinstance(cell, (list, tuple)) for _, cell in row) and not _is_url(dict(row).get(url_column))


def _json_array_rows(text: str, url_column: str) -> Rows:
    """An array may be all on one line, so its rows are numbered by their positions."""
    text = "\n".join("" if _is_skipped(line) else line for _, line in _lines(text))
    try:
        values = json.loads(text, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        line, cause = getattr(error, "lineno", 1), getattr(error, "msg", error)
        raise unreadable(line, f"this is not JSON: {cause}") from None
    return ((number, _json_row(value, url_column)) for number, value in enumerate(values, 1))


# Choosing the format and the columns


def _rows(text: str, url_column: str) -> Rows:
    first, *second = [line.strip() for _, line in islice(_filled_lines(text), 2)] or [""]
    if first[:1] in ("[", "{") and first.lstrip("[{ \t")[:1] in ('"', "]", ""):
        if first[0] == "[":
            return _json_array_rows(text, url_column)
        return _json_lines_rows(_filled_lines(text), url_column, is_one_line=not second)
    top = [line for _, line in islice(_lines(text), 2 * _SAMPLE)]
    if (header := _find_header(top, url_column)) is None:
        return _plain_rows(_filled_lines(text), url_column)
    below = islice(_lines(text), header.position + 1, None)
    if len(header.names) == 1 and " " in header.names[0]:  # it may name two cells, as "url name" does
        filled = ((n, line) for n, line in below if line != top[header.position] and not _is_skipped(line))
        return _plain_rows(filled, url_column)
    return _table_rows(below, header)


def _choose_url_column(columns: Columns, line: int, name: str, is_given: bool) -> str:
    """The column that has this name, or else the only one in which most cells are URLs."""
    if name in columns:
        return name
    with_urls = [each for each, its in columns.items() if sum(map(_is_url, its)) > sum(map(bool, its)) / 2]
    if len(with_urls) == 1 and not is_given:
        return with_urls[0]
    found = f"these have URLs: {', '.join(with_urls)}" if with_urls else "none has URLs"
    raise unreadable(line, f"no column is named {name}, and {found}: name one with --url-column")


def _choose_path_column(columns: Columns, line: int, name: str, is_given: bool) -> str:
    """Refuse a missing column that was asked for, and warn of an unused one that seems to name files."""
    if name in columns:
        return name
    if "path" in columns and "error" in columns:
        return "path"  # this is `failed.csv`, passed to the command that wrote it
    if is_given:
        raise unreadable(line, f"--path-column is {name}, but the columns are: {', '.join(columns)}")
    for column, values in columns.items():
        texts = [value for value in values if isinstance(value, str) and not _is_url(value)]
        are_names = sum(bool(re.search(r"\.[a-z0-9]{2,5}\Z", text)) for text in texts) > len(values) / 2
        if (texts and _LIKELY_PATH.search(column)) or (are_names and _POSSIBLE_PATH.search(column)):
            logger.warning(_UNUSED_COLUMN, column)
    return name


def _priority(value: Any) -> Any:
    if not (value and isinstance(value, str)):
        return value or 0
    text = value.lower().replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", text):
        raise ValueError(
            f"the priority {value} may be thousands or a fraction: leave out the separator, or add a 0"
        )
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else text[:40]


def _item(row: Row | str, url_column: str, path_column: str, line: int) -> Item:
    if isinstance(row, str):
        raise ValueError(row)
    fields, known = dict(row), (url_column, path_column, "priority", "sha256")
    if len(fields) < len(row) and any([name for name, _ in row].count(each) > 1 for each in known):
        raise ValueError("url, priority, path or sha256 is given twice")
    url = fields.pop(url_column, None) or ""
    if isinstance(url, str) and "#" in url and _SPACED_HASH.search(url := _without_comment(url)):
        raise ValueError(_STRAY_HASH)
    priority, sha256 = _priority(fields.get("priority")), fields.get("sha256") or None
    return Item(url, priority=priority, path=fields.get(path_column), sha256=sha256, line=line)


def read_list(
    source: str | os.PathLike[str] | BinaryIO,
    *,
    url_column: str | None = None,
    path_column: str | None = None,
    encoding: str | None = None,
) -> Iterator[Item]:
    """Read a list of URLs in plain text, CSV, TSV, JSON or JSON Lines. The format is detected.

    Plain text has one URL on each line. CSV and TSV have a header and a column of URLs, and may have
    `priority`, `path` and `sha256` columns. JSON has an array of URLs, or of objects with those fields, and
    JSON Lines has an object on each line. Blank lines and `#` comments are skipped.

    Args:
        source: The path of the list, or a file that is open in binary mode. It is read when iteration begins.
        url_column: The name of the column that has the URLs. By default it is `url`, or else the only column
            that holds URLs.
        path_column: The name of the column that has the files' paths. By default it is `path`.
        encoding: The list's code page, such as "cp1251". By default it is Unicode, or else this machine's own
            code page or Windows-1252.

    Yields:
        An `Item` for each row that can be parsed. Its fields are checked later, by `fetch`.

    Raises:
        ListError: The list cannot be read at all, or some rows cannot be parsed. Such rows are reported
            together, after the other rows have been yielded. `fetch` skips them. Reading stops once there are
            over 100,000 of them.
        OSError: The file cannot be read.
    """
    with open(source, "rb") if isinstance(source, (str, os.PathLike)) else nullcontext(source) as file:
        text = _read_text(file, encoding)
    url_name, path_name = (url_column or "url").strip().lower(), (path_column or "path").strip().lower()
    rows = _rows(text, url_name)
    sample = list(islice(rows, _SAMPLE))
    columns: Columns = defaultdict(list)
    for name, cell in chain.from_iterable(row for _, row in sample if not isinstance(row, str)):
        columns[name].append(cell)
    if columns:
        url_name = _choose_url_column(columns, sample[0][0], url_name, is_given=url_column is not None)
        path_name = _choose_path_column(columns, sample[0][0], path_name, is_given=path_column is not None)
    problems = []
    for line, row in chain(sample, rows):
        try:
            yield _item(row, url_name, path_name, line)
        except ValueError as error:
            problems.append((line, str(error)))
            if len(problems) > MOST_PROBLEMS:
                break
    if problems:
        raise ListError(problems)
