"""Reads a list of URLs from plain text, CSV, TSV, JSON or JSON Lines, and detects which of those it is.

A URL may have commas and spaces in it, so a line with a second cell would pass for a URL. It would then be
requested whole. Such a list is refused, with the header that would settle what it is.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import chain, islice
from typing import Any, BinaryIO

from ..policy import TIERS
from ..redaction import logger
from .items import Item, ListError, unreadable
from .names import DATA_NAME
from .tables import SAMPLE, Row, Rows, find_header, is_skipped, is_url, table_rows
from .text import read_lines

_MORE_THAN_A_URL = (
    "there seems to be more than a URL on the line: separate the cells with commas or tabs, and add a header "
    'line such as "url,path" or "url,priority". If it is all URL, make the first line "url"'
)
_URL_IS_NOT_FIRST = (
    "the URLs are not at the start of their lines: separate the cells with commas or tabs, and add a header "
    'line that names the columns, such as "folder,url"'
)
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
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)(e[+-]?\d+)?|[+-]?inf")
_LIKELY_PATH = re.compile(r"file.?(name|path)|save.?as")
_POSSIBLE_PATH = re.compile(r"name|file|path|dest|out|target")

Columns = dict[str, list[Any]]  # the cells of a list's first rows, by the names of their columns


def _without_comment(url: str) -> str:
    """What looks like the end of a file's name, as in "Track #1.mp3", is not taken for a comment."""
    before, *comment = re.split(r"\s#", url, maxsplit=1)
    is_a_name = comment and comment[0][:1].strip() and re.search(r"\.\w{1,5}$", comment[0].rstrip())
    return (url if is_a_name else before).strip()


def _has_second_cell(line: str) -> bool:
    """Whether more follows what is clearly a whole URL."""
    url, _, rest = line.partition(" ")
    follows_a_space = bool(rest) and is_url(url) and (is_url(rest) or DATA_NAME.search(url.partition("?")[0]))
    return bool(follows_a_space) or "\t" in line or '","' in line


def _ends_in_a_cell(line: str) -> bool:
    """Whether the line ends in a separator and a priority or a file's name, as some URLs do too."""
    url, comma, tail = line.rpartition(",")
    tail = tail.strip().lower()
    if comma and "?" not in url and (tail in TIERS or tail.removeprefix("-").isdecimal()):
        return True
    _, *cells = re.split(r"[,;|]", line)
    cell = cells[0] if len(cells) == 1 else ""
    return "=" not in cell and not is_url(cell) and bool(DATA_NAME.search(cell))


def _check_is_plain(first_line: int, lines: list[str]) -> None:
    half = len(lines) / 2
    if sum(not is_url(line) and bool(re.search(r'[\s,;|]"?https?://', line, re.I)) for line in lines) > half:
        raise unreadable(first_line, _URL_IS_NOT_FIRST)
    all_have_spaces = len(lines) > 1 and all(is_url(line) and " " in line for line in lines)
    if sum(map(_has_second_cell, lines)) > half or all_have_spaces or all(map(_ends_in_a_cell, lines)):
        raise unreadable(first_line, _MORE_THAN_A_URL)


def _plain_rows(lines: Iterable[tuple[int, str]], url_column: str) -> Rows:
    """`lines` has each line's number and its text."""
    urls = {number: _without_comment(line) for number, line in lines}
    if urls:
        _check_is_plain(next(iter(urls)), list(urls.values()))
    for number, url in urls.items():
        if _has_second_cell(url):
            yield number, _MORE_THAN_A_URL
        else:
            yield number, [(url_column, url[1:-1] if url[0] == url[-1] == '"' else url)]


def _json_row(value: object, url_column: str) -> Row | str:
    if isinstance(value, tuple):
        return [(name.strip().lower(), cell) for name, cell in value]
    return [(url_column, value)] if isinstance(value, str) else _NOT_A_ROW


def _parse_json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=tuple)


def _json_lines_rows(lines: list[tuple[int, str]], url_column: str) -> Rows:
    is_alone = len(lines) == 1
    for number, line in lines:
        try:
            row = _json_row(_parse_json(line), url_column)
        except (ValueError, RecursionError):
            row = 'JSON Lines has one object on each line, such as {"url": "https://..."}'
        # One large object is no list, whether it is spread over many lines or is all on one.
        if number == lines[0][0] and (isinstance(row, str) or (is_alone and _is_container(row, url_column))):
            raise unreadable(number, _NOT_A_LIST)
        yield number, row


def _is_container(row: Row, url_column: str) -> bool:
    return any(isinstance(cell, (list, tuple)) for _, cell in row) and not is_url(dict(row).get(url_column))


