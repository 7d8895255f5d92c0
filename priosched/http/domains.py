"""The keys of requests: how a host's name is spelled, which key a URL has, and which account a request has.

An account is a hidden key inside the request's. Requests that send the same credentials are one account, and
only a hash of the credentials is kept. A service may also give an account several quotas, as GitHub does for
searches, and each of those counts as an account of its own.
"""

import hashlib
import math
import re
from collections.abc import Hashable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from requests import PreparedRequest
from requests.exceptions import InvalidURL

from .. import clock
from ..keys import canonical, path_of
from ..policy import Retry
from ..throttle.retry import Account

_PORTS = {"http": 80, "https": 443}
_HOSTLIKE = re.compile(r"(?:[a-z][a-z\d+.-]*:)?//|[^/]*[.\[]|[^/]*:\d+(?:/|$)|localhost(?:/|$)")
_WITH_PORT = re.compile(r"\[?(.*?)\]?:\d+")
MOST_HOSTS = 4096  # the most that any table of hosts remembers

_CREDENTIAL_HEADERS = ("Authorization", "X-Api-Key", "Api-Key")
_NOT_KNOWN_YET = b"?"
# An auth that signs each request sends these beside the credentials.
_PER_REQUEST = re.compile(r"(nonce|signature|timestamp|date|sha256|hash)=[^,]*", re.IGNORECASE)
# The part of a path that decides which quota applies. GitHub Enterprise puts /api/v3 in front of it.
_SECTION = re.compile(r"(?:/api/v3)?(/search/code|/[^/]*)?")


class Origin(NamedTuple):
    """The scheme, host and port of a URL."""

    scheme: str
    host: str
    port: int | None

    @staticmethod
    def of(url: str) -> "Origin":
        return _origin("/".join(url.split("/", 3)[:3]))  # without its path, a URL is probably in the cache

    @property
    def with_port(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.with_port}"


@lru_cache(MOST_HOSTS)
def _origin(url: str) -> Origin:
    parts = urlsplit(url)
    return Origin(parts.scheme, _host(parts.hostname or ""), parts.port or _PORTS.get(parts.scheme))


def _host(name: str) -> str:
    if not name.isascii():
        request = PreparedRequest()
        request.prepare_url(f"http://{name}", None)
        name = urlsplit(request.url or "").hostname or ""
    return name.rstrip(".")


def normalize(name: Hashable) -> Hashable:
    """Return the one spelling of a host, or of a host and port. Any other name is only put in lower case."""
    if isinstance(name, tuple) and name:
        return (normalize(name[0]), *name[1:])  # a scope stays as it is
    if not isinstance(name, str):
        return name
    text = name.strip().lower()
    if not _HOSTLIKE.match(text):
        return text.rstrip("/")
    try:
        parts = urlsplit(text if "//" in text.rstrip("/") else f"//{text}")
        origin = Origin("", _host(parts.hostname or ""), parts.port)
    except (ValueError, InvalidURL):
        return text
    if parts.path.strip("/") or parts.query:
        raise ValueError(
            f"a domain is a host, with no path: name {origin.host!r}, or use domain= with a plain name"
        )
    return origin.host if origin.port is None else origin.with_port


def refuse_wildcard(name: Hashable) -> None:
    host = path_of(name)[-1]
    if isinstance(host, str) and "*" in host:
        raise ValueError(
            f"{host!r} matches no host, since names have no wildcards: to give several hosts one limit, "
            "send their requests with the same domain=, and name that"
        )


def with_scope(domain: Hashable, scope: Hashable) -> Hashable:
    if scope is None:
        return domain
    return (*domain, scope) if isinstance(domain, tuple) else (domain, scope)


def normalize_limits(limits: Any) -> Any:
    if not isinstance(limits, Mapping):
        return limits  # the scheduler will refuse it
    result: dict[Hashable, Any] = {}
    for name, limit in limits.items():
        refuse_wildcard(name)
        if result.setdefault(normalize(name), limit) != limit:
            raise ValueError(f"limits names {normalize(name)!r} twice, with different values")
    return result


def _digest(credentials: object) -> bytes:
    return hashlib.sha256(ascii(credentials).encode()).digest()


def credentials_of(request: PreparedRequest, login: object) -> bytes:
    """A hash of a request's credentials, as far as they are known before its auth has run."""
    if callable(login):
        return _NOT_KNOWN_YET
    given = [request.headers.get(name) for name in _CREDENTIAL_HEADERS]
    return _digest((login, given)) if login or any(given) else b""


