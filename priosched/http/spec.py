"""A request as it was at the call: copied with its cookies, and prepared apart from its auth.

The settings from the environment, which are proxies, the CA bundle and netrc, are read here too. The code for
cookies uses the private fields of `http.cookiejar.CookieJar`.
"""

import copy
import http.cookiejar
import io
import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from http.cookiejar import Cookie, CookieJar
from typing import Any

from requests import PreparedRequest, Session
from requests.auth import HTTPBasicAuth, HTTPDigestAuth
from requests.cookies import MockRequest, RequestsCookieJar, cookiejar_from_dict
from requests.exceptions import InvalidURL
from requests.sessions import merge_hooks, merge_setting
from requests.structures import CaseInsensitiveDict
from requests.utils import get_auth_from_url, get_environ_proxies, get_netrc_auth

from .. import checks
from .domains import MOST_HOSTS, Origin

_DEFAULT_TIMEOUT = (10, 60)


class _NoCookies(RequestsCookieJar):
    """A jar that keeps nothing of what a server sets."""

    def extract_cookies(self, response: Any, request: Any) -> None:
        pass


NO_COOKIES = _NoCookies()


def cookies_for(jar: CookieJar, request: PreparedRequest) -> list[Cookie]:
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
class RequestSpec:
    """One hop. Each attempt sends a copy of `request`, with `auth` applied."""

    request: PreparedRequest
    origin: Origin
    timeout: Any
    allow_redirects: bool
    stream: bool
    proxies: dict[str, Any]
    verify: Any
    cert: Any
    auth: Any = None
    url_auth: tuple[str, str] | None = None  # from the first URL; it applies only if netrc has nothing
    given_cookies: Sequence[Cookie] = ()  # those from `cookies=`, as opposed to the session's or a server's

    @property
    def can_rewind(self) -> bool:
        body = self.request.body
        if isinstance(body, (type(None), str, bytes)):
            return True
        seekable = getattr(body, "seekable", lambda: hasattr(body, "seek"))
        is_closed = getattr(body, "closed", False)
        return isinstance(self.request._body_position, int) and not is_closed and seekable()


def method_name(method: str | bytes) -> str:
    if not isinstance(method, (str, bytes)):
        raise checks.wrong_type("method", "text", method)
    return (method.decode("ascii") if isinstance(method, bytes) else method).upper()


def prepare(
    session: Session,
    method: str | bytes,
    url: Any,
    /,
    *,
    params: Any = None,
    data: Any = None,
    json: Any = None,
    files: Any = None,
    headers: Any = None,
    cookies: Any = None,
    hooks: Any = None,
    auth: Any = None,
    **settings: Any,
) -> RequestSpec:
    """Do what `Session.request` does before it sends, apart from applying auth and the environment."""
    request = PreparedRequest()
    request.prepare_method(method_name(method))
    request.prepare_url(url, merge_setting(params or {}, session.params) if session.params else params)
    request.prepare_headers(
        merge_setting(headers, session.headers, CaseInsensitiveDict)
        if headers or None in session.headers.values()
        else session.headers
    )
    given = []
    if cookies:
        theirs = cookies if isinstance(cookies, CookieJar) else cookiejar_from_dict(cookies)
        given = [copy.copy(cookie) for cookie in cookies_for(theirs, request)]
    request._cookies = jar = RequestsCookieJar()
    if every := [*cookies_for(session.cookies, request), *given]:
        for cookie in every:
            jar.set_cookie(cookie)
        request.prepare_cookies(jar)
    if isinstance(data, (bytearray, memoryview)):
        data = bytes(data)
    elif type(data) in (io.BytesIO, io.StringIO):
        data = data.getvalue()[data.tell() :]
    request.prepare_body(data or {}, files, json)
    request.prepare_hooks(merge_hooks(hooks or {"response": []}, session.hooks))
    auth = auth if auth is not None else session.auth
    if type(auth) is HTTPBasicAuth:
        auth = (auth.username, auth.password)
    spec = adopt(session, request, **settings)
    spec.auth, spec.given_cookies = auth, given
    if "@" in (request.url or "") and any(credentials := get_auth_from_url(request.url or "")):
        spec.url_auth = credentials
    return spec


def adopt(
    session: Session,
    request: PreparedRequest,
    /,
    *,
    timeout: Any = None,
    allow_redirects: bool = True,
    stream: bool | None = None,
    proxies: Mapping[str, str] | None = None,
    verify: Any = None,
    cert: Any = None,
    **unknown: object,
) -> RequestSpec:
    """Make the spec of a request that has been prepared already."""
    if unknown:
        raise TypeError(f"request() got an unexpected keyword argument {next(iter(unknown))!r}")
    try:
        origin = Origin.of(request.url or "")
    except ValueError as error:
        raise InvalidURL(str(error), request=request) from error
    timeout = _DEFAULT_TIMEOUT if timeout is None else timeout
    stream = session.stream if stream is None else stream
    cert = session.cert if cert is None else cert
    cert = tuple(cert) if isinstance(cert, list) else cert
    return RequestSpec(request, origin, timeout, allow_redirects, stream, dict(proxies or ()), verify, cert)


def identity_of(spec: RequestSpec, session: Session, dedupe_key: Hashable) -> Hashable:
    """A value that is equal for two requests only if they must get the same answer, or None if none is.

    The user's `dedupe_key`, if there is one, takes the place of the URL and the body.
    """
    request, auth = spec.request, spec.auth
    if type(auth) is HTTPDigestAuth:
        auth = (HTTPDigestAuth, auth.username, auth.password)
    if spec.stream or request.hooks["response"] or not isinstance(auth, (tuple, type(None))):
        return None
    headers = dict(request.headers.lower_items())
    if dedupe_key is not None:
        headers.pop("content-length", None)
        if str(headers.get("content-type")).startswith("multipart/form-data"):
            del headers["content-type"]  # it holds the body's random boundary
        what: Hashable = (dedupe_key, spec.url_auth, None)
    elif isinstance(request.body, (type(None), str, bytes)):
        what = (request.url, request.body)
    else:
        return None
    cookies = [(c.name, c.value, c.domain, c.path, c.secure, c.expires) for c in request._cookies or ()]
    key = (
        (request.method, what, *headers.items(), auth, spec.cert),
        (len(spec.given_cookies), *cookies),
        (spec.timeout, spec.allow_redirects, spec.verify, session.verify, session.trust_env),
        (*spec.proxies.items(), None, *session.proxies.items(), session.max_redirects),
        tuple(session.adapters.items()),
    )
    try:
        hash(key)
    except TypeError:
        return None
    return key


class Environment:
    """Looks each setting up once, because that would otherwise be a third of a request's CPU time."""

    def __init__(self) -> None:
        self._bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
        self._proxies = lru_cache(MOST_HOSTS)(get_environ_proxies)
        self.netrc = lru_cache(MOST_HOSTS)(get_netrc_auth)

    def settings(self, spec: RequestSpec, session: Session) -> dict[str, Any]:
        """The keywords for `send`. As in requests, the call beats the environment, and that the session."""
        proxies, verify = spec.proxies, spec.verify
        if session.trust_env and spec.origin.port:
            proxies = self._proxies(spec.origin.url, proxies.get("no_proxy")) | proxies
            if verify is True or verify is None:
                verify = self._bundle or verify
        return {
            "timeout": spec.timeout,
            "stream": spec.stream,
            "proxies": merge_setting(proxies, session.proxies) if proxies or session.proxies else {},
            "verify": session.verify if verify is None else verify,
            "cert": spec.cert,
        }