def _json_array_rows(lines: list[str], url_column: str) -> Rows:
    """An array may be all on one line, so its rows are numbered by their positions."""
    try:
        values = _parse_json("\n".join("" if is_skipped(line) else line for line in lines))
    except (ValueError, RecursionError) as error:
        line, cause = getattr(error, "lineno", 1), getattr(error, "msg", error)
        raise unreadable(line, f"this is not JSON: {cause}") from None
    return ((number, _json_row(value, url_column)) for number, value in enumerate(values, 1))


def _numbered(lines: list[str]) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(lines, 1) if not is_skipped(line))


def _rows(lines: list[str], url_column: str) -> Rows:
    first = next((line.strip() for _, line in _numbered(lines)), "")
    if first[:1] in ("[", "{") and first.lstrip("[{ \t")[:1] in ('"', "]", ""):
        if first[0] == "[":
            return _json_array_rows(lines, url_column)
        return _json_lines_rows(list(_numbered(lines)), url_column)
    header = find_header(lines, url_column)
    if header is None:
        return _plain_rows(_numbered(lines), url_column)
    if len(header.names) == 1 and " " in header.names[0]:  # it may name two cells, as "url name" does
        title = lines[header.position]
        below = ((n, line) for n, line in _numbered(lines) if n > header.position and line != title)
        return _plain_rows(below, url_column)
    return table_rows(lines, header)


def _columns_of(rows: Iterable[tuple[int, Row | str]]) -> Columns:
    columns: Columns = {}
    for _, row in rows:
        for name, value in () if isinstance(row, str) else row:
            columns.setdefault(name, []).append(value)
    return columns


def _choose_url_column(columns: Columns, line: int, name: str, is_given: bool) -> str:
    """The column that has this name, or else the only one in which most cells are URLs."""
    if not columns or name in columns:
        return name
    with_urls = [each for each, its in columns.items() if sum(map(is_url, its)) > sum(map(bool, its)) / 2]
    if len(with_urls) == 1 and not is_given:
        return with_urls[0]
    found = f"these have URLs: {', '.join(with_urls)}" if with_urls else "none has URLs"
    raise unreadable(line, f"no column is named {name}, and {found}: name one with --url-column")


def _choose_path_column(columns: Columns, line: int, name: str, is_given: bool) -> str:
    """Refuse a missing column that was asked for, and warn of an unused one that seems to name files."""
    if not columns or name in columns:
        return name
    if "path" in columns and "error" in columns:
        return "path"  # this is `failed.csv`, passed to the command that wrote it
    if is_given:
        raise unreadable(line, f"--path-column is {name}, but the columns are: {', '.join(columns)}")
    for column, values in columns.items():
        texts = [value for value in values if isinstance(value, str) and not is_url(value)]
        are_names = sum(bool(re.search(r"\.[a-z0-9]{2,5}\Z", text)) for text in texts) > len(values) / 2
        if (texts and _LIKELY_PATH.search(column)) or (are_names and _POSSIBLE_PATH.search(column)):
            logger.warning(_UNUSED_COLUMN, column)
    return name


def _priority(value: Any) -> Any:
    if not isinstance(value, str):
        return value or 0
    text = value.lower().replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", text):
        raise ValueError(
            f"the priority {value} may be thousands or a fraction: leave out the separator, or add a 0"
        )
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else text[:40] or 0


def _item(row: Row, url_column: str, path_column: str, line: int) -> Item:
    wanted = (url_column, path_column, "priority", "sha256")
    known = [(name, cell.strip() if isinstance(cell, str) else cell) for name, cell in row if name in wanted]
    if len(fields := dict(known)) < len(known):
        raise ValueError("url, priority, path or sha256 is given twice")
    url = fields.pop(url_column, None) or ""
    if isinstance(url, str) and re.search(r"\s#", url := _without_comment(url)):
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
            together, after the other rows have been yielded. `fetch` skips them.
        OSError: The file cannot be read.
    """
    with open(source, "rb") if isinstance(source, (str, os.PathLike)) else nullcontext(source) as file:
        lines = read_lines(file, encoding)
    url_name, path_name = (url_column or "url").strip().lower(), (path_column or "path").strip().lower()
    rows = _rows(lines, url_name)
    sample = list(islice(rows, SAMPLE))
    columns, first_line = _columns_of(sample), sample[0][0] if sample else 1
    url_name = _choose_url_column(columns, first_line, url_name, is_given=url_column is not None)
    path_name = _choose_path_column(columns, first_line, path_name, is_given=path_column is not None)
    problems = []
    for line, row in chain(sample, rows):
        try:
            if isinstance(row, str):
                raise ValueError(row)
            item = _item(row, url_name, path_name, line)
        except ValueError as error:
            problems.append((line, str(error)))
        else:
            yield item
    if problems:
        raise ListError(problems)
