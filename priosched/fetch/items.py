"""Checks the rows of a URL list, merges repeated URLs, and gives each URL its own file path."""

import os
import re
import sys
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from urllib.parse import urldefrag, urlsplit

from requests import PreparedRequest

from .. import checks
from ..batch.values import priority_number
from . import names

_MOST_SHOWN = 20
_LONGEST_URL = 32_768


class ListError(ValueError):
    """A list of URLs has invalid rows.

    Args:
        problems: A `(line, cause)` pair for each problem. They are kept as `problems`, sorted by line.
    """

    def __init__(self, problems: list[tuple[int, str]]) -> None:
        super().__init__(sorted(problems))
        self.problems: list[tuple[int, str]] = self.args[0]

    def __str__(self) -> str:
        lines = [f"line {line}: {cause}" for line, cause in self.problems[:_MOST_SHOWN]]
        more = len(self.problems) - _MOST_SHOWN
        return "\n".join([*lines, f"and {more:,} more"] if more > 0 else lines)


@dataclass(frozen=True, slots=True)
class Item:
    """One URL to fetch, with its options.

    Args:
        url: An http:// or https:// URL.
        priority: A number, where larger is more urgent, or "critical", "high", "normal" or "low".
        path: Where to save the file, relative to the output folder. By default, the path is made from the
            URL, in the form `host/name-hash.ext`.
        line: The line number to show in error messages. By default, it is the item's position in the list.
    """

    url: str
    _: KW_ONLY
    priority: float | str = 0
    path: str | None = None
    line: int | None = None


@dataclass(slots=True)
class Wanted:
    """One file to download: a normalized URL, with the priority and path merged from all its rows."""

    url: str
    priority: float
    path: str
    line: int


def _normal_url(url: str) -> str:
    """Check a URL and return its normal form. Errors never quote the URL, as it may contain a password."""
    if not isinstance(url, str):
        raise checks.wrong_type("a URL", "text", url)
    if not url.lower().startswith(("http://", "https://")):
        raise ValueError("a URL must begin with http:// or https://" if url else "the URL is missing")
    if len(url) > _LONGEST_URL:
        raise ValueError(f"the URL is longer than {_LONGEST_URL:,} characters")
    if not url.isprintable():
        raise ValueError("the URL has a control character or an invisible one")
    request = PreparedRequest()
    try:
        request.prepare_url(url, None)
        urlsplit(request.url or "")
    except ValueError:
        raise ValueError("the URL's host or port is not valid") from None
    return re.sub(r"^(http://[^/]*):80/|^(https://[^/]*):443/", r"\1\2/", urldefrag(request.url or "").url)


def resolve(items: Iterable[Item | str]) -> list[Wanted]:
    """Check the items, and return one `Wanted` for each distinct URL.

    Raises:
        ListError: Some items are invalid, or their paths conflict. If iterating over `items` raises a
            `ListError`, as `read_list` does after its last row, those problems are included too.
    """
    wanted: dict[str, Wanted] = {}
    problems = []
    try:
        for number, entry in enumerate(items, 1):
            item = entry if isinstance(entry, Item) else Item(entry)
            try:
                _add(wanted, item, item.line or number)
            except (TypeError, ValueError) as error:
                problems.append((item.line or number, str(error)))
    except ListError as error:
        problems += error.problems
    files: dict[str, int] = {}
    for each in wanted.values():
        each.path = each.path or names.name_for(each.url)
        if not each.path.isascii() and sys.getfilesystemencoding() == "ascii":
            problems.append((each.line, "this locale cannot spell the file's name: set PYTHONUTF8=1"))
        if (other := files.get(folded := names.folded(each.path))) is not None:
            problems.append((each.line, f"line {other} has the same path, or one that differs only in case"))
        files.setdefault(folded, each.line)
    for folder, line in files.items():
        while folder := folder.rpartition("/")[0]:
            if folder in files:
                problems.append((line, f"a folder in its path is the file of line {files[folder]}"))
    if problems:
        raise ListError(problems)
    return list(wanted.values())


def _add(wanted: dict[str, Wanted], item: Item, line: int) -> None:
    """Check one item and add it to `wanted`. A repeated URL keeps the highest of its priorities."""
    url, priority = _normal_url(item.url), priority_number("priority", item.priority)
    if not isinstance(item.path, (str, os.PathLike, type(None))):
        raise checks.wrong_type("the path", "text", item.path)
    path = names.checked(os.fspath(item.path)) if item.path else ""
    first = wanted.setdefault(url, Wanted(url, priority, path, line))
    if path and first.path and path != first.path:
        raise ValueError(f"line {first.line} has the same URL with another path: keep one")
    first.priority, first.path = max(first.priority, priority), first.path or path
