"""The next hop of a redirect. requests builds it, and we remove what must not go to another origin.

A redirect may lead to a signed link, which can expire while the request waits for its turn.
"""

import re
from dataclasses import dataclass, replace
from http.cookiejar import Cookie, CookieJar
from urllib.parse import quote

from requests import PreparedRequest, Response
from requests.cookies import RequestsCookieJar
from requests.exceptions import InvalidURL
from requests.sessions import SessionRedirectMixin

from .domains import Hosts, Origin
from .spec import RequestSpec, cookies_for

_HARMLESS = ("user-agent", "range", "connection")
_OF_THE_BODY = ("content-", "transfer-encoding")
_REFUSALS = frozenset({400, 401, 403, 404, 410})  # what services answer to an expired link
_FRESH_SECONDS = 0.2  # a link that is used sooner than this did not expire because of our queue
_MOST_RENEWALS = 3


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


@dataclass(slots=True)
class LinkSource:
    """The first GET or HEAD of a request that was redirected. Sending it again gives a new link."""

    spec: RequestSpec
    earlier_hops: int
    hosts: Hosts
    issued_at: float = 0  # when it was last answered
    refusal: Response | None = None  # the answer to the previous link
    renewals: int = 0

    def needs_renewal(self, response: Response, sent_at: float, host: str) -> bool:
        """Take note of a later hop's response, and say whether it may mean that the link has expired.

        A new link can expire too, while other transfers take the host's slots. So a renewal counts towards
        the bound only if the host has accepted no other request while this link waited.
        """
        if response.status_code < 300:
            self.hosts.note_accepted_link(host)
        if response.status_code not in _REFUSALS or sent_at - self.issued_at < _FRESH_SECONDS:
            return False
        if not self.hosts.has_accepted_link(host, since=self.issued_at):
            self.renewals += 1
        self.refusal = response
        return self.renewals <= _MOST_RENEWALS
