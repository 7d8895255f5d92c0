"""The same calls through `requests` and through us."""

import io
import re

import pytest
import requests
import responses
from requests.adapters import HTTPAdapter
from requests.auth import HTTPBasicAuth, HTTPDigestAuth

from ..support import PATIENCE


def plain(value):
    """Less what is random: multipart boundaries, and Digest's client nonce."""
    return re.sub(r"[0-9a-f]{32}|cnonce=\W+\w+", "", repr(value))


def outcome(send, servers):
    for server in servers:
        server.log.clear()
    try:
        r = send()
    except Exception as error:
        return type(error)
    arrivals = [
        (a.method, a.target, sorted(a.headers.items()), a.body, a.client)
        for server in servers
        for a in server.log
    ]
    history = [(each.status_code, each.url) for each in r.history]
    answer = (r.status_code, r.reason, r.url, r.headers, r.text, r.encoding, dict(r.cookies), history)
    return plain(
        (*answer, r.request.method, r.request.headers.get("Authorization"), r.next and r.next.url, arrivals)
    )


def assert_same(http, method, url, keywords, *servers, expect=str):
    theirs = outcome(lambda: requests.request(method, url, **keywords()), servers)
    assert outcome(lambda: http.request(method, url, retry=0, **keywords()).result(), servers) == theirs
    assert isinstance(theirs, str) if expect is str else issubclass(theirs, expect), (url, theirs)


KEYWORDS = {
    "nothing": dict,
    "params": lambda: {"params": {"a": [1, 2], "é": "x y&z", "none": None}},
    "headers": lambda: {"headers": {"X-Key": "v", "accept": "text/*", "User-Agent": None}},
    "json": lambda: {"json": {"é": [1, None]}},
    "empty json": lambda: {"json": {}},
    "form": lambda: {"data": {"a": "é", "b": [1, 2]}},
    "text": lambda: {"data": "naïve"},
    "bytes": lambda: {"data": bytearray(b"\0\xff")},
    "memory file": lambda: {"data": io.BytesIO(b"abc")},
    "file": lambda: {"data": io.BufferedReader(io.BytesIO(b"abc"))},
    "generator": lambda: {"data": iter([b"a", b"b"])},
    "files": lambda: {"files": {"f": ("n.txt", io.BytesIO(b"abc"), "text/plain")}, "data": {"k": "v"}},
    "basic": lambda: {"auth": ("u", "p")},
    "basic object": lambda: {"auth": HTTPBasicAuth("u", "p")},
    "digest": lambda: {"auth": HTTPDigestAuth("u", "p"), "params": {"digest": 1}, "data": "x"},
    "cookies": lambda: {"cookies": {"a": "1", "b": "2"}},
    "text file": lambda: {"data": io.StringIO("abc")},
    "stream": lambda: {"stream": True},
    "hooks": lambda: {"hooks": {"response": lambda r, **_: setattr(r, "reason", "hooked")}},
}


@pytest.mark.parametrize("method", ["GET", "post"])
@pytest.mark.parametrize("name", KEYWORDS)
def test_keywords(http, server, method, name):
    assert_same(http, method, server.url("/é x"), KEYWORDS[name], server)


@pytest.mark.parametrize(
    "plan",
    [
        {"status": 404},
        {"status": 500},
        {"gzip": 1},
        {"framing": "chunked"},
        {"framing": "close"},
        {"size": 0},
        {"status": 302},
        {"status": 302, "to": "/next", "h": "Content-Encoding:gzip"},
        {"gzip": 1, "framing": "close"},
        {"h": ["Set-Cookie:a=1", "Set-Cookie:b=2"]},
        {"h": ["X-Twice:a", "X-Twice:b", "Content-Type:text/plain; charset=cp1252"]},
    ],
    ids=str,
)
@pytest.mark.parametrize("method", ["GET", "HEAD"])
def test_answers(http, server, method, plan):
    assert_same(http, method, server.url(**plan), dict, server)


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
@pytest.mark.parametrize("method", ["GET", "HEAD", "POST", "PUT"])
@pytest.mark.parametrize("follow", [True, False])
def test_redirects(http, server, method, status, follow):
    second = server.url("/second", status=status, to="../third")
    url = server.url("/first", status=status, to=second, h="Set-Cookie:hop=1") + "#part"
    options = {
        "auth": ("u", "p"),
        "cookies": {"c": "1"},
        "headers": {"X-Key": "k"},
        "allow_redirects": follow,
    }
    assert_same(http, method, url, lambda: KEYWORDS["file"]() | options, server)


