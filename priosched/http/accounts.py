"""Whose quota a request spends. Requests that send the same credentials are one account.

Only a hash of the credentials is kept. A service may also give an account several quotas, as GitHub does for
searches, and each of those counts as an account of its own.
"""

import hashlib
import re
from typing import Any
from urllib.parse import urlsplit

from requests import PreparedRequest, Response
from requests.auth import HTTPBasicAuth, HTTPDigestAuth

from ..throttle.retry import Account
from .domains import MOST_HOSTS
from .spec import RequestSpec

_CREDENTIAL_HEADERS = ("Authorization", "X-Api-Key", "Api-Key")
_NOT_KNOWN_YET = b"?"
# An auth that signs each request sends these beside the credentials.
_PER_REQUEST = re.compile(r"(nonce|signature|timestamp|date|sha256|hash)=[^,]*", re.IGNORECASE)
# The part of a path that decides which quota applies. GitHub Enterprise puts /api/v3 in front of it.
_SECTION = re.compile(r"(?:/api/v3)?(/search/code|/[^/]*)?")


def _digest(credentials: object) -> bytes:
    return hashlib.sha256(ascii(credentials).encode()).digest()


def _section(spec: RequestSpec) -> tuple[str, str]:
    match = _SECTION.match(urlsplit(spec.request.url or "").path)
    return spec.origin.host, match[0] if match else ""


class Accounts:
    """Finds the account of each request of one scheduler."""

    def __init__(self) -> None:
        self._quotas: dict[tuple[str, str], str] = {}  # the names of those other than the main one

    def of(self, spec: RequestSpec, authorized: PreparedRequest | None = None) -> Account:
        """What a user's auth sends is known only once it has been applied, which gives `authorized`."""
        auth: Any = spec.auth or spec.url_auth
        request = spec.request
        given = [request.headers.get(name) for name in _CREDENTIAL_HEADERS]
        if type(auth) in (HTTPBasicAuth, HTTPDigestAuth):
            digest = _digest(((auth.username, auth.password), given))
        elif not callable(auth):
            digest = _digest((auth, given)) if auth or any(given) else b""
        elif authorized is None:
            digest = _NOT_KNOWN_YET
        elif any(sent := [authorized.headers.get(name) for name in _CREDENTIAL_HEADERS]):
            digest = _digest([_PER_REQUEST.sub("", str(each)) for each in sent])
        else:
            added = [each for each in authorized.headers.items() if each[1] != request.headers.get(each[0])]
            old, new = (set(urlsplit(each.url or "").query.split("&")) for each in (request, authorized))
            parts = [*(f"{name}={value!r}" for name, value in added), *sorted(new - old)]
            digest = _digest(([_PER_REQUEST.sub("", part) for part in parts], given))
        return Account(digest, self._quotas.get(_section(spec), "") if self._quotas else "")

    def note_answer(self, spec: RequestSpec, response: Response) -> bool:
        """Learn which quota an answer is about, and return whether it has said."""
        if (name := response.headers.get("X-RateLimit-Resource", "core")) == "core":
            return False
        if len(self._quotas) > MOST_HOSTS:
            self._quotas = {}
        self._quotas[_section(spec)] = name
        return True
