"""Transfers that are cut, against a real nginx and against servers that misbehave."""

import os
import random
import signal
import socket
import socketserver
import threading
from contextlib import suppress

import pytest

from priosched import Retry
from priosched.fetch import Item, fetch

from ..support import PATIENCE, Child, until
from .test_signed_links import AWS

DATA = random.Random(0).randbytes(6_000_000)
QUICK = Retry(1, base=0.001)


class Proxy(socketserver.ThreadingTCPServer):
    """It leads to a port. Once a connection has carried `limit` bytes, it calls `at_limit` and cuts it."""

    daemon_threads = True

    def __init__(self, port, limit, at_limit=lambda: None):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.limit, self.at_limit, self.carried = port, limit, at_limit, 0
        self.url = f"http://127.0.0.1:{self.server_address[1]}/file"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def finish_request(self, near, address):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)) as far:
            far.sendall(near.recv(65536).replace(b"keep-alive", b"close"))
            left = self.limit
            while left and (data := far.recv(min(left, 65536))):
                self.carried, left = self.carried + len(data), left - len(data)
                near.sendall(data)
            if not left:
                self.at_limit()

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()


def publish(real, data=DATA, time=1_000_000_000):
    (real.root / "file").write_bytes(data)
    os.utime(real.root / "file", (time, time))


def test_a_file_that_is_cut_again_and_again_finishes_and_spends_no_retry(real, tmp_path):
    publish(real)
    with Proxy(real.port, 1_500_000) as proxy:
        assert fetch([Item(proxy.url, path="file")], tmp_path, retry=QUICK).errors == {}
    assert (tmp_path / "file").read_bytes() == DATA
    assert proxy.carried <= 1.1 * len(DATA)
    assert os.listdir(tmp_path / ".priosched") == ["jobs.db"]


def test_to_resumes_in_its_retries_and_gives_a_whole_response(real, tmp_path, http):
    publish(real)
    with Proxy(real.port, 1_500_000) as proxy:
        response = http.get(proxy.url, to=tmp_path / "file", retry=QUICK).result(PATIENCE)
        assert http.get(proxy.url, to=tmp_path / "other", retry=0).exception(PATIENCE)
    assert (response.status_code, response.headers["Content-Length"]) == (200, str(len(DATA)))
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": DATA}


def test_a_later_run_goes_on_where_a_failed_one_stopped(real, tmp_path):
    publish(real)
    with Proxy(real.port, 4_000_000) as proxy:
        errors = [fetch([Item(proxy.url, path="file")], tmp_path, retry=0).errors for _ in range(2)]
    assert errors == [{proxy.url: "the connection closed after 3.9 of 6 MB"}, {}]
    assert (tmp_path / "file").read_bytes() == DATA


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_it_resumes_after_a_kill(real, tmp_path, gate, stop):
    publish(real)
    with Proxy(real.port, 4_000_000, gate) as proxy:
        child = Child(
            "from priosched.fetch import fetch; fetch(sys.argv[1:2], sys.argv[2])", proxy.url, tmp_path
        )
        until(lambda: any(path.stat().st_size > 3_800_000 for path in tmp_path.rglob("*.part")))
        child.send_signal(stop)
        child.finish()
        (name,) = fetch([proxy.url], tmp_path, retry=0).files.values()
    assert (tmp_path / name).read_bytes() == DATA
    assert proxy.carried <= 1.1 * len(DATA)


def test_a_file_that_changes_between_two_attempts_is_not_spliced(real, tmp_path):
    publish(real)
    with Proxy(real.port, 4_000_000, lambda: publish(real, DATA[::-1], 1_100_000_000)) as proxy:
        assert fetch([Item(proxy.url, path="file")], tmp_path, retry=Retry(base=0.001)).errors == {}
    assert (tmp_path / "file").read_bytes() == DATA[::-1]


