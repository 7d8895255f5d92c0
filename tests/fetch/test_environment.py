"""Proxies, private CAs and netrc, set up as docs/fetch.md says."""

from base64 import b64encode

import pytest

from priosched.fetch import fetch


def test_downloads_go_through_the_proxy_unless_no_proxy_names_their_host(serve, ca, tmp_path, monkeypatch):
    plain, secure, exempt = serve(), serve(tls=True), serve("127.0.0.2")
    proxy = serve(tunnel_to=secure)
    for name in ("HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.setenv(name, proxy.base)
    monkeypatch.setenv("NO_PROXY", exempt.host)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", ca.path)
    assert fetch([plain.url(), secure.url(), exempt.url()], tmp_path, retry=0).fetched == 3
    assert sorted((arrival.method, arrival.target) for arrival in proxy.log) == [
        ("CONNECT", f"{secure.host}:{secure.port}"),
        ("GET", plain.url()),
    ]
    assert [len(server.log) for server in (plain, secure, exempt)] == [0, 1, 1]


def test_a_private_ca_is_trusted_once_the_bundle_names_it(serve, ca, tmp_path, monkeypatch):
    url = serve(tls=True).url()
    assert "certificate was not accepted" in fetch([url], tmp_path).errors[url]
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", ca.path)
    assert fetch([url], tmp_path).fetched == 1


@pytest.mark.parametrize("variable", ["HOME", "NETRC"])
def test_netrc_logs_in_to_its_host_in_place_of_a_header(serve, tmp_path, monkeypatch, variable):
    known, other, netrc = serve(), serve("127.0.0.2"), tmp_path / ".netrc"
    netrc.write_text(f"machine {known.host} login ada password made-up\n")
    monkeypatch.delenv("NETRC")
    monkeypatch.setenv(variable, str(tmp_path if variable == "HOME" else netrc))
    fetch([known.url(), other.url()], tmp_path / "out", headers_for={"*": {"Authorization": "Bearer t"}})
    assert known.log[0].headers["authorization"] == f"Basic {b64encode(b'ada:made-up').decode()}"
    assert other.log[0].headers["authorization"] == "Bearer t"
