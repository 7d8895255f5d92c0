"""The keys of requests: how a host's name is spelled, which key a URL has, and when each was written to."""

import itertools
import math
import re
from collections.abc import Collection, Container, Hashable, Iterable, Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from requests import PreparedRequest
from requests.exceptions import InvalidURL

from .. import clock
from ..keys import canonical, path_of

_PORTS = {"http": 80, "https": 443}
_HOSTLIKE = re.compile(r"(?:[a-z][a-z\d+.-]*:)?//|[^/]*[.\[]|[^/]*:\d+(?:/|$)|localhost(?:/|$)")
_MOST_HOSTS = 4096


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


def check_scoped_ports(names: Iterable[Hashable], limited: Container[Hashable]) -> None:
    """Refuse a limit for `("host:port", scope)` that would take its requests out of their host's limit."""
    for name in names:
        outer = path_of(name)[-1]
        if (
            isinstance(outer, str)
            and outer not in limited
            and (match := re.fullmatch(r"\[?(.*?)\]?:\d+", outer))
            and match[1] in limited
        ):
            raise ValueError(
                f"limits names {name!r} with a port and {match[1]!r} without: give both the same host"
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


class Domains:
    """Chooses each URL's key, and remembers writes, so that dedupe serves no answer from before one."""

    def __init__(self, limited: Collection[Hashable] = ()) -> None:
        self.limited = limited  # the names in the scheduler's `limits`
        self._answered: set[str] = set()
        self._paused: dict[Hashable, float] = {}  # for each paused `host:port`, when the pause ends
        self._clock = itertools.count(1)
        self._writes: dict[Hashable, int] = {}
        self._forgotten = 0  # the time on `_clock` at which `_writes` was last emptied

    def key(self, origin: Origin, scope: Hashable, past_pause: bool) -> Hashable:
        """The key begins with `host:port` if that has limits of its own, and otherwise with the host.

        A request to a paused port first waits under `host:port`, and then, with `past_pause`, under the host.
        """
        key = with_scope(origin.with_port, scope)
        for name in (origin.with_port, key):
            if name in self.limited or (not past_pause and self._paused.get(name, 0) > clock.now()):
                return key
        return with_scope(origin.host, scope)

    def pause(self, name: Hashable, seconds: float | None) -> None:
        if isinstance(host := path_of(name)[-1], str) and ":" in host:
            until = clock.now() + (math.inf if seconds is None else seconds)
            self._paused[canonical(name)] = max(until, self._paused.get(canonical(name), 0))

    def resume(self, name: Hashable) -> None:
        self._paused.pop(canonical(name), None)

    def note_answer(self, host: str) -> None:
        if len(self._answered) > _MOST_HOSTS:
            self._answered = set()
        self._answered.add(host)

    def has_answered(self, host: str) -> bool:
        """If it has, its name exists, and a failure to resolve it is an outage and not a mistake."""
        return host in self._answered

    def note_write(self, *names: Hashable) -> None:
        if len(self._writes) > _MOST_HOSTS:
            self._forgotten = next(self._clock)
            self._writes = {}
        self._writes.update(dict.fromkeys(names, next(self._clock)))

    def last_write(self, *names: Hashable) -> int:
        """A number that changes whenever a write to one of these domains ends."""
        return max(*(self._writes.get(name, 0) for name in names), self._forgotten)
