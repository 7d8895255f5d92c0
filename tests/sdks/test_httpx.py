"""Functions that return a response of httpx."""

import io

import pytest

from priosched import Retry

from ..support import PATIENCE

httpx = pytest.importorskip("httpx")


@pytest.mark.parametrize(
    ("method", "status", "body", "expected"),
    [
        ("GET", 502, lambda: {}, 200),
        ("POST", 429, lambda: {"json": [1]}, 200),
        ("POST", 502, lambda: {"json": [1]}, 502),
        ("PUT", 429, lambda: {"files": {"f": io.BytesIO(b"x")}}, 429),
        (
            "PUT",
            429,
            lambda: {"content": iter([b"{}"]), "headers": {"Content-Type": "application/json"}},
            429,
        ),
    ],
)
def test_it_is_retried_if_that_is_safe(make, server, method, status, body, expected):
    url, keywords = server.url(status=status, times=1), body()
    future = make(1, retry=Retry(base=0)).schedule(lambda: httpx.request(method, url, **keywords))
    assert future.result(PATIENCE).status_code == expected


def test_a_post_is_not_sent_again_when_the_page_that_it_leads_to_is_refused(make, server):
    url = server.url("/pay", status=303, to=server.url("/receipt", status=429))
    future = make(1, retry=Retry(base=0)).schedule(lambda: httpx.post(url, follow_redirects=True))
    assert (future.result(PATIENCE).status_code, len(server.log)) == (429, 2)


def test_a_discarded_stream_is_closed(make, server):
    url = server.url(status=502, times=2, size=100_000)
    with httpx.Client(limits=httpx.Limits(max_connections=1)) as client:
        future = make(1, retry=Retry(base=0)).submit(
            client.send, client.build_request("GET", url), stream=True
        )
        assert len(future.result(PATIENCE).read()) == 100_000
