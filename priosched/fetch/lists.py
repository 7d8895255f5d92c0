"""Lists as people save them: plain text, CSV, TSV or JSON Lines."""

import csv
import json
import locale
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import charset_normalizer

from ..batch.values import TIERS
from .items import Item, ListError

_COLUMNS = ("url", "priority", "path")
_DELIMITERS = ",;\t|"
_MOST_TITLES = 30
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)(e[+-]?\d+)?|[+-]?inf")
# On a line with no header: a space, or a delimiter before a tier, a second URL or (outside a query) a number.
_HAS_CELLS = re.compile(
    rf"""\s|"|[,;|](({"|".join(TIERS)})([,;|]|$)|$)|^[^?]*[,;|]([+-]?[\d.]+([,;|]|$)|https?://|[,;|])""", re.I
)

Fields = dict[str, Any]
Rows = Iterator[tuple[int, Fields | str]]  # each line's fields, or what is wrong with it


def _text(data: bytes) -> str:
    # The order decides, and not the library's ranking, which takes URLs for noise and misreads UTF-8.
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


def _plain_rows(lines: list[str]) -> Rows:
    for number, line in enumerate(lines, 1):
        if not _is_skipped(line):
            url = re.split(r"\s#", line)[0].strip()
            url = url[1:-1] if url[0] == url[-1] == '"' else url
            if "://" in url and _HAS_CELLS.search(url):
                yield (
                    number,
                    'more than a URL? Add a header line such as "url,priority", or "url" if it is all URL',
                )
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
    """The header's line, its delimiter and its names, if a line above the first URL has a `url` cell."""
    for number, line in islice(((n, line) for n, line in enumerate(lines, 1) if line.strip()), _MOST_TITLES):
        if line.lstrip(' \t"').lower().startswith(("http://", "https://")):
            break
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            names = [name.strip().strip('"').strip().lower() for name in line.split(delimiter)]
            if "url" in names and not _is_skipped(line):
                return (
                    number,
                    delimiter,
                    next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True)),
                )
    return None


def _table_rows(lines: list[str], start: int, delimiter: str, names: list[str]) -> Rows:
    first_is_url = names[0].strip().lower() == "url"  # else a row may begin with a label such as "#12"
    source = (
        "\n"
        if _is_skipped(line) and (first_is_url or "://" not in line.partition(delimiter)[2])
        else f"{line}\n"
        for line in islice(lines, start, None)
    )
    reader = csv.reader(source, delimiter=delimiter if len(names) > 1 else "\t", skipinitialspace=True)
    number = start + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                yield (
                    number,
                    "it has more cells than the header: put quotes around a cell that has a "
                    + repr(delimiter),
                )
            elif any("\n" in cell and "://" in cell.partition("\n")[2] for cell in cells):
                yield number, "a quote is not closed on this line, and takes in the rows below"
            elif "".join(cells).strip() and cells != names:
                yield number, _fields(names, cells)
            number = start + reader.line_num + 1
    except csv.Error as error:
        yield number, f"this is not CSV: {error}"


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
    """The rows of a list in a path or a binary file. At its end, it raises `ListError` if any was bad."""
    data = Path(source).read_bytes() if isinstance(source, (str, os.PathLike)) else source.read()
    lines = re.split(r"\r*\n|\r", _text(data))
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
