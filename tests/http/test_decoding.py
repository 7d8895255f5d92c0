"""Compressed bodies arrive whole or fail, and gzip files are saved packed."""

import gzip
import random
import zlib

import brotli
import pytest
import requests

DATA = random.Random(0).randbytes(150_000).hex().encode()
PACKED = gzip.compress(DATA)
ENCODINGS = {
    "gzip": PACKED,
    "deflate": zlib.compress(DATA),
    "br": brotli.compress(DATA, quality=1),
    "gzip, br": brotli.compress(PACKED, quality=1),
}
FRAMINGS = ("length", "chunked", "close")


def framed(body, encoding, framing="length"):
    """The steps of a response whose framing is intact, whatever its body is."""
    head = b"HTTP/1.1 200 OK\r\nContent-Encoding: %b\r\n" % encoding.encode()
    if framing == "length":
        return [head + b"Content-Length: %d\r\n\r\n" % len(body), body]
    if framing == "close":
        return [head + b"Connection: close\r\n\r\n", body, None]
    parts = [part for part in (body[:1], body[1:-1], body[1:][-1:]) if part]
    chunks = [b"%x\r\n%b\r\n" % (len(part), part) for part in parts]
    return [head + b"Transfer-Encoding: chunked\r\n\r\n", *chunks, b"0\r\n\r\n"]


@pytest.fixture
def url_of(serve):
    return lambda *args, path="/": serve(rule=lambda arrival: {"raw": framed(*args)}).url(path)


@pytest.mark.parametrize("framing", FRAMINGS)
@pytest.mark.parametrize("encoding", ENCODINGS)
class TestEachEncodingAndFraming:
    def test_a_whole_body_is_decoded(self, http, url_of, encoding, framing):
        assert http.get(url_of(ENCODINGS[encoding], encoding, framing)).result().content == DATA

    def test_an_empty_body_is_accepted_only_if_its_framing_says_so(self, http, url_of, encoding, framing):
        future = http.get(url_of(b"", encoding, framing), retry=0)
        if framing == "close":
            assert isinstance(future.exception(), requests.RequestException)
        else:
            assert future.result().content == b""

    @pytest.mark.parametrize("kept", [1, 50_000, -1])
    def test_a_cut_body_is_an_error(self, http, url_of, encoding, framing, kept):
        error = http.get(url_of(ENCODINGS[encoding][:kept], encoding, framing), retry=0).exception()
        assert isinstance(error, requests.RequestException)


@pytest.mark.parametrize("framing", FRAMINGS)
@pytest.mark.parametrize("tail", [b"\n", b"\r\n", bytes(3000), b"<!-- cached -->"], ids=len)
def test_bytes_after_a_whole_gzip_body_are_ignored(http, url_of, framing, tail):
    assert http.get(url_of(PACKED + tail, "gzip", framing)).result().content == DATA


def test_every_gzip_member_is_decoded(http, url_of):
    assert http.get(url_of(PACKED * 2, "gzip")).result().content == DATA * 2


@pytest.mark.parametrize("second", [PACKED[:1], PACKED[:500], PACKED[:-8] + bytes(8)], ids=len)
def test_a_cut_or_damaged_second_member_is_an_error(http, url_of, second):
    assert isinstance(http.get(url_of(PACKED + second, "gzip")).exception(), requests.RequestException)


def test_a_cut_inner_encoding_is_an_error(http, url_of):
    url = url_of(brotli.compress(PACKED[:5000]), "gzip, br")
    assert isinstance(http.get(url).exception(), requests.RequestException)


def test_a_cut_body_is_an_error_for_a_hook_that_reads_it(http, url_of):
    future = http.get(url_of(PACKED[:5000], "gzip"), hooks={"response": lambda r, **_: r.content and None})
    assert isinstance(future.exception(), requests.RequestException)


def test_a_cut_body_is_an_error_for_a_caller_who_streams_it(http, url_of):
    response = http.get(url_of(PACKED[:5000], "gzip"), stream=True).result()
    with pytest.raises(requests.RequestException):
        list(response.iter_content(1000))


@pytest.mark.parametrize(("path", "name"), [("/data.csv.gz?v=1", "f"), ("/download", "data.TGZ")])
@pytest.mark.parametrize(
    ("body", "encoding"),
    [(PACKED, "gzip"), (gzip.compress(PACKED), "gzip"), (brotli.compress(PACKED, quality=1), "br")],
    ids=["labelled", "compressed again", "brotli on top"],
)
def test_a_gzip_file_is_saved_packed(http, url_of, tmp_path, path, name, body, encoding):
    http.get(url_of(body, encoding, "chunked", path=path), to=tmp_path / name).result()
    assert (tmp_path / name).read_bytes() == PACKED


def test_a_cut_gzip_file_is_not_saved(http, url_of, tmp_path):
    future = http.get(url_of(PACKED[:5000], "gzip", "close"), to=tmp_path / "data.gz")
    assert isinstance(future.exception(), requests.RequestException)
    assert not list(tmp_path.iterdir())


def test_a_range_of_a_gzip_file_is_saved_as_it_is(http, serve, tmp_path):
    head, part = framed(PACKED[:100], "gzip")
    server = serve(rule=lambda arrival: {"raw": [head.replace(b"200", b"206"), part]})
    http.get(server.url(), to=tmp_path / "part.gz", headers={"Range": "bytes=0-99"}).result()
    assert (tmp_path / "part.gz").read_bytes() == part


def test_the_name_of_a_redirect_on_the_way_does_not_keep_a_download_packed(http, server, tmp_path):
    middle = server.url("/middle.gz", status=302, to=server.url("/end.txt", text="plain", gzip=1))
    http.get(server.url("/start", status=302, to=middle), to=tmp_path / "out.txt").result()
    assert (tmp_path / "out.txt").read_bytes() == b"plain"


@pytest.mark.parametrize("status", [500, 505, 507])
def test_a_download_starts_again_if_only_its_range_gets_an_error(http, serve, tmp_path, status):
    server = serve(rule=lambda arrival: {"status": status} if "range" in arrival.headers else {})
    http.get(server.url(fault="cut", times=1, size=500_000, h='ETag:"1"'), to=tmp_path / "out").result()
    assert (tmp_path / "out").stat().st_size == 500_000
