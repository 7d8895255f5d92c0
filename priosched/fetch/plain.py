"""Lists with one URL on each line, and telling them from tables that have no header.

A URL may have commas and spaces in it, so a line with a second cell would pass for a URL. It would then be
requested whole. Such a list is refused, with the header that would settle what it is.
"""

import re
from collections.abc import Iterable

from ..priorities import TIERS
from .items import ListError
from .tables import Rows, is_url

_NAME_AFTER_COMMA = re.compile(r"\.[a-z]\w{0,4}[,;|][^=]*\Z", re.IGNORECASE)
ENDS_LIKE_A_FILE = re.compile(r"\.[a-z0-9]?[a-z]\w{0,3}\Z", re.IGNORECASE)
_MORE_THAN_A_URL = (
    "there seems to be more than a URL on the line: separate the cells with commas or tabs, and add a header "
    'such as "url,path" or "url,priority". If it is all URL, add the header "url"'
)
_URL_IS_NOT_FIRST = (
    "the URLs are not at the start of their lines: separate the cells with commas or tabs, and add a header "
    'that names the columns, such as "folder,url"'
)


def without_comment(url: str) -> str:
    """What looks like the end of a file's name, as in "Track #1.mp3", is not taken for a comment."""
    before, *comment = re.split(r"\s#", url, maxsplit=1)
    is_a_name = comment and comment[0][:1].strip() and re.search(r"\.\w{1,5}$", comment[0].rstrip())
    return (url if is_a_name else before).strip()


def _has_second_cell(line: str) -> bool:
    """Whether more follows what is clearly a whole URL."""
    if "\t" in line or '","' in line:
        return True
    url, _, rest = line.partition(" ")
    if not (rest and is_url(url)):
        return False
    is_named = "?" in url and ENDS_LIKE_A_FILE.search(rest)
    return bool(is_url(rest) or is_named or ENDS_LIKE_A_FILE.search(url.partition("?")[0]))


def _may_have_second_cell(line: str) -> bool:
    """One such line is taken for a URL. If all lines are like it, the list is probably a table."""
    url, comma, tail = line.rpartition(",")
    tail = tail.strip().lower()
    is_priority = tail in TIERS or tail.removeprefix("-").isdecimal()
    return bool(comma and "?" not in url and is_priority) or bool(_NAME_AFTER_COMMA.search(line[-1000:]))


def _check_is_plain(first_line: int, lines: list[str]) -> None:
    half = len(lines) / 2
    if sum(not is_url(line) and bool(re.search(r"[\s,;|]\"?https?://", line, re.I)) for line in lines) > half:
        raise ListError([(first_line, _URL_IS_NOT_FIRST)])
    have_spaces = len(lines) > 1 and all(is_url(line) and " " in line for line in lines)
    if sum(map(_has_second_cell, lines)) > half or have_spaces or all(map(_may_have_second_cell, lines)):
        raise ListError([(first_line, _MORE_THAN_A_URL)])


def plain_rows(lines: Iterable[tuple[int, str]], url_column: str) -> Rows:
    """`lines` has each line's number and its text."""
    urls = {number: without_comment(line) for number, line in lines}
    if urls:
        _check_is_plain(next(iter(urls)), list(urls.values()))
    for number, url in urls.items():
        if _has_second_cell(url):
            yield number, _MORE_THAN_A_URL
        else:
            yield number, [(url_column, url[1:-1] if url[0] == url[-1] == '"' else url)]
