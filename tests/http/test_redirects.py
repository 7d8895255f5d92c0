import pytest
import requests
from requests.auth import HTTPDigestAuth

SECRETS = {
    "headers": {
        "X-Api-Key": "secret",
        "Host": "secret.example",
        "Range": "bytes=0-",
        "Accept-Language": "de",
    },
    "cookies": {"c": "secret"},
    "auth": ("u", "secret"),
    "json": "body",
}


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2"], ids=["another port", "another host"])
@pytest.mark.parametrize(("status", "of_the_body"), [(303, set()), (307, {"content-type", "content-length"})])
def test_another_origin_gets_only_harmless_headers(client, server, serve, host, status, of_the_body):
    session, other = requests.Session(), serve(host)
    session.headers["X-Session"], session.cookies["s"] = "secret", "secret"
    url = server.url(status=status, to=other.url(status=307, to=server.url()))
    assert client(session=session).post(url, **SECRETS).result().ok
    kept = {"host", "user-agent", "accept", "accept-encoding", "accept-language", "range", "connection"}
    for arrival in (other.log[0], server.log[1]):
        assert set(arrival.headers) == kept | of_the_body and "secret" not in repr(arrival.headers)


def test_another_origin_gets_no_digest_answer_or_client_certificate(http, serve, ca):
    first, other = serve(tls=True), serve("127.0.0.2", tls=True)
    url, cert = first.url(status=302, to=other.url(digest=1)), ca.client_cert("ada.example.com")
    assert http.get(url, auth=HTTPDigestAuth("u", "p"), verify=ca.path, cert=cert).result().status_code == 401
    assert (first.log[0].client, other.log[0].client) == ("ada.example.com", None)


def test_a_urls_password_stays_with_its_origin(http, server, serve):
    other = serve()
    http.get(server.url(status=302, to=other.url()).replace("//", "//u:p@", 1)).result()
    assert "authorization" not in other.log[0].headers


def test_the_upgrade_to_https_keeps_everything_and_the_downgrade_does_not(http, server, serve, ca):
    secure = serve(tls=True)
    url = server.url(status=307, to=secure.url(status=307, to=server.url()))
    http.post(url, verify=ca.path, **SECRETS).result()
    assert secure.log[0].headers == server.log[0].headers and "secret" not in repr(server.log[1].headers)


def test_a_sessions_cookie_for_the_new_host_goes_there(client, server, serve):
    session, other = requests.Session(), serve("127.0.0.2")
    session.cookies.set("theirs", "1", domain="127.0.0.2")
    client(session=session).get(server.url(status=302, to=other.url(), h="Set-Cookie:ours=1")).result()
    assert other.log[0].headers["cookie"] == "theirs=1"


def test_a_bad_location_or_a_spent_body_is_a_clear_error(http, server):
    assert "Location" in str(http.get(server.url(status=302, to="http://[bad")).exception())
    error = http.post(server.url(status=307, to="/next"), data=iter([b"once"])).exception()
    assert isinstance(error, requests.exceptions.UnrewindableBodyError) and len(server.log) == 2


def test_each_response_in_history_has_the_ones_before_it(client, serve):
    server = serve(
        rule=lambda arrival: {"status": 302, "to": f"{arrival.path}x"} if len(arrival.path) < 30 else {}
    )
    http = client()
    http.pause()
    shared = [http.get(server.url()) for _ in range(2)]  # so that each caller gets a copy
    http.resume()
    history = shared[0].result().history
    assert [each.history for each in history] == [history[:n] for n in range(29)]


@pytest.mark.parametrize(("location", "target"), [(b"/caf\xe9", "/caf%E9"), (b"/caf\xc3\xa9", "/caf%C3%A9")])
def test_the_bytes_of_a_location_go_back_as_they_came(http, serve, location, target):
    redirect = b"HTTP/1.1 302 Found\r\nLocation: %b\r\nContent-Length: 0\r\n\r\n" % location
    server = serve(rule=lambda arrival: {"raw": [redirect]} if arrival.path == "/" else {})
    assert http.get(server.url()).result().json()["target"] == target
