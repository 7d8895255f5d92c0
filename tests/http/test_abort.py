"""Aborts. Each fault outlasts the test's patience, so a worker that comes back was aborted."""

import signal
import socket
import ssl
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import requests

from priosched import TaskTimeout
from priosched.http.connections import AbortHandle

from ..server import content
from ..support import PATIENCE, Child, until

FOREVER = {"timeout": 1000, "retry": 0}


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener:
        yield listener


def assert_freed(http, future):
    assert http.cancel(future) and future.cancelled()
    until(lambda: http.pending == 0)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_abort_while_connecting(http, listener, scheme):
    calls = []
    http.on("sent", lambda event: calls.append(event.task))
    with ExitStack() as stack:
        for _ in range(4):  # fill the backlog, so that the next SYN goes unanswered
            filler = stack.enter_context(socket.socket())
            filler.setblocking(False)
            filler.connect_ex(listener.getsockname())
        future = http.get(f"{scheme}://127.0.0.1:{listener.getsockname()[1]}", **FOREVER)
        until(lambda: calls and calls[0]._transfer and calls[0]._transfer.abort_handle._connection)
        assert not calls[0]._transfer.abort_handle.sent
        assert_freed(http, future)


def test_abort_in_the_handshake(http, listener):
    future = http.get(f"https://127.0.0.1:{listener.getsockname()[1]}", **FOREVER)
    with listener.accept()[0] as accepted:
        assert accepted.recv(1) == b"\x16"
        assert_freed(http, future)


@pytest.mark.parametrize("route", ["http", "https", "https by proxy"])
@pytest.mark.parametrize(
    "plan",
    [{"fault": f} for f in ("unread", "hang", "drip-headers", "drip")]
    + [{"fault": "drip", "framing": "close"}],
    ids=str,
)
def test_abort_in_the_upload_the_headers_or_the_body(client, serve, ca, route, plan):
    http, server = client(1), serve(tls=route != "http")
    options = {
        "verify": ca.path,
        "proxies": {"all": serve(tunnel_to=server).base} if "proxy" in route else None,
    }
    http.get(server.url(), **options).result()
    data = bytes(30_000_000 if plan["fault"] == "unread" else 1)
    future = http.put(server.url(size=5000, **plan), data=data, **options, **FOREVER)
    until(lambda: len(server.log) == 2 and ("drip" not in plan["fault"] or server.log[1].status))
    assert_freed(http, future)
    assert http.get(server.url("/next", size=99), **options, retry=0).result().content == content("/next", 99)


@pytest.mark.parametrize("limit", ["attempt_timeout", "total_timeout"])
def test_a_time_limit_ends_a_drip_and_is_never_a_short_200(http, server, clock, limit):
    future = http.get(server.url(fault="drip", framing="close", size=5000), **FOREVER, **{limit: 0.1})
    until(lambda: server.log and server.log[0].status)
    clock.start()
    assert isinstance(future.exception(PATIENCE), TaskTimeout)
    until(lambda: http.pending == 0)


@pytest.mark.parametrize(
    "plan",
    [
        {"fault": "cut-headers"},
        {"fault": "cut", "framing": "chunked"},
        {"fault": "cut", "framing": "close", "gzip": 1},
    ],
    ids=str,
)
def test_a_cut_off_answer_is_an_error(http, server, plan):
    assert isinstance(http.get(server.url(**plan), retry=0).exception(), requests.RequestException)


@pytest.mark.parametrize("tls", [False, True])
def test_a_late_abort_never_harms_the_next_request(client, serve, ca, racy, tls):
    http, server = client(2), serve(tls=tls)
    for n in range(150):
        doomed = http.get(server.url(f"/doomed/{n}"), verify=ca.path, retry=0)
        others = [http.post(server.url(f"/{n}/{i}", size=99), verify=ca.path, retry=0) for i in range(2)]
        time.sleep(n % 30 / 10_000)
        http.cancel(doomed)
        assert [other.result().content for other in others] == [content(f"/{n}/{i}", 99) for i in range(2)]


def test_in_a_dns_look_up_the_future_still_settles_and_nothing_is_sent(http, server, gate, monkeypatch):
    look_up = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args: (gate(), look_up(*args))[1])
    future = http.post(server.url())
    gate.reached()
    assert http.cancel(future) and http.join(PATIENCE / 2)
    gate.open()
    until(lambda: http.pending == 0)
    assert server.connections == 0


def test_ctrl_c_ends_transfers_and_leaves_no_partial_file(server, tmp_path):
    script = """
        from priosched import RequestScheduler
        with RequestScheduler(4) as http:
            for n in range(50):
                http.get(sys.argv[1], to=str(n))
    """
    child = Child(script, server.url(fault="drip", size=5000), cwd=tmp_path)
    until(lambda: len(list(tmp_path.iterdir())) == 4)
    child.send_signal(signal.SIGINT)
    child.finish(timeout=PATIENCE)
    assert child.returncode != 0 and not list(tmp_path.iterdir()) and len(server.log) == 4


def test_an_aborted_tls_write_leaves_no_error_for_the_threads_next_read(serve, ca):
    server, context = serve(tls=True), ssl.create_default_context(cafile=ca.path)

    def connect():
        sock = socket.create_connection(server.server_address, PATIENCE)
        return context.wrap_socket(sock, server_hostname=server.host)

    for _ in range(10):
        with connect() as doomed, connect() as next_one:
            handle = AbortHandle()
            with pytest.raises(OSError), handle:
                handle.attach(SimpleNamespace(), doomed, sending=True)
                handle.abort()
                doomed.send(b"x")
            next_one.send(b"GET /?wait=0.005 HTTP/1.1\r\n\r\n")
            assert next_one.recv(12) == b"HTTP/1.1 200"


def test_a_slow_hook_does_not_delay_the_abort_of_a_timed_out_request(http, server, gate, clock):
    http.on("error", lambda event: gate())
    http.get(server.url("/first", fault="hang"), total_timeout=0.1)
    until(lambda: server.log)
    clock.advance(0.25)
    gate.reached()
    http.get(server.url("/second", fault="hang"), attempt_timeout=0.2, **FOREVER)
    until(lambda: len(server.log) == 2)
    clock.start()
    until(lambda: server.log[1].ended)
