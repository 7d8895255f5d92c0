"""The next hop of a redirect. requests builds it, and we remove what must not go to another origin."""

import re
from dataclasses import replace
from http.cookiejar import Cookie, CookieJar
from urllib.parse import quote

from requests import PreparedRequest, Response
from requests.cookies import RequestsCookieJar
from requests.exceptions import InvalidURL
from requests.sessions import SessionRedirectMixin

from .cookies import cookies_for
from .domains import Origin
from .spec import RequestSpec

_HARMLESS = ("user-agent", "range", "connection")
_OF_THE_BODY = ("content-", "transfer-encoding")


class _Resolver(SessionRedirectMixin):
    """The part of a Session that builds the next hop."""

    max_redirects = 1
    trust_env = False
    cookies = RequestsCookieJar()  # nothing is ever added to it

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


def next_hop(
    spec: RequestSpec, request: PreparedRequest, response: Response, session_cookies: CookieJar
) -> RequestSpec:
    """The hop after a redirect whose body has been read. `request` is `spec`'s, with or without its auth."""
    position, history = request._body_position, response.history
    request = request.copy()
    request._body_position = None  # each attempt rewinds for itself
    try:
        hop = next(_Resolver().resolve_redirects(response, request, proxies={}, yield_requests=True))
        assert isinstance(hop, PreparedRequest)
        origin = Origin.of(hop.url or "")
    except ValueError as error:
        raise InvalidURL(f"bad Location header: {error}", response=response) from error
    finally:
        response.history = history
    hop._body_position = None if hop.body is None else position
    if _trusts(spec.origin, origin):
        if "Authorization" in request.headers:
            hop.headers["Authorization"] = request.headers["Authorization"]
        return replace(spec, request=hop, origin=origin)

    prefixes = ("accept", *(() if hop.body is None else _OF_THE_BODY))
    for name in list(hop.headers):
        if name.lower() not in _HARMLESS and not name.lower().startswith(prefixes):
            del hop.headers[name]
    given, jar = set(map(_name, spec.given_cookies)), RequestsCookieJar()
    for cookie in (*cookies_for(session_cookies, hop), *(hop._cookies or ())):
        if cookie.domain and _name(cookie) not in given:  # one with no domain goes to any host
            jar.set_cookie(cookie)
    hop.prepare_cookies(jar)
    return replace(spec, request=hop, origin=origin, auth=None, url_auth=None, cert=None)
