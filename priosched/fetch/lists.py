"""Reads a list of URLs from plain text, CSV, TSV, JSON or JSON Lines, and detects which of those it is.

A URL may have commas and spaces in it, so a line with a second cell would pass for a URL. It would then be
requested whole. Such a list is refused, with the header that would settle what it is.
"""

import json
import locale
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain, islice
from typing import Any, BinaryIO

import charset_normalizer

from ..policy import TIERS
from ..redaction import logger
from .items import MOST_PROBLEMS, Item, ListError, unreadable
from .names import DATA_NAME
from .tables import LARGEST_LIST, SAMPLE, Lines, Row, Rows, find_header, is_skipped, is_url, table_rows

_MOST_LINES = 5_000_000
_PLAIN_SAMPLE = 100_000  # how many lines are looked at to find out whether a list with no header has cells
_NOT_TEXT = "this is not text in a known encoding: name its --encoding, or save it as CSV in UTF-8"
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
_SPACED_HASH = re.compile(r"#(?<=\s#)")  # the # comes first, because a search for it is quick
_END_OF_NAME = re.compile(r"(?=\S).*\.\w{1,5}$")
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)(e[+-]?\d+)?|[+-]?inf")
_LIKELY_PATH = re.compile(r"file.?(name|path)|save.?as")
_POSSIBLE_PATH = re.compile(r"name|file|path|dest|out|target")

Columns = dict[str, list[Any]]  # the cells of a list's first rows, by the names of their columns


def _read_text(file: BinaryIO, encoding: str | None) -> str:
    """Return the list's text, in which every line ends with a single newline."""
    data = bytearray()
    while len(data) <= LARGEST_LIST and (chunk := file.read(1 << 20)):
        data += chunk
    if len(data) > LARGEST_LIST or max(data.count(b"\n"), data.count(b"\r")) > _MOST_LINES:
        raise unreadable(
            1, f"the list has over {_MOST_LINES:,} lines or {LARGEST_LIST // 10**6} MB: split it"
        )
    try:
        text = data.decode(encoding or _encoding_of(data))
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
    return enumerate((match[1] for match in re.finditer("\ufeff?(.*)\n?", text)), 1)


def _without_comment(url: str) -> str:
    """What looks like the end of a file's name, as in "Track #1.mp3", is not taken for a comment."""
    mark = _SPACED_HASH.search(url)
    return url if not mark or _END_OF_NAME.match(url, mark.end()) else url[: mark.start()].rstrip()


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


def _plain_rows(lines: Lines, url_column: str) -> Rows:
    numbered = ((number, _without_comment(line.strip())) for number, line in lines)
    sample = dict(islice(numbered, _PLAIN_SAMPLE))
    urls, half = sample.values(), len(sample) / 2
    if sum(not is_url(url) and bool(re.search(r'[\s,;|]"?https?://', url, re.I)) for url in urls) > half:
        raise unreadable(min(sample), _URL_IS_NOT_FIRST)
    all_have_spaces = len(urls) > 1 and all(is_url(url) and " " in url for url in urls)
    if (
        sum(map(_has_second_cell, urls)) > half
        or all_have_spaces
        or (urls and all(map(_ends_in_a_cell, urls)))
    ):
        raise unreadable(min(sample), _MORE_THAN_A_URL)
    for number, url in chain(sample.items(), numbered):
        if _has_second_cell(url):
            yield number, _MORE_THAN_A_URL
        else:
            yield number, [(url_column, url[1:-1].strip() if url[0] == url[-1] == '"' else url)]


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
    return any(isinstance(cell, (list, tuple)) for _, cell in row) and not is_url(dict(row).get(url_column))


def _json_array_rows(text: str, url_column: str) -> Rows:
    """An array may be all on one line, so its rows are numbered by their positions."""
    text = "\n".join("" if is_skipped(line) else line for _, line in _lines(text))
    try:
        values = json.loads(text, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        line, cause = getattr(error, "lineno", 1), getattr(error, "msg", error)
        raise unreadable(line, f"this is not JSON: {cause}") from None
    return ((number, _json_row(value, url_column)) for number, value in enumerate(values, 1))


def _filled_lines(text: str) -> Lines:
    return ((number, line) for number, line in _lines(text) if not is_skipped(line))


def _rows(text: str, url_column: str) -> Rows:
    first, *second = [line.strip() for _, line in islice(_filled_lines(text), 2)] or [""]
    if first[:1] in ("[", "{") and first.lstrip("[{ \t")[:1] in ('"', "]", ""):
        if first[0] == "[":
            return _json_array_rows(text, url_column)
        return _json_lines_rows(_filled_lines(text), url_column, is_one_line=not second)
    top = [line for _, line in islice(_lines(text), 2 * SAMPLE)]
    if (header := find_header(top, url_column)) is None:
        return _plain_rows(_filled_lines(text), url_column)
    below = islice(_lines(text), header.position + 1, None)
    if len(header.names) == 1 and " " in header.names[0]:  # it may name two cells, as "url name" does
        filled = ((n, line) for n, line in below if line != top[header.position] and not is_skipped(line))
        return _plain_rows(filled, url_column)
    return table_rows(below, header)


def _choose_url_column(columns: Columns, line: int, name: str, is_given: bool) -> str:
    """The column that has this name, or else the only one in which most cells are URLs."""
    if name in columns:
        return name
    with_urls = [each for each, its in columns.items() if sum(map(is_url, its)) > sum(map(bool, its)) / 2]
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
        texts = [value for value in values if isinstance(value, str) and not is_url(value)]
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
    sample = list(islice(rows, SAMPLE))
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
