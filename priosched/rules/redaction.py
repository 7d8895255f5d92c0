"""Removing what may be a secret from the URLs in an error's text, before that text is stored or shown."""

import re

_QUOTED_QUERY = re.compile(r"""(['"])([^'"\s?]*\?)[^'"\n]*\1""")  # within quotes, a query may have spaces
_WORD = re.compile(r'[^\s"<>]+')
_LOGIN = re.compile(r"\A(?:[^/?#]*|[^/:@]*:(?!\d+[/?#]).*)@")  # a password may have a / or a ? in it
_BARE_LOGIN = re.compile(r"\A([('`]*)[\w.%-]+:[^/@]+@(?=\w)")  # of a URL that lacks its scheme
_QUERY = re.compile(r"\?.|[&#][^&#=]+=")
_CLOSING = "'`)]}.,;:"


def _redact_quoted(match: re.Match[str]) -> str:
    quote, start = match.groups()
    return f"{quote}{start}...{quote}" if "/" in start else match[0]


def _redact_word(match: re.Match[str]) -> str:
    before, *after_schemes = match[0].split("://")
    word = "://".join([_BARE_LOGIN.sub(r"\1", before), *(_LOGIN.sub("", part) for part in after_schemes)])
    bare = word.rstrip(_CLOSING)
    query = _QUERY.search(bare)
    if query is None or not any(sign in bare for sign in "/.="):
        return word
    return f"{bare[: query.start() + 1]}...{word[len(bare) :]}"


def redact(text: str) -> str:
    """The text without the user, password and query of any URL in it. A path alone counts as a URL."""
    # As in JSON.
    return _WORD.sub(_redact_word, _QUOTED_QUERY.sub(_redact_quoted, text.replace(r":\/\/", "://")))