BODY, OTHER, CUT = DATA[:400_000], DATA[400_000:800_000], 1 << 18
OLD = "Date: Mon, 01 Jan 2024 00:00:05 GMT\r\nLast-Modified: Mon, 01 Jan 2024 00:00:00 GMT"


def answer(status, headers, body, length=None):
    head = f"HTTP/1.1 {status} X\r\n{headers}\r\nContent-Length: {length or len(body)}\r\n"
    head += "Connection: close\r\n\r\n"
    return {"raw": [head.encode() + body, None]}


def with_no_length(headers, body, status=200):
    return {"raw": [f"HTTP/1.1 {status} X\r\n{headers}\r\nConnection: close\r\n\r\n".encode() + body, None]}


def part(start, end=400_000, headers='ETag: "a"', body=BODY, size=400_000, status=206):
    return answer(status, f"{headers}\r\nContent-Range: bytes {start}-{end - 1}/{size}", body[start:end])


@pytest.mark.parametrize(
    ("rest", "requests"),
    [
        pytest.param(lambda start: part(start), 2, id="the rest"),
        pytest.param(lambda start: answer(200, 'ETag: "a"', BODY), 2, id="it ignores Range"),
        pytest.param(lambda start: part(start - 1000), 2, id="an earlier start"),
        pytest.param(lambda start: part(start, min(start + 50_000, 400_000)), 4, id="a piece at a time"),
        pytest.param(lambda start: part(start + 1), 3, id="a later start"),
        pytest.param(lambda start: part(start, headers='ETag: "b"', body=OTHER), 3, id="it ignores If-Range"),
        pytest.param(lambda start: part(start, headers="X: y", body=OTHER), 3, id="no validator"),
        pytest.param(lambda start: part(start, body=OTHER, size=400_001), 3, id="another size"),
        pytest.param(lambda start: answer(206, 'ETag: "a"', BODY), 3, id="no Content-Range"),
        pytest.param(lambda start: part(start, status=200), 3, id="the rest with status 200"),
        pytest.param(lambda start: answer(200, 'ETag: "a"', BODY[start:]), 3, id="the rest, unlabelled"),
        pytest.param(lambda start: with_no_length('ETag: "a"', BODY[:CUT]), 3, id="no length, and cut"),
        pytest.param(lambda start: answer(204, 'ETag: "a"', b""), 3, id="204"),
        pytest.param(
            lambda start: with_no_length(
                f'ETag: "a"\r\nContent-Range: bytes {start}-399999/400000', BODY, 206
            ),
            3,
            id="too much",
        ),
        *[
            pytest.param(lambda start, status=status: answer(status, "X: y", b"no"), 3, id=str(status))
            for status in (400, 403, 405, 412, 416, 500, 501)
        ],
    ],
)
def test_whatever_comes_for_the_rest_the_file_is_right(serve, http, tmp_path, rest, requests):
    def rule(arrival):
        if "range" in arrival.headers:
            return rest(int(arrival.headers["range"][6:-1]))
        return answer(200, 'ETag: "a"', BODY[: CUT if len(server.log) == 1 else None], len(BODY))

    server = serve(rule=rule)
    assert http.get(server.url(), to=tmp_path / "file").result(PATIENCE).status_code == 200
    assert ((tmp_path / "file").read_bytes(), len(server.log)) == (BODY, requests)


@pytest.mark.parametrize(
    ("headers", "validator"),
    [
        ('ETag: "a"', '"a"'),
        (OLD, "Mon, 01 Jan 2024 00:00:00 GMT"),
        (f'ETag: W/"a"\r\n{OLD}', None),
        (OLD.replace("05", "00"), None),
        ("X: y", None),
    ],
)
def test_only_a_strong_validator_allows_a_resume(serve, http, tmp_path, headers, validator):
    server = serve(
        rule=lambda _: answer(200, headers, BODY[: CUT if len(server.log) == 1 else None], len(BODY))
    )
    http.get(server.url(), to=tmp_path / "file").result(PATIENCE)
    assert (server.log[1].headers.get("if-range"), "range" in server.log[1].headers) == (
        validator,
        bool(validator),
    )


