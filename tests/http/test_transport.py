"""Workers share one TLS context for each identity."""

import ssl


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
