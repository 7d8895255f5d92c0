"""Redirects to signed links that expire."""

import itertools
import time

import pytest

from priosched import Limit
from priosched.fetch import fetch

from ..server import content
from ..support import until


@pytest.fixture
def site(serve, monkeypatch):
    """Makes a site that redirects to links on a second host, which live for `lifetime` seconds."""
    # With a late thread, so short a life can end on the way, while the client still takes the link for fresh.
    monkeypatch.setattr("priosched.http.signatures._FRESH_SECONDS", 0)

    def site(lifetime, transfer, refusal=403):
        def storage_rule(arrival):
            expired = time.monotonic() > float(arrival.target.rpartition("=")[2])
            return {"status": refusal} if expired else {"size": 100, "wait": transfer}

        def site_rule(arrival):
            return {"status": 302, "to": storage.url(arrival.path, expires=time.monotonic() + lifetime)}

        storage = serve("127.0.0.2", rule=storage_rule)
        return serve(rule=site_rule), storage

    return site


@pytest.mark.parametrize("refusal", [400, 403, 410])
def test_links_that_expire_in_the_queue_cost_no_file(site, tmp_path, refusal):
    front, storage = site(lifetime=0.5, transfer=0.1, refusal=refusal)
    result = fetch([front.url(f"/{n}") for n in range(60)], tmp_path, per_host=3)
    assert result.errors == {}
    assert (tmp_path / result.files[front.url("/59")]).read_bytes() == content("/59", 100)
    assert sum(arrival.status == 200 for arrival in storage.log) == 60


def test_links_that_are_shorter_lived_than_a_transfer_cost_no_response(site, client):
    front, storage = site(lifetime=0.3, transfer=0.4)
    http = client(limits={storage.host: Limit(concurrency=1)})
    responses = [future.result() for future in [http.get(front.url(f"/{n}")) for n in range(6)]]
    assert [(each.status_code, len(each.history)) for each in responses] == [(200, 1)] * 6


def after_a_wait(http, method, url, host):
    http.pause(key=host)
    future = http.request(method, url)
    until(lambda: http.metrics().keys[host].size)
    time.sleep(0.25)
    http.resume(key=host)
    return future.result()


def test_a_refusal_stands_if_the_link_is_still_the_same(http, server, serve):
    target = serve("127.0.0.2")
    response = after_a_wait(http, "GET", server.url(status=302, to=target.url(status=404)), target.host)
    assert (response.status_code, len(response.history)) == (404, 1)
    assert (len(server.log), len(target.log)) == (2, 1)


def test_a_post_is_not_sent_again_for_a_new_link(http, server, serve):
    target = serve("127.0.0.2")
    response = after_a_wait(http, "POST", server.url(status=303, to=target.url(status=403)), target.host)
    assert (response.status_code, len(server.log)) == (403, 1)


def test_renewals_end_if_no_link_is_ever_accepted(client, serve):
    target, numbers = serve("127.0.0.2"), itertools.count()
    front = serve(rule=lambda arrival: {"status": 302, "to": target.url(status=403, n=next(numbers))})
    http = client(limits={target.host: Limit(rate=2)})
    http.get(target.url()).result()  # which spends the first token
    assert http.get(front.url()).result().status_code == 403
    assert len(front.log) <= 4