def test_a_server_that_always_cuts_and_never_resumes_uses_up_the_retries(serve, http, tmp_path):
    server = serve(rule=lambda _: answer(200, 'ETag: "a"', BODY[:CUT], len(BODY)))
    assert http.get(server.url(), to=tmp_path / "file").exception(PATIENCE)
    assert (len(server.log), os.listdir(tmp_path)) == (5, [])


@pytest.mark.parametrize(
    ("query", "is_resumed"), [("id={}", False), ("sig={}", False), ("id=1&" + AWS, True)]
)
def test_a_redirect_to_another_query_is_another_file_unless_only_the_signature_is_new(
    serve, tmp_path, query, is_resumed
):
    def rule(arrival):
        if len(server.log) % 2:
            return answer(302, f"Location: /file?{query.format(len(server.log))}", b"")
        if "range" in arrival.headers:
            return part(int(arrival.headers["range"][6:-1]))
        return answer(200, 'ETag: "a"', BODY[: CUT if len(server.log) == 2 else None], len(BODY))

    server = serve(rule=rule)
    assert [fetch([server.url()], tmp_path, retry=0).fetched for _ in range(2)] == [0, 1]
    assert ("range" in server.log[3].headers) == is_resumed


def test_a_kill_while_a_complete_file_is_being_checked_does_not_lose_it(real, tmp_path):
    publish(real)
    script = """
        import os, priosched.fetch
        priosched.fetch.downloads.sha256_of = lambda path: os.kill(os.getpid(), 9)
        priosched.fetch.fetch(sys.argv[1:2], sys.argv[2])
    """
    with Proxy(real.port, 2 * len(DATA)) as proxy:
        Child(script, proxy.url, tmp_path).finish()
        result = fetch([proxy.url], tmp_path, retry=0)
    assert (result.fetched, (tmp_path / result.files[proxy.url]).read_bytes()) == (1, DATA)
    assert proxy.carried <= 1.1 * len(DATA)


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("REQUESTS_CA_BUNDLE", "missing.pem", "REQUESTS_CA_BUNDLE"),
        ("https_proxy", "http://127.0.0.1:x", "proxy"),
    ],
)
def test_a_wrong_setting_is_named_as_the_reason(tmp_path, monkeypatch, variable, value, reason):
    monkeypatch.setenv(variable, value)
    (why,) = fetch(["https://127.0.0.1:1/"], tmp_path, retry=0).errors.values()
    assert reason in why


FRAGMENTS = {
    "the tail with status 200": ('ETag: "a"', part(CUT, status=200)),
    "the tail with status 206": ("X: y", part(CUT)),
    "no length, and cut": ('ETag: "a"', with_no_length('ETag: "a"', BODY[:CUT])),
    "no length and no validator": ("X: y", with_no_length("X: y", BODY[:CUT])),
    "a shorter length": ('ETag: "a"', answer(200, 'ETag: "a"', BODY[:CUT])),
    "the tail of an unknown size": ("X: y", part(CUT, status=200, size="*")),
    "the validator is left out": ('ETag: "a"', with_no_length("X: y", BODY[:CUT])),
    "the validator is weakened": ('ETag: "a"', with_no_length('ETag: W/"a"', BODY[:CUT])),
    "204": ('ETag: "a"', answer(204, "X: y", b"")),
}


@pytest.mark.parametrize("name", FRAGMENTS)
def test_a_server_that_never_sends_the_whole_file_gives_an_error_and_no_file(serve, http, tmp_path, name):
    headers, later = FRAGMENTS[name]
    server = serve(rule=lambda _: later if server.log[1:] else answer(200, headers, BODY[:CUT], len(BODY)))
    assert http.get(server.url(), to=tmp_path / "file").exception(PATIENCE)
    server.log.clear()
    assert fetch([Item(server.url(), path="file")], tmp_path, retry=QUICK).errors
    assert not (tmp_path / "file").exists()


