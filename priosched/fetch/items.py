"""Checks the rows of a URL list, merges repeated URLs, and gives each URL its own file path."""

import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple
from urllib.parse import urldefrag, urlsplit

from requests import PreparedRequest

from .. import checks
from ..http.signatures import without_signature
from ..jobs import priority_number
from . import names

_MOST_SHOWN = 20
_LONGEST_URL = 32_768


class ListError(ValueError):
    """A list of URLs cannot be read, or has rows that cannot be used.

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


def unreadable(line: int, cause: str) -> ListError:
    """Build the error for a list that cannot be read at all. The caller raises it."""
    return ListError([(line, cause)])


@dataclass(frozen=True, slots=True)
class Item:
    """One URL to fetch, with its options.

    Args:
        url: An http:// or https:// URL.
        priority: A number, where larger is more urgent, or "critical", "high", "normal" or "low".
        path: Where to save the file, relative to the output folder. By default, the path is made from the
            URL by the `layout` of `fetch`.
        sha256: The file's SHA-256 digest, in hexadecimal. A file that does not match fails, and is not kept.
        line: The line number to show in error messages. By default, it is the item's position in the list.
    """

    url: str
    _: KW_ONLY
    priority: float | str = 0
    path: str | None = None
    sha256: str | None = None
    line: int | None = None


@dataclass(slots=True)
class Wanted:
    """One file to download: a normalized URL, with the priority and path merged from all its rows."""

    url: str
    priority: float
    path: str
    line: int
    sha256: str | None = None
    has_own_path: bool = True  # false if the layout has made its path


class Unusable(NamedTuple):
    """A row that is skipped."""

    line: int
    cause: str
    url: str = ""  # if it is known
    wanted: Wanted | None = None  # if its cells are all valid, and it could be fetched from another list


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


def resolve(items: Iterable[Item | str], layout: str = "hash") -> tuple[list[Wanted], list[Unusable]]:
    """Check the items. Returns one `Wanted` for each distinct file, and the rows that cannot be used.

    If iterating over `items` raises a `ListError`, as `read_list` may at its end, its rows count too.

    Raises:
        ListError: There are rows, and none can be used.
    """
    wanted: dict[str, Wanted] = {}  # by the URL without its signature
    unusable = []
    try:
        for number, entry in enumerate(items, 1):
            item, each = entry if isinstance(entry, Item) else Item(entry), None
            try:
                _merge(wanted, each := _checked(item, item.line or number))
            except (TypeError, ValueError) as error:
                url = item.url if isinstance(item.url, str) else ""
                unusable.append(Unusable(item.line or number, str(error), url, each))
    except ListError as error:
        unusable += [Unusable(*problem) for problem in error.problems]
    for url, each in wanted.items():
        if not each.path:
            each.path, each.has_own_path = names.LAYOUTS[layout](url), False
    for each, cause in list(_path_problems(wanted.values())):
        if wanted.pop(without_signature(each.url), None) is not None:
            unusable.append(Unusable(each.line, cause, each.url, each))
    if unusable and not wanted:
        raise ListError([row[:2] for row in unusable])
    return list(wanted.values()), sorted(unusable, key=lambda row: row.line)


def _path_problems(every: Collection[Wanted]) -> Iterator[tuple[Wanted, str]]:
    files: dict[str, Wanted] = {}
    for each in every:
        if not each.path.isascii() and sys.getfilesystemencoding() == "ascii":
            yield each, "this locale cannot spell the file's name: set PYTHONUTF8=1"
        if len(each.path) > names.LONGEST_PATH:
            yield each, "the path is too long"
        elif (first := files.setdefault(names.folded(each.path), each)) is not each:
            for one, other in ((each, first), (first, each)):
                advice = "" if one.has_own_path else ": the hash layout would keep them apart"
                yield one, f"line {other.line} has the same path, or one that differs only in case{advice}"
    for folder, each in files.items():
        while folder := folder.rpartition("/")[0]:
            if folder in files:
                yield files[folder], f"its path is a folder in the path of line {each.line}"


def _checked_sha256(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"(sha256:)?[0-9a-f]{64}", value.lower()):
        raise ValueError("sha256 must be 64 hexadecimal digits")
    return value[-64:].lower()


def _checked(item: Item, line: int) -> Wanted:
    url, priority = _normal_url(item.url), priority_number("priority", item.priority)
    if not isinstance(item.path, (str, os.PathLike, type(None))):
        raise checks.wrong_type("the path", "text", item.path)
    path = names.checked(os.fspath(item.path)) if item.path else ""
    return Wanted(url, priority, path, line, None if item.sha256 is None else _checked_sha256(item.sha256))


def _merge(wanted: dict[str, Wanted], new: Wanted) -> None:
    """Add a row to `wanted`. A repeated URL keeps its highest priority, and the signature of its last row."""
    first = wanted.setdefault(without_signature(new.url), new)
    for field, own, other in (("path", new.path, first.path), ("sha256", new.sha256, first.sha256)):
        if own and other and own != other:
            raise ValueError(f"line {first.line} has the same URL with another {field}: keep one")
    first.url, first.priority = new.url, max(first.priority, new.priority)
    first.path, first.sha256 = first.path or new.path, first.sha256 or new.sha256
