"""Keys inside one host, over real sockets.

The scheduler and the quotas both read a clock that moves only while no request is on its way. So a busy
machine adds nothing to a wait.
"""

import math
from dataclasses import replace

import pytest

from priosched import Retry

from ..server import Quota
from ..support import until
from .test_real_services import answers, outcomes

STEP = 0.01  # seconds


class Bucket:
    """A token bucket that holds a second's worth. It answers 429, and states no wait."""

    def __init__(self, rate):
        self.rate, self.full_at = rate, 0

    def __call__(self, arrival):
        full_at = max(self.full_at, arrival.time) + 1 / self.rate
        if full_at > arrival.time + 1:
            return {"status": 429}
        self.full_at = full_at
        return {}


each_kind_of_quota = pytest.mark.parametrize("kind", [Quota, Bucket], ids=["stated wait", "no stated wait"])


class Tenants:
    """A host, and a scheduler that calls it with a scope for each tenant. `rule_of(tenant)` is its rule."""

    def __init__(self, serve, http, clock, rule_of):
        self.http, self.clock, self.rule_of = http, clock, rule_of
        self.server = serve(rule=self._rule)
        self.futures, self._scheduled_at, self._accepted_at = [], {}, {}

    def _rule(self, arrival):
        plan = self.rule_of(arrival.path.split("/")[1])(replace(arrival, time=self.clock()))
        if "status" not in plan:
            self._accepted_at[arrival.path] = self.clock()
        return plan

    def get(self, tenant, count=1, **options):
        for _ in range(count):
            path = f"/{tenant}/{len(self.futures)}"
            self._scheduled_at[path] = self.clock()
            self.futures.append(self.http.get(self.server.url(path), scope=tenant, **options))

    def pass_time(self, seconds):
        helpers = self.http._pool._helpers
        for _ in range(round(seconds / STEP)):
            until(lambda: not self.http.pending)
            self.clock.advance(STEP)
            helpers.monitor.transact(helpers.expire)
        until(lambda: not self.http.pending)

    def waits(self, tenant):
        """The seconds until each of a tenant's requests was accepted, the shortest first."""
        return sorted(
            self._accepted_at.get(path, math.inf) - at
            for path, at in self._scheduled_at.items()
            if path.startswith(f"/{tenant}/")
        )


@pytest.fixture
def tenants(serve, client, clock):
    return lambda rule_of: Tenants(serve, client(8, retry=Retry()), clock, rule_of)


@each_kind_of_quota
def test_urgent_calls_get_a_quota_that_they_share_with_a_backlog(tenants, kind):
    quota = kind(20)
    host = tenants(lambda _: quota)
    host.get("bulk", 400, priority="low")
    for _ in range(60):
        host.pass_time(0.2)
        host.get("urgent", priority="high")
    host.pass_time(2)
    assert host.waits("urgent")[56] < 2  # the 95th percentile


@each_kind_of_quota
def test_siblings_with_separate_quotas_each_get_most_of_their_own(tenants, kind):
    # The first waits that are stated in whole seconds weigh on a short run, so this one takes three minutes.
    rates, seconds = {"urgent": 5, "bulk": 10}, 180
    host = tenants({tenant: kind(rate) for tenant, rate in rates.items()}.get)
    host.get("bulk", rates["bulk"] * (seconds + 2), priority="low")
    host.get("urgent", rates["urgent"] * (seconds + 2), priority="high")
    host.pass_time(seconds)
    shares = {
        tenant: sum(map(math.isfinite, host.waits(tenant))) / (rate * seconds)
        for tenant, rate in rates.items()
    }
    assert min(shares.values()) >= 0.8, shares


@pytest.mark.parametrize(
    "plan",
    [{"status": 502}, {"status": 429, "h": "Retry-After:1"}, {"fault": "reset"}],
    ids=["502", "429", "reset"],
)
def test_a_broken_sibling_delays_no_other(tenants, plan):
    host = tenants({"broken": lambda _: plan, "healthy": lambda _: {}}.get)
    host.get("broken", 100, priority="high")
    for _ in range(40):
        host.pass_time(0.25)
        host.get("healthy")
    host.pass_time(0.25)
    assert max(host.waits("healthy")) < 2 * STEP


@each_kind_of_quota
def test_many_tenants_on_one_quota_are_seldom_refused(tenants, kind):
    quota = kind(40)
    host = tenants(lambda _: quota)
    for n in range(600):
        host.get(f"tenant-{n % 200}")
    host.pass_time(30)
    host.clock.start()
    assert outcomes(host.futures) == {200: 600}
    assert answers(host.server, 429) <= 0.2 * len(host.server.log)
