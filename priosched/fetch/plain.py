"""Lists with one URL on each line, and telling them from tables that have no header.

A URL may have commas and spaces in it, so a line with a second cell would pass for a URL. It would then be
requested whole. Such a list is refused, with the header that would settle what it is.
"""

import re
from collections.abc import Iterable

from ..priorities import TIERS
from .items import ListError
from .names import DATA_NAME
from .tables import Rows, is_url

_MORE_THAN_A_URL = (
    "there seems to be more than a URL on the line: separate the cells with commas or tabs, and add a header "
    'line such as "url,path" or "url,priority". If it is all URL, make the first line "url"'
)
_URL_IS_NOT_FIRST = (
    "the URLs are not at the start of their lines: separate the cells with commas or tabs, and add a header "
    'line that names the columns, such as "folder,url"'
)


def without_comment(url: str) -> str:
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
    return (
        len(cells) == 1 and "=" not in cells[0] and not is_url(cells[0]) and bool(DATA_NAME.search(cells[0]))
    )


def _check_is_plain(first_line: int, lines: list[str]) -> None:
    half = len(lines) / 2
    if sum(not is_url(line) and bool(re.search(r'[\s,;|]"?https?://', line, re.I)) for line in lines) > half:
        raise ListError([(first_line, _URL_IS_NOT_FIRST)])
    all_have_spaces = len(lines) > 1 and all(is_url(line) and " " in line for line in lines)
    if sum(map(_has_second_cell, lines)) > half or all_have_spaces or all(map(_ends_in_a_cell, lines)):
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
