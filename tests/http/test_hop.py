"""Which requests are the same."""

import tracemalloc

import pytest
import requests
from requests.auth import HTTPDigestAuth

from ..support import until


def both(http, first, second):
    http.pause()
    futures = [http.request(**options) for options in (first, second)]
    http.resume()
    return [future.result() for future in futures]


@pytest.mark.parametrize("method", ["GET", "HEAD"])
def test_identical_reads_are_sent_once_and_each_caller_owns_its_response(http, server, method):
    url = server.url(status=302, to=server.url(h="Set-Cookie:a=1"))
    call = {"method": method, "url": url, "auth": ("u", "p"), "headers": {"X": "1"}}
    mine, yours = both(http, call, call)
    for part in (mine.headers, mine.cookies, mine.request.headers, mine.history[0].headers, mine.history):
        part.clear()
    assert len(server.log) == 2 and mine.content == yours.content
    assert all((yours.headers, yours.cookies, yours.request.headers, yours.history[0].headers))


def jar(value):
    cookies = requests.cookies.RequestsCookieJar()
    cookies.set("c", value, path="/elsewhere")
    return cookies


def token(request):
    return request


@pytest.mark.parametrize("dedupe_key", [None, "same"])
@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("method", "GET", "HEAD"),
        ("headers", {"X-Token": "a"}, {"X-Token": "b"}),
        ("auth", ("a", "p"), ("b", "p")),
        ("auth", HTTPDigestAuth("a", "p"), HTTPDigestAuth("b", "p")),
        ("auth", token, token),
        ("cookies", {"c": "a"}, {"c": "b"}),
        ("cookies", jar("a"), jar("b")),
        ("verify", True, False),
        ("allow_redirects", True, False),
        ("proxies", {"https": "http://127.0.0.1:1"}, None),
        ("timeout", 5, 6),
        ("stream", True, True),
        ("hooks", *[{"response": lambda r, **_: r}] * 2),
        ("dedupe", True, False),
    ],
)
def test_what_could_change_the_answer_keeps_requests_apart(http, server, dedupe_key, name, first, second):
    call = {"method": "GET", "url": server.url(), "dedupe_key": dedupe_key}
    both(http, call | {name: first}, call | {name: second})
    assert len(server.log) == 2


def test_client_certificates_and_url_passwords_keep_requests_apart(http, serve, ca):
    server, names = serve(tls=True), ["ada.example.com", "bob.example.com"]
    call = {"method": "GET", "url": server.url(), "verify": ca.path, "dedupe_key": 1}
    assert [
        r.json()["client"] for r in both(http, *(call | {"cert": ca.client_cert(n)} for n in names))
    ] == names
    both(http, *(call | {"url": server.url().replace("//", f"//{user}:p@")} for user in "ab"))
    assert len(server.log) == 4


def test_writes_and_downloads_do_not_join_but_a_dedupe_key_stands_for_url_and_body(client, server, tmp_path):
    http, post = client(), {"method": "POST", "url": server.url(), "json": 1}
    both(http, post, post)
    both(http, *[{"method": "GET", "url": server.url(), "to": tmp_path / "f"}] * 2)
    both(client(dedupe=False), *[{"method": "GET", "url": server.url()}] * 2)
    assert len(server.log) == 6
    both(http, post | {"dedupe_key": 1}, post | {"dedupe_key": 1, "url": server.url("/other"), "json": [22]})
    assert len(server.log) == 7


def test_a_read_after_a_write_gets_a_newer_answer(client, server, serve):
    http, url = client(dedupe_ttl=100), server.url(fault="hang", times=1)
    before = http.get(url)
    until(lambda: server.log)
    http.put(server.url("/write")).result()
    assert http.get(url).result().ok and not before.done()
    http.post(serve("127.0.0.2").url()).result()
    assert http.get(url).done() and len(server.log) == 3
    http.cancel(before)


def test_an_error_status_is_not_kept(client, server):
    http = client(dedupe_ttl=100)
    assert [http.get(server.url(status=404, times=1)).result().status_code for _ in range(2)] == [404, 200]


@pytest.mark.parametrize("directive", ["no-store", "private, No-Store", "no-cache"])
@pytest.mark.parametrize("said_by", ["answer", "redirect", "request"])
def test_what_http_forbids_to_reuse_is_not_kept(client, server, directive, said_by):
    http, header = client(dedupe_ttl=100), {"h": f"Cache-Control:{directive}"}
    final = server.url("/final", **header if said_by == "answer" else {})
    url = server.url(status=302, to=final, **header if said_by == "redirect" else {})
    for _ in range(2):
        http.get(url, headers={"Cache-Control": directive} if said_by == "request" else None).result()
    assert len(server.log) == 4


@pytest.mark.parametrize("given_as", ["session", "cookies"])
def test_a_waiting_request_holds_only_the_cookies_of_its_host(client, server, given_as):
    session, jar = requests.Session(), requests.cookies.RequestsCookieJar()
    for n in range(2000):
        jar.set("c", "1", domain=f"host{n}.example")
    jar.set("mine", "1", domain=server.host)
    options = {"cookies": jar} if given_as == "cookies" else session.cookies.update(jar) or {}
    http = client(session=session)
    http.pause()
    tracemalloc.start()
    futures = [http.get(server.url(f"/{n}"), **options) for n in range(20)]
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    http.resume()
    assert held < 20 * 50_000
    assert futures[0].result().json()["headers"]["cookie"] == "mine=1"


@pytest.mark.parametrize("host", ["api.example.com", "example.com", "localhost", "[::1]", "127.0.0.1"])
def test_a_host_gets_the_cookies_that_requests_gives_it(client, server, host):
    session = requests.Session()
    domains = [
        "",
        "example.com",
        ".example.com",
        "api.example.com",
        "ample.com",
        "localhost",
        "localhost.local",
    ]
    for n, domain in enumerate([*domains, ".local", "[::1]", "[::1].local", "127.0.0.1"]):
        session.cookies.set(f"c{n}", "1", domain=domain)
    options = {"url": f"http://{host}/", "proxies": {"http": server.base}}
    responses = session.get(**options), client(session=session).get(**options).result()
    theirs, ours = (set(each.json()["headers"]["cookie"].split("; ")) for each in responses)
    assert ours == theirs


def test_a_session_need_not_be_hashable(client, server):
    class Compared(requests.Session):
        __hash__ = None

    assert client(session=Compared()).get(server.url()).result().ok
