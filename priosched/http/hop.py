"""A hop is a request or one of its redirects. This file prepares both kinds, apart from applying their auth.

A hop is a copy of what the caller gave, so later changes to the caller's objects do not reach it. The code
for cookies uses the private fields of `http.cookiejar.CookieJar`.
"""

import copy
import http.cookiejar
import io
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from http.cookiejar import Cookie, CookieJar
from typing import Any
from urllib.parse import quote

from requests import PreparedRequest, Response, Session
from requests.auth import HTTPBasicAuth, HTTPDigestAuth
from requests.cookies import MockRequest, RequestsCookieJar, cookiejar_from_dict
from requests.exceptions import InvalidURL
from requests.sessions import SessionRedirectMixin, merge_hooks, merge_setting
from requests.structures import CaseInsensitiveDict
from requests.utils import get_auth_from_url

from .. import checks
from .domains import Origin

_DEFAULT_TIMEOUT = (10, 60)
_SETTINGS = ("timeout", "allow_redirects", "stream", "proxies", "verify", "cert")
# The headers that a redirect may take to another origin: always, and if it sends the body again.
_HARMLESS = re.compile(r"accept|(user-agent|range|connection)$", re.IGNORECASE)
_OF_THE_BODY = re.compile(r"content-|transfer-encoding", re.IGNORECASE)


class _NoCookies(RequestsCookieJar):
    """A jar that stays empty."""

    def extract_cookies(self, response: Any, request: Any) -> None:
        pass

    def set_cookie(self, cookie: Cookie, *args: Any, **kwargs: Any) -> None:
        pass


NO_COOKIES = _NoCookies()


def _cookies_for(jar: CookieJar, request: PreparedRequest) -> list[Cookie]:
    """The cookies of `jar` whose domain fits the request's host, whatever their path.

    A waiting request keeps only these, since a jar may hold the cookies of thousands of hosts.
    """
    private: Any = jar
    if not private._cookies:
        return []
    domains = {"": None}  # a cookie with no domain goes to any host
    for host in http.cookiejar.eff_request_host(MockRequest(request)):  # type: ignore[attr-defined]
        while host:
            domains[host] = domains[f".{host}"] = None
            host = host.partition(".")[2]
    with private._cookies_lock:
        by_path = [names for domain in domains for names in private._cookies.get(domain, {}).values()]
        return [cookie for names in by_path for cookie in names.values()]


@dataclass(slots=True)
class Hop:
    """What is to be sent. Each attempt sends a copy of `request`, with `auth` applied.

    The fields from `timeout` to `cert` are the keywords of `Session.send`.
    """

    session: Session  # it gives the adapters, and the settings that the hop lacks
    request: PreparedRequest
    auth: Any = None
    given_cookies: Sequence[Cookie] = ()  # those from `cookies=`, as opposed to the session's or a server's
    timeout: Any = None
    allow_redirects: bool = True
    stream: bool | None = None
    proxies: Any = None
    verify: Any = None
    cert: Any = None
    origin: Origin = field(init=False)
    jar: CookieJar = field(init=False)  # where the cookies of the responses go
    url_auth: tuple[str, str] | None = None  # from the first URL; it applies only if netrc has nothing

    def __post_init__(self) -> None:
        url, session = self.request.url or "", self.session
        try:
            self.origin, self.jar = Origin.of(url), session.cookies
        except ValueError as error:
            raise InvalidURL(str(error), request=self.request) from error
        if "@" in url and any(credentials := get_auth_from_url(url)):
            self.url_auth = credentials
        self.timeout = _DEFAULT_TIMEOUT if self.timeout is None else self.timeout
        self.stream = session.stream if self.stream is None else self.stream
        self.proxies = dict(self.proxies or ())
        cert = session.cert if self.cert is None else self.cert
        self.cert = tuple(cert) if isinstance(cert, list) else cert

    @property
    def can_rewind(self) -> bool:
        body = self.request.body
        if isinstance(body, (type(None), str, bytes)):
            return True
        seekable = getattr(body, "seekable", lambda: hasattr(body, "seek"))
        is_closed = getattr(body, "closed", False)
        return isinstance(self.request._body_position, int) and not is_closed and seekable()

    @property
    def login(self) -> Any:
        """The auth as a value that can be compared. It is callable if only running it shows what it sends."""
        auth = self.auth or self.url_auth
        return (HTTPDigestAuth, auth.username, auth.password) if type(auth) is HTTPDigestAuth else auth

    def identity(self, dedupe_key: Hashable) -> Hashable:
        """A value that is equal for two hops only if they must get the same answer, or None if none is.

        The user's `dedupe_key`, if there is one, takes the place of the URL and the body.
        """
        request, session, login = self.request, self.session, self.login
        if self.stream or request.hooks["response"] or callable(login):
            return None
        headers = dict(request.headers.lower_items())
        if dedupe_key is not None:
            headers.pop("content-length", None)
            if str(headers.get("content-type")).startswith("multipart/form-data"):
                del headers["content-type"]  # it holds the body's random boundary
            what: Hashable = (dedupe_key, self.url_auth, None)
        elif request.method in ("GET", "HEAD") and isinstance(request.body, (type(None), str, bytes)):
            what = (request.url, request.body)
        else:
            return None
        cookies = [(c.name, c.value, c.domain, c.path, c.secure, c.expires) for c in request._cookies or ()]
        return (
            (request.method, what, *headers.items(), login, self.cert),
            (self.jar is not NO_COOKIES and session, len(self.given_cookies), *cookies),
            (self.timeout, self.allow_redirects, self.verify, session.verify, session.trust_env),
            (*self.proxies.items(), None, *session.proxies.items(), session.max_redirects),
            tuple(session.adapters.items()),
        )


