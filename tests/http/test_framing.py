"""No caller gets an interim response, or the answer to another request."""

import sys
import time

import pytest
import requests
from requests.adapters import BaseAdapter, HTTPAdapter

from ..support import in_thread


def answer(body):
    return b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)


def after_interim(*statuses):
    """A rule that answers with the request's path, a moment after the interim responses."""
    interim = [b"HTTP/1.1 %d Wait\r\nLink: </a.css>\r\n\r\n" % status for status in statuses]
    return lambda arrival: {"raw": [*interim, lambda: time.sleep(0.02), answer(arrival.path.encode())]}


def with_adapter(adapter):
    session = requests.Session()
    session.mount("http://", adapter)
    return session


@pytest.mark.parametrize("statuses", [(103,), (102, 102), (100, 103), (199,)], ids=str)
@pytest.mark.parametrize("retries", [0, 2], ids=["default adapter", "own adapter"])
def test_interim_responses_are_skipped(client, serve, statuses, retries):
    server = serve(rule=after_interim(*statuses))
    http = client(1, session=with_adapter(HTTPAdapter(max_retries=retries)))
    responses = [http.post(server.url(f"/{n}")).result() for n in range(3)]
    assert [(each.status_code, each.text) for each in responses] == [(200, "/0"), (200, "/1"), (200, "/2")]
    assert "Link" not in responses[0].headers
    assert server.connections == 1


def test_an_interim_response_from_an_adapter_that_cannot_be_corrected_is_an_error(client, serve):
    class Wrapper(BaseAdapter):
        inner = HTTPAdapter()

        def send(self, request, **settings):
            return self.inner.send(request, **settings)

    server, http = serve(rule=after_interim(103)), client(1, session=with_adapter(Wrapper()), retry=0)
    errors = [http.get(server.url(f"/{n}")).exception() for n in range(2)]
    assert all("status 103" in str(error) for error in errors)
    assert server.connections == 2


@pytest.mark.parametrize("head", [b"101 Switching", b"204 None\r\nContent-Length: 43"])
def test_bytes_that_follow_a_response_with_no_body_reach_nobody(client, serve, head):
    first = [b"HTTP/1.1 %b\r\n\r\n" % head, lambda: time.sleep(0.2), answer(b"stray")]
    server, http = serve(rule=lambda arrival: {"raw": first} if arrival.path == "/first" else {}), client(1)
    http.get(server.url("/first")).result()
    assert http.get(server.url("/second")).result().text != "stray"


def test_the_answer_to_the_surplus_of_a_growing_upload_reaches_nobody(client, serve, tmp_path):
    server, http, path = serve(), client(1), tmp_path / "log"
    path.write_bytes(b"first line")
    with path.open("rb") as file:
        http.pause()
        upload = http.put(server.url(), data=file)
        with path.open("ab") as writer:
            writer.write(b"GET /surplus HTTP/1.1\r\nX: ")  # which the next request would complete
        http.resume()
        upload.result()
    assert http.get(server.url("/mine")).result().json()["target"] == "/mine"


@pytest.mark.parametrize("retries", [0, 2], ids=["default adapter", "own adapter"])
def test_a_whole_response_survives_another_thread_closing_its_connection(client, server, retries):
    """The connection is back in its pool at the body's last byte, before the response has been closed."""
    closed = []

    def close_the_connection_meanwhile(response, **_):
        connection = response.raw.connection

        def on_event(frame, event, _):
            if event == "call" and frame.f_code.co_name == "flush":  # the response's `close` calls it
                sys.setprofile(None)
                in_thread(connection.close).join()
                closed.append(connection.sock is None)

        sys.setprofile(on_event)

    http = client(1, session=with_adapter(HTTPAdapter(max_retries=retries)))
    future = http.post(server.url(text="whole"), hooks={"response": close_the_connection_meanwhile})
    assert future.result().text == "whole"
    assert closed == [True]


