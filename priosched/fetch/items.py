"""Checks the rows of a URL list, merges repeated URLs, and gives each URL its own file path."""

import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes, urldefrag

from requests import PreparedRequest
from urllib3.util import parse_url

from .. import checks
from ..http.domains import Origin
from ..http.signatures import without_signature
from ..jobs import priority_number
from . import names

MOST_PROBLEMS = 100_000  # a list with more unusable rows is refused, and is not read to its end
_MOST_SHOWN = 20
_LONGEST_URL = 32_768
_URL = re.compile(r"((?ai:https?)://[^/\\?#]*)([^?#]*)\??([^#]*)")  # its start, its path and its query
_STRAY_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")
_ESCAPE = re.compile(r"%[0-9A-Fa-f]{2}")
_TO_QUOTE = re.compile(r"[^A-Za-z0-9!$&'()*+,./:;=?@_~-](?:(?<=%)..)?")  # an escape, or what needs one
_SHA256 = re.compile(r"(sha256:)?[0-9a-f]{64}", re.IGNORECASE)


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
        if len(self.problems) > MOST_PROBLEMS:
            lines.append(f"and more: a list with over {MOST_PROBLEMS:,} such rows is refused")
        elif len(self.problems) > _MOST_SHOWN:
            lines.append(f"and {len(self.problems) - _MOST_SHOWN:,} more")
        return "\n".join(lines)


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
    unsigned_url: str  # it identifies the file, also when the link has been signed again
    origin: Origin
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


def normal_url(url: str) -> tuple[str, Origin]:
    """Check a URL, and return it as requests would send it, without its fragment or a default port.

    File names and job ids have a hash of this form, so it must never change. Errors never quote the URL, as
    it may contain a password.
    """
    if not isinstance(url, str):
        raise checks.wrong_type("a URL", "text", url)
    if not (match := _URL.match(url)):
        raise ValueError("a URL must begin with http:// or https://" if url else "the URL is missing")
    if len(url) > _LONGEST_URL:
        raise ValueError(f"the URL is longer than {_LONGEST_URL:,} characters")
    if not url.isprintable():
        raise ValueError("the URL has a control character or an invisible one")
    (start, origin), path, query = _normal_start(match[1]), match[2], match[3]
    if "/." in path:
        path = parse_url(url).path or ""  # this resolves the segments . and ..
    normal = f"{start}{_quoted(path).removeprefix('/')}{'?' if query else ''}{_quoted(query)}"
    # `urldefrag` also drops a lone ; at the end of the path.
    return urldefrag(f"{normal}#").url if url[match.end() + 1 :] else normal, origin


@lru_cache(names.MOST_CACHED)
def _normal_start(start: str) -> tuple[str, Origin]:
    """Return the normal form of a URL's scheme, user, host and port, with the slash that follows them."""
    request = PreparedRequest()
    try:
        request.prepare_url(start, None)
        origin = Origin.of(url := request.url or "")
    except ValueError:
        raise ValueError("the URL's host or port is not valid") from None
    return url.replace(":80/" if origin.scheme == "http" else ":443/", "/"), origin


def _quoted(part: str) -> str:
    """Spell a path or a query as requests does. If one % in it begins no escape, then none does."""
    if _STRAY_PERCENT.search(part):
        part = _ESCAPE.sub(lambda match: match[0].upper(), part).replace("%", "%25")
    return _TO_QUOTE.sub(lambda match: _quoted_character(match[0]), part)


@lru_cache(names.MOST_CACHED)
def _quoted_character(text: str) -> str:
    return quote(unquote_to_bytes(text), safe="")


def resolve(items: Iterable[Item | str], layout: str = "hash") -> tuple[list[Wanted], list[Unusable]]:
    """Check the items. Returns one `Wanted` for each distinct file, and the rows that cannot be used.

    If iterating over `items` raises a `ListError`, as `read_list` may at its end, its rows count too.

    Raises:
        ListError: None of the rows can be used, or over `MOST_PROBLEMS` cannot.
    """
    wanted: dict[str, Wanted] = {}  # by the URL without its signature
    unusable = []
    try:
        for number, entry in enumerate(items, 1):
            item, each = entry if isinstance(entry, Item) else Item(entry), None
            try:
                each = _checked(item, item.line or number)
                if (first := wanted.setdefault(each.unsigned_url, each)) is not each:
                    _merge(first, each)
            except (TypeError, ValueError) as error:
                url = item.url if isinstance(item.url, str) else ""
                unusable.append(Unusable(item.line or number, str(error), url, each))
                if len(unusable) > MOST_PROBLEMS:
                    break
    except ListError as error:
        unusable += [Unusable(*problem) for problem in error.problems]
    for url, each in wanted.items():
        if not each.path:
            each.path, each.has_own_path = names.LAYOUTS[layout](url), False
    for each, cause in list(_path_problems(wanted.values())):
        if wanted.pop(each.unsigned_url, None) is not None:
            unusable.append(Unusable(each.line, cause, each.url, each))
    if len(unusable) > MOST_PROBLEMS or (unusable and not wanted):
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


def _checked(item: Item, line: int) -> Wanted:
    (url, origin), priority = normal_url(item.url), priority_number("priority", item.priority)
    path, sha256 = item.path, item.sha256
    if path is not None and not isinstance(path, (str, os.PathLike)):
        raise checks.wrong_type("the path", "text", path)
    path = names.checked(os.fspath(path)) if path else ""
    if sha256 is not None and not (isinstance(sha256, str) and _SHA256.fullmatch(sha256)):
        raise ValueError("sha256 must be 64 hexadecimal digits")
    return Wanted(url, without_signature(url), origin, priority, path, line, sha256 and sha256[-64:].lower())


def _merge(first: Wanted, new: Wanted) -> None:
    """A repeated URL keeps its highest priority, and the signature of its last row."""
    for field, own, other in (("path", new.path, first.path), ("sha256", new.sha256, first.sha256)):
        if own and other and own != other:
            raise ValueError(f"line {first.line} has the same URL with another {field}: keep one")
    first.url, first.priority = new.url, max(first.priority, new.priority)
    first.path, first.sha256 = first.path or new.path, first.sha256 or new.sha256
