"""Workers share one TLS context for each identity."""

import ssl

import pytest
from requests.exceptions import SSLError
from urllib3.contrib import pyopenssl


def test_a_new_connection_does_not_rewrite_the_shared_contexts_protocols(http, serve, ca, monkeypatch):
    """OpenSSL would free the old list while another worker's handshake may be copying it."""
    server, offered, set_protocols = serve(tls=True), [], ssl.SSLContext.set_alpn_protocols

    def spy(context, protocols):
        offered.append(protocols)
        set_protocols(context, protocols)

    monkeypatch.setattr(ssl.SSLContext, "set_alpn_protocols", spy)
    for _ in range(3):
        assert http.get(server.url(framing="close"), verify=ca.path).result().ok
    assert (server.connections, offered) == (3, [["http/1.1"]])


@pytest.fixture
def with_pyopenssl():
    pyopenssl.inject_into_urllib3()
    yield
    pyopenssl.extract_from_urllib3()


def test_every_connection_works_and_is_verified_with_pyopenssl(with_pyopenssl, http, serve, ca):
    server, cert = serve(tls=True), ca.client_cert("client.example.com")
    for connection in ("close", "close", "keep-alive", "keep-alive"):
        future = http.get(server.url(), headers={"Connection": connection}, verify=ca.path, cert=cert)
        assert future.result().json()["client"] == "client.example.com"
    assert server.connections == 3
    assert isinstance(http.get(server.url()).exception(), SSLError)
