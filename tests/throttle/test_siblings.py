"""Keys inside one outer key, with one quota or their own: the real core on a virtual clock."""

import math

import pytest

from priosched import RetryAfter

from ..services import bucket, down, failing, limited, sliding_window, steady
from ..simulation import Simulation

refusals = pytest.mark.parametrize(("how", "advice"), [(429, None), (429, float), (503, None)])
limits = pytest.mark.parametrize(
    "limit", [lambda rate: bucket(rate, rate / 4), lambda rate: sliding_window(rate, 1)]
)


class Tenants(Simulation):
    """`service_of` gives the service behind each tenant's key."""

    def __init__(self, service_of, workers=16):
        super().__init__(lambda now, n: service_of(self.tenants[n])(now, n), workers, is_batch=False)
        self.tenants, self.scheduled_at = [], []

    def put(self, tenants, priority=0):
        self.tenants += tenants
        self.scheduled_at += [self.now] * len(tenants)
        return self.add(len(tenants), lambda number: ("api", self.tenants[number]), priority)

    def waits(self, tenant):
        numbers = [number for number, each in enumerate(self.tenants) if each == tenant]
        return sorted(self.ended_at[number] - self.scheduled_at[number] for number in numbers)


@refusals
@limits
def test_urgent_calls_get_a_quota_that_they_share_with_a_backlog(limit, how, advice):
    service = limited(steady(0.05), limit(20), how, advice)
    run = Tenants(lambda _: service).put(["bulk"] * 1000)
    for number in range(150):
        run.after(5 + number / 5, run.put, ["urgent"], 10)
    assert not run.run().lost
    assert run.waits("urgent")[142] < 2


@refusals
@limits
def test_an_urgent_backlog_gets_most_of_a_shared_quota(limit, how, advice):
    service = limited(steady(0.05), limit(20), how, advice)
    run = Tenants(lambda _: service).put(["bulk"] * 1500)
    assert run.after(5, run.put, ["urgent"] * 400, 10).run().waits("urgent")[-1] < 400 / 20 / 0.65


@refusals
@limits
@pytest.mark.parametrize("priority", [0, 10])
def test_with_separate_quotas_each_key_gets_its_own(limit, how, advice, priority):
    services = {rate: limited(steady(0.05), limit(rate), how, advice) for rate in (20, 40)}
    run = Tenants(services.get).put([20] * 300, priority).put([40] * 600).run()
    assert max(run.waits(20) + run.waits(40)) < 15 / 0.8


@refusals
def test_bursts_of_urgent_calls_with_a_quota_of_their_own_cost_a_backlog_little(how, advice):
    services = {rate: limited(steady(0.05), bucket(rate, rate / 4), how, advice) for rate in (4, 40)}
    run = Tenants(services.get).put([40] * 1200)
    for second in 2, 11, 20:
        run.after(second, run.put, [4] * 30, 10)
    assert run.run().waits(40)[-1] < 30 / 0.9
    assert run.refused < 200


@pytest.mark.parametrize(("how", "wait"), [(502, None), (500, None), (429, None), (429, 600)])
def test_a_broken_key_delays_no_sibling(how, wait):
    services = {"bad": down(steady(0.05), 0.5, how=how, wait=wait), "good": steady(0.05)}
    run = Tenants(services.get).put(["bad"] * 1000, 10)
    for second in range(1, 60):
        run.after(second, run.put, ["good"])
    assert run.run(until=61).waits("good")[-1] < 0.1


@pytest.mark.parametrize("advice", [None, float, math.ceil])
@pytest.mark.parametrize("in_a_row", [1, 10])
def test_many_tenants_on_one_quota_slow_the_outer_key(in_a_row, advice):
    service = limited(steady(0.05), bucket(100, 25), advice=advice)
    run = Tenants(lambda _: service).put([number // in_a_row % 200 for number in range(2000)]).run()
    assert run.refused < 0.08 * len(run.log)
    assert run.now < 1.15 * 20


@pytest.mark.parametrize("advice", [None, float])
def test_many_tenants_with_quotas_of_their_own_do_not_collapse_the_outer_keys_rate(advice):
    rates = [10 + tenant % 5 * 5 for tenant in range(40)]
    services = [limited(steady(0.05), bucket(rate, 8), advice=advice) for rate in rates]
    each_second = [tenant for tenant, rate in enumerate(rates) for _ in range(rate)]
    assert Tenants(services.__getitem__, 64).put(each_second * 30).run().now < 30 / 0.55


def test_when_many_siblings_fail_the_outer_key_is_down():
    service = down(steady(0.05), 0.5, 100)
    run = Tenants(lambda _: service).put(list(range(800))).run()
    assert not run.lost
    assert run.warnings[0].startswith("'api' is down")


@limits
def test_urgent_calls_are_not_lost_to_503s_that_a_siblings_load_causes(limit):
    service = limited(steady(0.05), limit(20), 503)
    run = Tenants(lambda _: service).put(["bulk"] * 1000)
    for number in range(150):
        run.after(5 + number / 14, run.put, ["urgent"], 10)
    assert not run.run().lost
    assert run.waits("urgent")[142] < 2


def test_a_probe_that_names_the_outer_key_does_not_count_as_accepted():
    refuses_all = failing(steady(0.05), lambda now, _: now < 1, 429)
    service = failing(refuses_all, lambda now, _: 1 <= now < 4, lambda: RetryAfter(0.5, key="api"))
    done = Simulation(service).add(200, ("api", "search")).run(until=4)
    assert done.core.keys.find(("api", "search")).controller.stop is not None