def test_the_size_is_still_known_in_the_next_run(serve, tmp_path):
    headers, later = FRAGMENTS["no length, and cut"]
    server = serve(rule=lambda _: later if server.log[1:] else answer(200, headers, BODY[:CUT], len(BODY)))
    fetch([server.url()], tmp_path, retry=0)
    assert fetch([server.url()], tmp_path, retry=0).errors == {
        server.url(): "the server sent 262,144 bytes of a file that has 400,000"
    }


def test_a_file_that_has_changed_may_have_another_size_and_no_length(serve, http, tmp_path):
    first, later = answer(200, 'ETag: "a"', BODY[:CUT], len(BODY)), with_no_length('ETag: "b"', b"new")
    server = serve(rule=lambda _: later if server.log[1:] else first)
    http.get(server.url(), to=tmp_path / "file").result(PATIENCE)
    assert (tmp_path / "file").read_bytes() == b"new"


def test_a_later_run_finishes_although_the_server_refuses_range(serve, tmp_path):
    def rule(arrival):
        if "range" in arrival.headers:
            return {"status": 403}
        return answer(200, 'ETag: "a"', BODY[: None if server.log[1:] else CUT], len(BODY))

    server = serve(rule=rule)
    assert [fetch([Item(server.url(), path="a")], tmp_path, retry=0).fetched for _ in range(2)] == [0, 1]
    assert (tmp_path / "a").read_bytes() == BODY


@pytest.mark.parametrize("errors", [[503], [429], [500, 500]], ids=str)
def test_an_error_that_is_not_about_range_keeps_what_was_saved(serve, http, tmp_path, errors):
    plans = [
        answer(200, 'ETag: "a"', BODY[:CUT], len(BODY)),
        *({"status": each} for each in errors),
        part(CUT),
    ]
    server = serve(rule=lambda _: plans[len(server.log) - 1])
    http.get(server.url(), to=tmp_path / "file").result(PATIENCE)
    assert (server.log[-1].headers["range"], (tmp_path / "file").read_bytes()) == (f"bytes={CUT}-", BODY)


def test_a_content_encoding_that_is_no_compression_allows_a_resume(serve, http, tmp_path):
    headers = 'ETag: "a"\r\nContent-Encoding: UTF-8'
    plans = [answer(200, headers, BODY[:CUT], len(BODY)), part(CUT, headers=headers)]
    server = serve(rule=lambda _: plans[len(server.log) - 1])
    http.get(server.url(), to=tmp_path / "file").result(PATIENCE)
    assert (tmp_path / "file").read_bytes() == BODY


def test_a_hook_may_replace_the_body_that_is_saved(server, http, tmp_path):
    def shorten(response, **_):
        response._content = response.content[:3]

    http.get(server.url(size=100), to=tmp_path / "file", hooks={"response": shorten}).result(PATIENCE)
    assert (tmp_path / "file").stat().st_size == 3


@pytest.mark.parametrize(
    "refusal", [{"status": 502}, {"fault": "reset"}, {"status": 302, "to": "/error?status=403"}], ids=str
)
def test_however_the_server_refuses_range_a_later_run_finishes(serve, tmp_path, refusal):
    def rule(arrival):
        if "range" in arrival.headers or arrival.path == "/error":
            return {} if arrival.path == "/error" else refusal
        return answer(200, 'ETag: "a"', BODY[: None if server.log[1:] else CUT], len(BODY))

    items = [Item((server := serve(rule=rule)).url(), path="a")]
    fetch(items, tmp_path, retry=0)
    assert fetch(items, tmp_path, retry=Retry(base=0.001)).errors == {}
    assert (tmp_path / "a").read_bytes() == BODY


def test_a_204_does_not_empty_a_file_that_to_names(server, http, tmp_path):
    (tmp_path / "file").write_text("good")
    assert http.get(server.url(status=204, size=0), to=tmp_path / "file").result(PATIENCE).status_code == 204
    assert (tmp_path / "file").read_text() == "good"