def test_credentials_in_the_url_and_in_netrc(http, server, serve, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.2 login n password rc\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    known = serve("127.0.0.2")
    assert_same(
        http, "GET", server.url(status=302, to=server.url()).replace("//", "//u:p%40@", 1), dict, server
    )
    assert_same(http, "GET", known.url(), dict, known)
    assert_same(http, "GET", server.url(status=302, to=known.url()), KEYWORDS["basic"], server, known)


def test_errors(http, server, serve, closed):
    errors = requests.exceptions
    for url, keywords, expect in [
        ("no-scheme", {}, errors.MissingSchema),
        ("http://", {}, errors.InvalidURL),
        ("ftp://127.0.0.1/", {}, errors.InvalidSchema),
        (closed, {}, errors.ConnectionError),
        (serve(tls=True).url(), {}, errors.SSLError),
        (serve(tls=True).url(), {"verify": "/no/such/file"}, OSError),
        (server.url(), {"headers": {"X": "a\r\nInjected: 1"}}, errors.InvalidHeader),
        (server.url(), {"json": float("nan")}, errors.InvalidJSONError),
        (server.url(), {"proxies": {"http": closed}}, errors.ProxyError),
        (server.url(fault="hang"), {"timeout": (PATIENCE, 0.05)}, errors.ReadTimeout),
        (server.url(fault="reset"), {}, errors.ConnectionError),
        (server.url(fault="cut"), {}, errors.ChunkedEncodingError),
        (server.url(h="Content-Encoding:gzip"), {}, errors.ContentDecodingError),
        (server.url(status=302, to="#again"), {}, errors.TooManyRedirects),
    ]:
        assert_same(http, "GET", url, keywords.copy, expect=expect)


@pytest.mark.filterwarnings("ignore::urllib3.exceptions.InsecureRequestWarning")
def test_a_private_ca_and_client_certificates_never_mix(http, serve, ca):
    server = serve(tls=True)
    for cert in (ca.client_cert("ada.example.com"), ca.client_cert("bob.example.com"), None):
        for verify in (False, ca.path):
            assert_same(http, "GET", server.url(), {"verify": verify, "cert": cert}.copy, server)
    assert_same(http, "GET", server.url(), dict, expect=requests.exceptions.SSLError)


@pytest.mark.filterwarnings("ignore::urllib3.exceptions.InsecureRequestWarning")
@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("proxy_tls", [False, True])
def test_proxies(http, serve, ca, tls, proxy_tls):
    server = serve(tls=tls)
    proxy = serve(tunnel_to=server, tls=proxy_tls)
    options = {"verify": ca.path, "proxies": {"all": proxy.base.replace("//", "//u:p@")}}
    assert_same(http, "GET", server.url(), options.copy, server, proxy)
    assert "proxy-authorization" in proxy.log[0].headers


def test_the_environments_proxy_and_bundle_apply_and_are_read_once(client, serve, ca, monkeypatch):
    server, exempt = serve(tls=True), serve("127.0.0.2", tls=True)
    proxy = serve(tunnel_to=server)
    for name, value in {
        "HTTPS_PROXY": proxy.base,
        "NO_PROXY": "127.0.0.2",
        "REQUESTS_CA_BUNDLE": ca.path,
    }.items():
        monkeypatch.setenv(name, value)
    http = client()
    for url in (server.url(), exempt.url()):
        assert_same(http, "GET", url, dict, server, exempt, proxy)
    monkeypatch.delenv("REQUESTS_CA_BUNDLE")
    assert http.get(server.url()).result().ok


def test_a_sessions_settings_cookies_and_adapters_apply(client, server):
    class Stamping(HTTPAdapter):
        def add_headers(self, request, **_):
            request.headers["X-Adapter"] = "mine"

    def configured():
        session = requests.Session()
        session.headers["X-Key"], session.auth, session.params = "k", ("u", "p"), {"v": 2}
        session.mount(server.url("/mounted"), Stamping())
        return session

    theirs, ours = configured(), configured()
    http = client(session=ours)
    for url in (server.url(h="Set-Cookie:a=1"), server.url("/mounted"), server.url()):
        assert outcome(lambda url=url: http.get(url).result(), [server]) == outcome(
            lambda url=url: theirs.get(url), [server]
        )
    assert dict(ours.cookies) == {"a": "1"}


@responses.activate
def test_the_responses_library_can_mock_us(http, server):
    responses.get(server.url("/old"), status=301, headers={"Location": "/new"})
    responses.get(server.url("/new"), status=503)
    responses.get(server.url("/new"), json={"mocked": True})
    responses.post(server.url("/new"), body=requests.ConnectionError())
    assert http.get(server.url("/old")).result().json() == {"mocked": True}
    assert isinstance(http.post(server.url("/new")).exception(), requests.ConnectionError)
    assert len(responses.calls) == 4 and not server.log


def test_a_method_may_be_bytes(http, server):
    assert_same(http, b"put", server.url(), dict, server)


def test_digest_auth_waits_to_be_asked_after_a_redirect(http, server):
    url = server.url(digest=1, status=302, to=server.url("/next"))
    assert http.get(url, auth=HTTPDigestAuth("u", "p")).result().ok
    assert ["authorization" in arrival.headers for arrival in server.log] == [False, True, False]


def test_a_hook_sees_the_answer_that_follows_a_digest_challenge(http, server):
    hooks = {"response": lambda r, **_: r.raise_for_status()}
    assert_same(http, "GET", server.url(digest=1), lambda: {"auth": HTTPDigestAuth("u", "p"), "hooks": hooks})


def test_sending_an_unprepared_request_is_a_value_error(http, server):
    with pytest.raises(ValueError, match="PreparedRequests"):
        http.as_session().send(requests.Request("GET", server.url()))
