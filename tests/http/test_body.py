import tracemalloc

import pytest
import requests

from priosched import ResponseTooLarge

from ..server import content
from ..support import until


@pytest.mark.parametrize("plan", [{}, {"gzip": 1}, {"framing": "chunked"}, {"framing": "close"}], ids=str)
def test_a_decoded_body_over_max_bytes_fails_once(client, server, plan):
    http = client(max_bytes=100_000)
    assert http.get(server.url(size=100_000, **plan)).result().content == content("/", 100_000)
    assert isinstance(http.get(server.url(size=100_001, **plan)).exception(), ResponseTooLarge)
    assert len(server.log) == 2 and http.head(server.url(size=200_000)).result().ok


def test_a_download_has_no_size_limit_and_constant_memory(client, server, tmp_path):
    tracemalloc.start()
    response = client(max_bytes=10).get(server.url(size=30_000_000), to=tmp_path / "big").result()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert response.ok and response.content == b"" and peak < 5_000_000
    assert (tmp_path / "big").read_bytes() == content("/", 30_000_000)


def test_a_file_appears_whole_or_not_at_all(http, server, tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    assert http.get(server.url(status=404), to=path).result().json()["method"] == "GET"
    assert isinstance(http.get(server.url(fault="cut"), to=path).exception(), requests.RequestException)
    future = http.get(server.url(fault="drip", framing="close", size=1000), to=path)
    until(lambda: len(list(tmp_path.iterdir())) == 2)
    http.cancel(future)
    until(lambda: not http.pending and list(tmp_path.iterdir()) == [path])
    assert path.read_text() == "old"
    http.get(server.url(fault="cut", times=1, size=5000, gzip=1), to=path).result()
    assert path.read_bytes() == content("/", 5000)


def test_a_bad_destination_fails_before_anything_is_sent(http, server, tmp_path):
    assert isinstance(http.post(server.url(), to=tmp_path / "no" / "f").exception(), FileNotFoundError)
    assert "not a file" in str(http.post(server.url(), to=tmp_path).exception()) and not server.log


def test_the_bodies_of_redirects_count_towards_max_bytes(client, server):
    url = server.url(size=600, status=302, to=server.url(size=600, status=302, to=server.url(size=1)))
    assert client(max_bytes=1201).get(url).result().ok
    assert isinstance(client(max_bytes=1200).get(url).exception(), ResponseTooLarge)
