"""Removing what may be a secret from text and errors, before they are logged, stored or shown.

A token can be anywhere in a URL but its host: in the login, in the query, or in the path, as a webhook's is.
So only the scheme and the host are kept. A header's value is removed where the text shows that it is one.
"""

import logging
import re
import traceback
from collections.abc import Iterator

_CREDENTIAL = r"authorization|cookie|api-?key|-key|-token|-secret"  # how the names of such headers end
# Each pattern's first group is kept, and the rest of its match is replaced.
_HEADER_VALUES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        # requests, http.client and h11 quote a value that they refuse, such as one that ends in a newline.
        r"""(header (?:value|name):? |header part )(?:b?['"]|\().*""",
        rf"""((?:{_CREDENTIAL})['"][:,] ?b?(['"]))(?:(?!\2).)*""",  # a dict or a list of headers
        rf"""((?:{_CREDENTIAL}): )(?!\.\.\.)[^'"\n]+""",
        r"""(\bBearer )(?!(?-i:[a-z]{1,14})(?![^\s.,])|\{)[^\s'"]+""",  # but not "Bearer token is missing"
    )
]
_LOGIN = r"""(?:[^\s/?#"<>]*@|[^\s/:@"<>\[]*:(?!\d+[/?#])(?:(?!://)[^\s"<>])*@)"""  # a password may have a /
_HOST = r"""[^\s/?#\\'"<>]*"""
# A URL with no scheme looks like a file's path. It is known by the words that requests and urllib3 put first.
_LEAD = (
    r"(?:\bwith url:|\bInvalid URL|\badapters were found for|\bunknown url type:|\bcontrol characters\."
    r"|\bFailed to parse:(?= [\w.-]+:)) "
)
# After these schemes, the path is the name of a file and cannot be a token. A login still has to go.
_NOT_STORAGE = r"(?:(?<!\bfile)(?<!\bs3)(?<!\bgs)(?<!\bhdfs)(?<!\bsqlite)|(?=://[^\s:@/]*:))"
_QUOTED_URL = re.compile(
    rf"""((?P<quote>['"])\w{{1,20}}{_NOT_STORAGE}://|{_LEAD}(?P<own_quote>['"])(?!\w+://)){_LOGIN}?({_HOST})"""
    r"""((?:(?!(?P=quote)|(?P=own_quote))(?:\\.|.))*)"""
)
_BARE_URL = re.compile(rf"""({_NOT_STORAGE}://|{_LEAD}(?![\w+]+://|['"])){_LOGIN}?({_HOST})([^\s"<>]*)""")
_WORD = re.compile(r'[^\s"<>]+')
_BARE_LOGIN = re.compile(r"\A([('`]*)[\w.%-]+:[^/@]+@(?=\w)")
_QUERY = re.compile(r"\?.|[&#][^&#=]+=")
_CLOSING = "'`)]}.,;:"
# An error that came through these may quote a URL or a header, and so a secret.
_SENSITIVE = ("requests.", "urllib3.", "http.", "urllib.", "priosched.http.")


def _host_only(start: str, host: str, rest: str) -> str:
    """Punctuation at the end belongs to the text around the URL, and stays."""
    hidden = rest.rstrip(_CLOSING)
    return f"{start}{host}{rest}" if len(hidden) <= 1 else f"{start}{host}/...{rest[len(hidden) :]}"


def _without_query(match: re.Match[str]) -> str:
    """Any other word that has a login or a query may be a URL too, or the end of one that has a space."""
    word = _BARE_LOGIN.sub(r"\1", match[0])
    bare = word.rstrip(_CLOSING)
    query = _QUERY.search(bare)
    if query is None or not any(sign in bare for sign in "/.="):
        return word
    return f"{bare[: query.start() + 1]}...{word[len(bare) :]}"


def redact(text: str) -> str:
    """Return the text with no header's value, and with each URL cut down to its scheme and host."""
    for pattern in _HEADER_VALUES:
        text = pattern.sub(r"\1...", text)
    text = text.replace(r":\/\/", "://")  # as JSON may spell it
    text = _QUOTED_URL.sub(lambda match: _host_only(*match.group(1, 4, 5)), text)
    text = _BARE_URL.sub(lambda match: _host_only(*match.groups()), text)
    return _WORD.sub(_without_query, text)


def shown(id_or_key: object) -> str:
    """Return an id or a key as a message may show it."""
    return redact(repr(id_or_key))


def _redact_record(record: logging.LogRecord) -> bool:
    if (safe := redact(message := record.getMessage())) != message:
        record.msg, record.args = safe, ()
    return True


# All of the package logs through this, so no message needs to be redacted where it is written.
logger = logging.getLogger("priosched")
logger.addFilter(_redact_record)


def _chain(error: BaseException) -> Iterator[BaseException]:
    seen, errors = set(), [error]
    while errors:
        error = errors.pop()
        if id(error) not in seen:
            seen.add(id(error))
            yield error
            errors += [link for link in (error.__cause__, error.__context__) if link is not None]
            errors += error.exceptions if isinstance(error, BaseExceptionGroup) else ()


def _is_sensitive(error: BaseException) -> bool:
    modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(f"{module}.".startswith(_SENSITIVE) for module in (type(error).__module__, *modules))


def _texts_of(error: BaseException) -> list[str] | None:
    """The text of each error in the chain, or None if nothing of them may be shown."""
    try:
        chain = list(_chain(error))
        is_sensitive = any(map(_is_sensitive, chain))
        return None if is_sensitive else ["".join(traceback.format_exception_only(each)) for each in chain]
    except Exception:  # an error's own `__getattr__` may raise anything, and would do so in the logger too
        return None


def log_error(message: str, error: BaseException) -> None:
    if (texts := _texts_of(error)) is None:
        logger.error("%s: %s (details left out, as they may hold a secret)", message, type(error).__name__)
    elif any(redact(text) != text for text in texts):  # the logger redacts a message, but not its `exc_info`
        stack = traceback.extract_tb(error.__traceback__)
        frames = [(each.filename, each.lineno or 0, each.name, "") for each in stack]
        logger.error("%s\n%s%s", message, "".join(traceback.format_list(frames)), texts[0].rstrip())
    else:
        logger.error("%s", message, exc_info=error)