OK, CHUNKS = b"HTTP/1.1 200 OK\r\n", b"4\r\nbody\r\n0\r\n\r\n"
RESPONSES = {
    "folded": OK + b"A: 1\r\n  2\r\n\t3\r\nContent-Length: 4\r\n\r\nbody",
    "spaces": OK + b"A:1 \r\nB:\t 2\r\nC:\r\nContent-Length:  4 \r\n\r\nbody",
    "bare newlines": b"HTTP/1.1 200 OK\nA: 1\nContent-Length: 4\n\nbody",
    "not ASCII": OK + b"A: \xe9\x85\x0cB: \xa0\r\nContent-Length: 4\r\n\r\nbody",
    "twice": OK + b"A: 1\r\na: 2:3\r\nContent-Length: 4\r\nContent-Length: 4\r\n\r\nbody",
    "two lengths": OK + b"Content-Length: 4\r\nContent-Length: 2\r\n\r\nbody",
    "multipart": OK + b"Content-Type: multipart/mixed; boundary=x\r\nContent-Length: 4\r\n\r\nbody",
    "no reason or header": b"HTTP/1.1 200\r\n\r\nbody",
    "chunks and a length": OK + b"Content-Length: 2\r\nTransfer-Encoding: Chunked\r\n\r\n" + CHUNKS,
    "too many headers": OK + b"A: 1\r\n" * 101 + b"\r\n",
    "too long a header": OK + b"A: " + b"1" * 70_000 + b"\r\n\r\n",
    "not HTTP": b"220 ready\r\n\r\n",
    "HTTP/2": b"HTTP/2 200 OK\r\n\r\n",
    "HTTP/1.0": b"HTTP/1.0 200 OK\r\nContent-Length: 4\r\n\r\nbody",
    "HTTP/1.0, kept alive": b"HTTP/1.0 200 OK\r\nConnection: keep-alive\r\nContent-Length: 4\r\n\r\nbody",
    "close": OK + b"Connection: Close\r\nContent-Length: 4\r\n\r\nbody",
    "204": b"HTTP/1.1 204 None\r\n\r\n",
    "304": b"HTTP/1.1 304 Same\r\nContent-Length: 4\r\n\r\n",
    **{
        f"length {n}": OK + b"Content-Length: %b\r\n\r\nbody" % n.encode()
        for n in ("-1", "x", "+2", "02", "")
    },
}


@pytest.mark.parametrize("method", ["GET", "HEAD"])
@pytest.mark.parametrize("name", RESPONSES)
def test_a_response_is_read_as_requests_reads_it(http, serve, method, name):
    url = serve(rule=lambda arrival: {"raw": [RESPONSES[name], None]}).url()

    def outcome(send):
        try:
            r = send()
        except requests.RequestException as error:
            return type(error)
        return (
            r.status_code,
            r.reason,
            r.raw.version,
            r.headers,
            r.content,
            r.raw._original_response.will_close,
        )

    theirs = outcome(lambda: requests.request(method, url))
    assert outcome(http.request(method, url, retry=0).result) == theirs


@pytest.mark.parametrize("kept", range(1, len(OK + b"A: 1\r\n\r\n")))
def test_a_cut_anywhere_before_the_body_is_an_error(http, serve, kept):
    server = serve(rule=lambda arrival: {"raw": [(OK + b"A: 1\r\n\r\n")[:kept], None]})
    assert isinstance(http.get(server.url(), retry=0).exception(), requests.ConnectionError)


def test_a_line_that_is_no_header_hides_none_of_the_later_ones(http, serve):
    server = serve(rule=lambda arrival: {"raw": [OK + b"Not a header\r\nContent-Length: 2\r\n\r\nok", None]})
    assert http.get(server.url()).result().headers == {"Content-Length": "2"}


def test_the_debug_level_of_http_client_shows_the_headers(http, server, monkeypatch, capsys):
    monkeypatch.setattr("http.client.HTTPConnection.debuglevel", 1)
    http.get(server.url(h="X-Shown:yes")).result()
    assert "header: X-Shown: yes" in capsys.readouterr().out
