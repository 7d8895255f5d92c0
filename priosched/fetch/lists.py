"""Reads a list of URLs from plain text, CSV, TSV, JSON or JSON Lines, and detects which of those it is."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain, islice
from typing import Any, BinaryIO

from ..priorities import TIERS
from .items import Item, ListError
from .tables import COLUMNS, SAMPLE, Row, Rows, find_header, is_skipped, is_url, table_rows
from .text import read_lines

_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)(e[+-]?\d+)?|[+-]?inf")
_HEADER_HINT = 'more than a URL? Add a header such as "url,priority", or "url" if it is all URL'


def _without_comment(url: str) -> str:
    """What looks like the end of a file's name, as in "Track #1.mp3", is not taken for a comment."""
    before, *comment = re.split(r"\s#", url, maxsplit=1)
    is_a_name = comment and comment[0][:1].strip() and re.search(r"\.\w{1,5}$", comment[0].rstrip())
    return (url if is_a_name else before).strip()


def _ends_in_a_priority(line: str) -> bool:
    url, comma, tail = line.rpartition(",")
    tail = tail.strip().lower()
    return bool(comma) and "?" not in url and (tail in TIERS or tail.removeprefix("-").isdecimal())


def _plain_rows(lines: list[str], url_column: str) -> Rows:
    urls = {number: _without_comment(line) for number, line in enumerate(lines, 1) if not is_skipped(line)}
    if urls and all(map(_ends_in_a_priority, urls.values())):
        raise ListError([(next(iter(urls)), _HEADER_HINT)])
    for number, url in urls.items():
        if "\t" in url or '","' in url:
            yield number, _HEADER_HINT
        else:
            yield number, [(url_column, url[1:-1] if url[0] == url[-1] == '"' else url)]


def _json_row(value: object, url_column: str) -> Row | str:
    if isinstance(value, tuple):
        return [(name.strip().lower(), cell) for name, cell in value]
    return (
        [(url_column, value)]
        if isinstance(value, str)
        else 'this is not a URL, or an object such as {"url": "https://..."}'
    )


def _parse_json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=tuple)


def _json_lines_rows(lines: list[str], url_column: str) -> Rows:
    for number, line in enumerate(lines, 1):
        if not is_skipped(line):
            try:
                yield number, _json_row(_parse_json(line), url_column)
            except (ValueError, RecursionError):
                yield number, 'JSON Lines has one object on each line, such as {"url": "https://..."}'


def _json_array_rows(lines: list[str], url_column: str) -> Rows:
    """An array may be all on one line, so its rows are numbered by their positions."""
    try:
        values = _parse_json("\n".join("" if is_skipped(line) else line for line in lines))
    except (ValueError, RecursionError) as error:
        raise ListError(
            [(getattr(error, "lineno", 1), f"this is not JSON: {getattr(error, 'msg', error)}")]
        ) from None
    return ((number, _json_row(value, url_column)) for number, value in enumerate(values, 1))


def _rows(lines: list[str], url_column: str) -> Rows:
    first = next((line.strip() for line in lines if not is_skipped(line)), "")
    if first[:1] in ("[", "{") and first.lstrip("[{ \t")[:1] in ('"', "]", ""):
        return (_json_array_rows if first[0] == "[" else _json_lines_rows)(lines, url_column)
    header = find_header(lines, url_column)
    return _plain_rows(lines, url_column) if header is None else table_rows(lines, header)


def _choose_url_column(sample: list[tuple[int, Row | str]], name: str, is_given: bool) -> str:
    """The column that has this name, or else the only one in which most cells are URLs."""
    cells = [cell for _, row in sample if not isinstance(row, str) for cell in row]
    if not cells or any(column == name for column, _ in cells):
        return name
    filled, urls = (
        Counter(column for column, value in cells if value),
        Counter(column for column, value in cells if is_url(value)),
    )
    candidates = [column for column in urls if urls[column] > filled[column] / 2]
    if len(candidates) == 1 and not is_given:
        return candidates[0]
    found = f"these have URLs: {', '.join(candidates)}" if candidates else "none has URLs"
    raise ListError([(sample[0][0], f"no column is named {name}, and {found}: name one with --url-column")])


def _priority(value: Any) -> Any:
    if not isinstance(value, str):
        return value or 0
    text = value.lower().replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", text):
        raise ValueError(
            f"the priority {value} may be thousands or a fraction: leave out the separator, or add a 0"
        )
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else text[:40] or 0


def _item(row: Row, url_column: str, line: int) -> Item:
    wanted = (url_column, *COLUMNS[1:])
    known = [
        (name, value.strip() if isinstance(value, str) else value) for name, value in row if name in wanted
    ]
    if len(fields := dict(known)) < len(known):
        raise ValueError("url, priority, path or sha256 is given twice")
    url = fields.pop(url_column, None) or ""
    if isinstance(url, str) and re.search(r"\s#", url := _without_comment(url)):
        raise ValueError(
            "write a # that is part of the URL as %23, or put a space after one that starts a comment"
        )
    return Item(
        url,
        priority=_priority(fields.get("priority")),
        path=fields.get("path"),
        sha256=fields.get("sha256") or None,
        line=line,
    )


def read_list(
    source: str | os.PathLike[str] | BinaryIO, *, url_column: str | None = None, encoding: str | None = None
) -> Iterator[Item]:
    """Read a list of URLs in plain text, CSV, TSV, JSON or JSON Lines. The format is detected.

    Plain text has one URL on each line. CSV and TSV have a header and a column of URLs, and may have
    `priority`, `path` and `sha256` columns. JSON has an array of URLs, or of objects with those fields, and
    JSON Lines has an object on each line. Blank lines and `#` comments are skipped.

    Args:
        source: The path of the list, or a file that is open in binary mode. It is read when iteration begins.
        url_column: The name of the column that has the URLs. By default it is `url`, or else the only column
            that holds URLs.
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
    name = (url_column or "url").strip().lower()
    rows = _rows(lines, name)
    sample = list(islice(rows, SAMPLE))
    column, problems = _choose_url_column(sample, name, is_given=url_column is not None), []
    for line, row in chain(sample, rows):
        try:
            if isinstance(row, str):
                raise ValueError(row)
            item = _item(row, column, line)
        except ValueError as error:
            problems.append((line, str(error)))
        else:
            yield item
    if problems:
        raise ListError(problems)
