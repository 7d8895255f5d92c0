import pytest

from priosched import Limit, RetryAfter
from priosched.http.adaptive import AdaptiveLimiter, retry_after

from ..server import Quota
from ..support import PATIENCE, until


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("120", 120),
        (" 1.5 ", 1.5),
        ("9" * 400, 1e9),
        ("Sun, 06 Nov 1994 08:49:37 GMT", 7),
        ("Sunday, 06-Nov-94 08:49:37 GMT", 7),
        ("Sun Nov  6 08:49:37 1994", 7),
        ("Sun, 06 Nov 1994 08:00:00 GMT", 0),
        *[(junk, None) for junk in ("-1", "soon", "", "nan", "inf", "²")],
    ],
)
def test_retry_after_is_seconds_or_a_date_on_the_servers_clock(text, seconds):
    assert retry_after({"Retry-After": text, "Date": "Sun, 06 Nov 1994 08:49:30 GMT"}) == seconds


@pytest.mark.parametrize(
    ("plan", "pause"),
    [
        ({"status": 429, "h": "Retry-After:0.3"}, 0.3),
        ({"status": 503, "h": "Retry-After:0.3"}, 0.3),
        ({"status": 429}, 1),
    ],
)
def test_a_refusal_pauses_its_host(http, server, plan, pause):
    assert http.get(server.url(**plan), retry=0).result().status_code == plan["status"]
    assert http.get(server.url()).result().ok
    assert len(server.log) == 2 and server.log[1].time - server.log[0].time >= pause


def test_a_paused_host_holds_no_worker(client, server, serve):
    http = client(1)
    held = http.get(server.url(status=429, h="Retry-After:500"))
    assert http.get(serve("127.0.0.2").url()).result(PATIENCE).ok and not held.done()


def test_a_request_that_may_not_wait_or_go_again_gets_the_response(http, server):
    assert http.get(server.url(status=503, h="Retry-After:0")).result().status_code == 503
    assert len(server.log) == 11
    assert http.get(server.url(status=429, h="Retry-After:3600")).result(PATIENCE).status_code == 429
    assert isinstance(http.get(server.url()).exception(0), RetryAfter)
    http.resume(key=server.host)
    assert http.get(server.url()).result(PATIENCE).ok


def test_a_host_with_a_quota_is_learned(client, serve):
    server, http = serve(rule=Quota(40)), client(16)
    assert all(
        future.result().ok for future in [http.get(server.url(f"/{n}", wait=0.05)) for n in range(120)]
    )
    until(lambda: not http.pending)
    assert sum(arrival.status == 429 for arrival in server.log) <= 25
    assert http._hosts.limiter._rate(server.host) < 60


class Host:
    """Drives a AdaptiveLimiter on a virtual clock against a quota, as fast as the limit lets it."""

    def __init__(self, **settings):
        self.limits, self.now, self.refusals = {}, 0.0, 0
        self.limiter = AdaptiveLimiter(lambda limits, **_: self.limits.update(limits))
        self.limiter.configure(settings)

    @property
    def rate(self):
        return min(limit.rate / limit.per for limit in self.limits["h"]) if self.limits.get("h") else 1000

    def send(self, count, quota):
        for _ in range(count):
            self.time = self.now = self.now + 1 / self.rate
            sending = self.limiter.sending("h", self.now)
            if quota(self):
                self.limiter.refused(sending, 1, self.now)
                self.now, self.refusals = self.now + 1, self.refusals + 1
            else:
                self.limiter.accepted(sending, self.now)


@pytest.mark.parametrize("rate", [1, 3, 10, 100])
def test_the_rate_settles_near_the_quota_and_recovers_when_it_goes(rate):
    host = Host()
    host.send(rate * 100, Quota(rate))
    assert (rate * 100 - host.refusals) / host.now >= 0.7 * rate and host.refusals <= 25
    host.send(rate * 200, lambda _: False)
    assert host.limits["h"] is None


def test_the_learned_rate_never_passes_a_configured_one():
    limit = Limit(rate=20, concurrency=3)
    host = Host(limits={"h": (limit,)})
    host.send(100, Quota(10))
    assert host.rate < 20 and host.limits["h"][0].concurrency == 3
    for _ in range(1000):
        host.send(1, lambda _: False)
        assert host.rate <= 20
    assert host.limits["h"] == (limit,)


def test_one_stray_refusal_is_soon_forgotten():
    host = Host()
    host.send(1, lambda _: True)
    host.send(500, lambda _: False)
    assert host.limits["h"] is None and host.now < 8