def method_name(method: str | bytes) -> str:
    if not isinstance(method, (str, bytes)):
        raise checks.wrong_type("method", "text", method)
    return (method.decode("ascii") if isinstance(method, bytes) else method).upper()


def prepare(session: Session, method: str, url: Any, keywords: Any) -> Hop:
    """Make a request's first hop. `keywords` are those of `Session.request`, and any others are ignored."""
    params, headers, cookies, data, auth = map(keywords.get, ("params", "headers", "cookies", "data", "auth"))
    request = PreparedRequest()
    request.prepare_method(method)
    request.prepare_url(url, merge_setting(params or {}, session.params) if session.params else params)
    merged = merge_setting(headers, session.headers, CaseInsensitiveDict) if headers else session.headers
    request.prepare_headers({name: value for name, value in merged.items() if value is not None})
    given = []
    if cookies:
        theirs = cookies if isinstance(cookies, CookieJar) else cookiejar_from_dict(cookies)
        given = [copy.copy(cookie) for cookie in _cookies_for(theirs, request)]
    _set_cookies(request, [*_cookies_for(session.cookies, request), *given])
    if isinstance(data, (bytearray, memoryview)):
        data = bytes(data)
    elif type(data) in (io.BytesIO, io.StringIO):
        data = data.getvalue()[data.tell() :]
    request.prepare_body(data or {}, keywords.get("files"), keywords.get("json"))
    request.prepare_hooks(merge_hooks(keywords.get("hooks") or {"response": []}, session.hooks))
    auth = session.auth if auth is None else auth
    if type(auth) is HTTPBasicAuth:
        auth = (auth.username, auth.password)
    settings = {name: keywords[name] for name in _SETTINGS if name in keywords}
    return Hop(session, request, auth, given, **settings)


def _set_cookies(request: PreparedRequest, cookies: list[Cookie]) -> None:
    request._cookies = jar = RequestsCookieJar() if cookies else NO_COOKIES
    if cookies:
        for cookie in cookies:
            jar.set_cookie(cookie)
        request.prepare_cookies(jar)


class _Resolver(SessionRedirectMixin):
    """The part of a Session that builds the request after a redirect."""

    max_redirects = 1
    trust_env = False
    cookies = NO_COOKIES

    def get_redirect_target(self, resp: Response) -> str | None:
        """Bytes that are not UTF-8 are sent back as they came, percent-encoded, as curl does."""
        if not resp.is_redirect:
            return None
        location = resp.headers["location"].encode("latin-1").decode("utf-8", "surrogateescape")
        return re.sub("[\udc80-\udcff]", lambda byte: quote(byte[0], errors="surrogateescape"), location)


def _trusts(old: Origin, new: Origin) -> bool:
    return old == new or (old.host == new.host and (old.scheme, new.scheme) == ("http", "https"))


def _name(cookie: Cookie) -> tuple[str | None, ...]:
    return cookie.domain, cookie.path, cookie.name, cookie.value


def next_hop(hop: Hop, sent: PreparedRequest, response: Response) -> Hop:
    """The hop after a redirect whose body has been read. `sent` is `hop`'s request, with or without its auth.

    requests builds the new request, and we remove what must not go to another origin.
    """
    new, old_request, history = copy.copy(hop), sent.copy(), response.history
    old_request._body_position = None  # each attempt rewinds for itself
    try:
        request = next(_Resolver().resolve_redirects(response, old_request, proxies={}, yield_requests=True))
        assert isinstance(request, PreparedRequest)
        new.request, new.origin = request, Origin.of(request.url or "")
    except ValueError as error:
        raise InvalidURL(f"bad Location header: {error}", response=response) from error
    finally:
        response.history = history
    request._body_position = None if request.body is None else sent._body_position
    if _trusts(hop.origin, new.origin):
        if "Authorization" in sent.headers:
            request.headers["Authorization"] = sent.headers["Authorization"]
        return new

    new.auth = new.url_auth = new.cert = None
    for name in list(request.headers):
        if not (_HARMLESS.match(name) or (request.body is not None and _OF_THE_BODY.match(name))):
            del request.headers[name]
    given = set(map(_name, hop.given_cookies))
    cookies = (*_cookies_for(hop.jar, request), *(request._cookies or ()))
    # A cookie with no domain would go to any host.
    _set_cookies(request, [each for each in cookies if each.domain and _name(each) not in given])
    return new
