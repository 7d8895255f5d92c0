"""The keys of requests: how a host's name is spelled, which key a URL has, and what is known of each host."""

import itertools
import math
import re
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from requests import PreparedRequest
from requests.exceptions import InvalidURL

from .. import clock
from ..keys import canonical, path_of
from ..policy import Retry

_PORTS = {"http": 80, "https": 443}
_HOSTLIKE = re.compile(r"(?:[a-z][a-z\d+.-]*:)?//|[^/]*[.\[]|[^/]*:\d+(?:/|$)|localhost(?:/|$)")
_WITH_PORT = re.compile(r"\[?(.*?)\]?:\d+")
MOST_HOSTS = 4096  # the most that any table of hosts remembers


class Origin(NamedTuple):
    """The scheme, host and port of a URL."""

    scheme: str
    host: str
    port: int | None

    @classmethod
    def of(cls, url: str) -> "Origin":
        parts = urlsplit(url)
        return cls(parts.scheme, _host(parts.hostname or ""), parts.port or _PORTS.get(parts.scheme))

    @property
    def with_port(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.with_port}"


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


class Hosts:
    """What one scheduler knows about the hosts that it sends to. It chooses each URL's key."""

    def __init__(self) -> None:
        self.retry: Retry | None = None  # the scheduler's setting
        self._limited: set[Hashable] = set()  # the names in the scheduler's `limits`
        self._paused: dict[Hashable, float] = {}  # for each paused `host:port`, when the pause ends
        # Each host that has answered, with the time at which it last accepted a redirected request.
        self._answered: dict[str, float] = {}
        self._clock = itertools.count(1)
        self._writes: dict[Hashable, int] = {}
        self._forgotten = 0  # the time on `_clock` at which `_writes` was last emptied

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
            self._forgotten = next(self._clock)
            self._writes = {}
        self._writes.update(dict.fromkeys(names, next(self._clock)))

    def last_write(self, *names: Hashable) -> int:
        """A number that changes whenever a write to one of these domains ends. Dedupe compares it."""
        return max(*(self._writes.get(name, 0) for name in names), self._forgotten)
