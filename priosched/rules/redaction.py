"""Removing what may be a secret from the URLs in an error's text, before that text is stored or shown."""

import re

_WORD = re.compile(r"[^\s\"<>]+")
_LOGIN = re.compile(r"\A(?:[^/?#]*|[^/:@]*:(?!\d+[/?#]).*)@")  # a password may have a / or a ? in it
_QUERY = re.compile(r"\?.|[&#][^&#=]+=")
_CLOSING = "'`)]}.,;:"


def _redact_word(match: re.Match[str]) -> str:
    before, *after_schemes = match[0].split("://")
    word = "://".join([before, *(_LOGIN.sub("", part) for part in after_schemes)])
    bare = word.rstrip(_CLOSING)
    query = _QUERY.search(bare)
    if query is None or not ("/" in bare or "=" in bare[query.start() :]):
        return word
    return f"{bare[: query.start() + 1]}...{word[len(bare) :]}"


def redact(text: str) -> str:
    """The text without the user, password and query of any URL in it. A path alone counts as a URL."""
    return _WORD.sub(_redact_word, text)