def credentials_from_auth(request: PreparedRequest, authorized: PreparedRequest) -> bytes:
    """A hash of the credentials that a user's auth sends. It has turned `request` into `authorized`."""
    parts = [str(authorized.headers.get(name, "")) for name in _CREDENTIAL_HEADERS]
    if not any(parts):  # then whatever it has added counts
        added = [each for each in authorized.headers.items() if each[1] != request.headers.get(each[0])]
        old, new = (set(urlsplit(each.url or "").query.split("&")) for each in (request, authorized))
        parts = [*(f"{name}={value!r}" for name, value in added), *sorted(new - old)]
    return _digest([_PER_REQUEST.sub("", part) for part in parts])


def _section(url: str) -> tuple[str | None, str]:
    parts = urlsplit(url)
    match = _SECTION.match(parts.path)
    return parts.hostname, match[0] if match else ""


class Hosts:
    """What one scheduler knows about the hosts that it sends to. It chooses each URL's key."""

    def __init__(self) -> None:
        self.retry: Retry | None = None  # the scheduler's setting
        self._limited: set[Hashable] = set()  # the names in the scheduler's `limits`
        self._paused: dict[Hashable, float] = {}  # for each paused `host:port`, when the pause ends
        # Each host that has answered, with the time at which it last accepted a redirected request.
        self._answered: dict[str, float] = {}
        self._quotas: dict[Hashable, str] = {}  # for a `_section`, the name of its quota if not the main one
        self._writes: dict[Hashable, object] = {}  # for each domain, an object that stands for its last write
        self._forgotten_write = object()  # for the domains that are not in `_writes`

    def note_limits(self, changes: Mapping[Hashable, object]) -> None:
        """Take note of a change to the scheduler's `limits`, in which None removes a name.

        A limit for `("host:port", scope)` is refused if it would take its requests out of their host's limit.
        """
        named = {name for name, limits in changes.items() if limits is not None}

        def is_limited(name: Hashable) -> bool:
            return name in named or name in self._limited

        for name in named:
            outer = path_of(name)[-1]
            match = isinstance(outer, str) and _WITH_PORT.fullmatch(outer)
            if match and is_limited(match[1]) and not is_limited(outer):
                raise ValueError(
                    f"limits names {name!r} with a port and {match[1]!r} without: give both the same host"
                )
        self._limited |= named
        self._limited -= changes.keys() - named

    def key(self, origin: Origin, scope: Hashable, past_pause: bool) -> Hashable:
        """The key begins with `host:port` if that has limits of its own, and otherwise with the host.

        A request to a paused port first waits under `host:port`, and then, with `past_pause`, under the host.
        """
        key = with_scope(port := origin.with_port, scope)
        for name in (port, key):
            if name in self._limited or (not past_pause and self._paused.get(name, 0) > clock.now()):
                return key
        return with_scope(origin.host, scope)

    def pause(self, name: Hashable, seconds: float | None) -> None:
        if isinstance(host := path_of(name)[-1], str) and ":" in host:
            until = clock.now() + (math.inf if seconds is None else seconds)
            self._paused[canonical(name)] = max(until, self._paused.get(canonical(name), 0))

    def resume(self, name: Hashable) -> None:
        self._paused.pop(canonical(name), None)

    def account(self, credentials: bytes, url: str) -> Account:
        return Account(credentials, self._quotas.get(_section(url), "") if self._quotas else "")

    def note_quota(self, url: str, name: str) -> None:
        if len(self._quotas) > MOST_HOSTS:
            self._quotas = {}
        self._quotas[_section(url)] = name

    def note_answer(self, host: str) -> None:
        if len(self._answered) > MOST_HOSTS:
            self._answered = {}
        self._answered.setdefault(host, -math.inf)

    def has_answered(self, host: str) -> bool:
        """If it has, its name exists, and a failure to resolve it is an outage and not a mistake."""
        return host in self._answered

    def note_accepted_link(self, host: str) -> None:
        self._answered[host] = clock.now()

    def has_accepted_link(self, host: str, since: float) -> bool:
        return self._answered.get(host, -math.inf) > since

    def note_write(self, *names: Hashable) -> None:
        if len(self._writes) > MOST_HOSTS:
            self._forgotten_write, self._writes = object(), {}
        self._writes.update(dict.fromkeys(names, object()))

    def last_write(self, name: Hashable) -> object:
        """A value that changes whenever a write to this domain ends. Dedupe compares it."""
        return self._writes.get(name, self._forgotten_write)
