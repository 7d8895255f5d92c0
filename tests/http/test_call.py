"""Which requests go again."""

import io

import pytest
import requests
from requests.adapters import HTTPAdapter

from priosched import RequestScheduler, Retry, TaskTimeout

from ..support import PATIENCE, until

PASSING = [{"status": status} for status in (408, 500, 502, 503, 504)] + [
    {"fault": fault} for fault in ("reset", "cut", "cut-headers", "hang")
]
ANYTHING = Retry(base=0.001, on=lambda error: True)


@pytest.fixture
def patient_retries(server, monkeypatch):
    """Only the first attempt at a URL keeps its timeout, and it ends only once the server has seen it."""
    send = HTTPAdapter.send

    def patiently(adapter, request, **settings):
        def has_arrived():
            return any(arrival.target == request.path_url for arrival in server.log)

        try:
            return send(adapter, request, **settings | ({"timeout": PATIENCE} if has_arrived() else {}))
        finally:
            until(has_arrived)

    monkeypatch.setattr(HTTPAdapter, "send", patiently)


@pytest.mark.usefixtures("patient_retries")
@pytest.mark.parametrize("plan", PASSING, ids=str)
def test_a_passing_failure_is_retried_for_a_safe_method_only(http, server, plan):
    options = {"timeout": (PATIENCE, 0.05) if plan == {"fault": "hang"} else None}
    assert http.delete(server.url("/safe", times=1, **plan), **options).result().status_code == 200
    assert (
        http.post(server.url("/keyed", times=1, **plan), headers={"idempotency-key": "k"}, **options)
        .result()
        .ok
    )
    post = http.post(server.url("/once", times=1, **plan), retry=ANYTHING, **options)
    assert post.exception() or post.result().status_code == plan["status"]
    assert [arrival.path for arrival in server.log] == ["/safe", "/safe", "/keyed", "/keyed", "/once"]


def test_the_default_is_three_retries_and_the_last_status_is_a_response(make, server):
    http, delays = make(1, kind=RequestScheduler), []
    http.on("retry", lambda event: delays.append(event.delay))
    assert http.get(server.url(status=500)).result().status_code == 500
    assert (len(server.log), http.metrics().completed) == (4, 1) and 0.25 <= delays[0] <= 0.75


def test_what_will_not_pass_is_sent_once(http, server, serve):
    assert http.get(server.url(status=404)).result().status_code == 404
    assert http.get(server.url(status=500), retry=0).result().status_code == 500
    assert http.get(server.url(status=500), retry=Retry(on=requests.Timeout)).result().status_code == 500
    assert isinstance(http.get(serve(tls=True).url()).exception(), requests.exceptions.SSLError)
    assert isinstance(http.get("ftp://127.0.0.1").exception(), requests.exceptions.InvalidSchema)
    assert http.metrics().retried == 0


def test_a_post_goes_again_if_nothing_was_sent_or_the_answer_was_429(http, server, closed):
    assert isinstance(http.post(closed, data=iter([b"x"])).exception(), requests.ConnectionError)
    assert http.metrics().retried == 3
    assert http.post(server.url(status=429, times=1, h="Retry-After:0")).result().ok
    assert http.post(server.url(status=503, times=1, h="Retry-After:0")).result().status_code == 503


def test_only_the_failed_hop_is_sent_again(http, server):
    response = http.post(
        server.url("/pay", status=303, to=server.url("/receipt", status=500, times=2))
    ).result()
    assert response.ok and len(response.history) == 1
    assert [arrival.path for arrival in server.log] == ["/pay"] + ["/receipt"] * 3


def test_a_body_is_rewound_or_not_resent(http, server):
    file = io.BufferedReader(io.BytesIO(b"skip-body"))
    file.read(5)
    assert http.put(server.url("/file", status=500, times=1), data=file).result().json()["body"] == "body"
    assert http.put(server.url("/once", status=500, times=1), data=iter([b"x"])).result().status_code == 500


def test_an_attempt_timeout_is_both_kinds_and_resends_no_post(http, server, clock):
    options = {"attempt_timeout": 0.3, "retry": Retry(base=0, on=lambda error: True)}
    post = http.post(server.url(fault="drip", size=5000), **options)
    until(lambda: server.log)
    clock.advance(0.5)
    error = post.exception(PATIENCE)
    assert isinstance(error, TaskTimeout) and isinstance(error, requests.Timeout) and "0.3 s" in str(error)
    assert len(server.log) == 1
    get = http.get(server.url(fault="drip", size=5000, times=1), attempt_timeout=0.3, retry=Retry(base=0))
    until(lambda: len(server.log) == 2)
    clock.advance(0.5)
    assert get.result(PATIENCE).ok


def test_a_hook_that_raises_for_status_stops_neither_retries_nor_the_pause(http, server):
    hooks = {"response": lambda r, **_: r.raise_for_status()}
    assert http.get(server.url(status=500, times=1), hooks=hooks).result().ok
    assert http.post(server.url(status=429, times=1, h="Retry-After:0.2"), hooks=hooks).result().ok
    assert server.log[3].time - server.log[2].time >= 0.2
    assert http.get(server.url(status=404), hooks=hooks).exception().response.status_code == 404
    assert len(server.log) == 5


def test_a_stream_that_cannot_seek_is_sent_once(http, server):
    source = http.get(server.url(size=100), stream=True).result().raw
    assert http.put(server.url(status=500), data=source).result().status_code == 500
    assert [len(arrival.body) for arrival in server.log] == [0, 100]


def test_a_streamed_final_error_keeps_its_raw_body(http, server):
    assert len(http.get(server.url(status=500, size=50), stream=True).result().raw.read()) == 50


def test_an_auth_with_a_handshake_shares_its_connection_with_nobody(client, server):
    def handshake(request):
        request.register_hook("response", lambda r, **_: r)
        return request

    http = client(1)
    for auth in (handshake, None, handshake, ("u", "p")):
        http.get(server.url(), auth=auth).result()
    assert server.connections == 2


def test_a_session_whose_overrides_would_be_skipped_is_refused(client):
    class Signing(requests.Session):
        def request(self, *args, **kwargs):
            pass

    with pytest.raises(TypeError, match="overrides request"):
        client(session=Signing())


def test_a_file_is_sent_from_where_it_was_at_the_call(http, server):
    file = io.BufferedReader(io.BytesIO(b"body"))
    http.pause()
    future = http.put(server.url(), data=file, timeout=PATIENCE / 4, retry=0)
    file.read(2)
    http.resume()
    assert future.result().json()["body"] == "body"
