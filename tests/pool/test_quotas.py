"""Several limits, costs, nested keys and fairness, through the public API.

The model test has the instants.
"""

import time

import pytest

from priosched import Limit, Requeue, RetryAfter, Scheduler, current_task

from ..support import PATIENCE, Flaky, fail, most_in_any_window, until


def hourly(permits, **options):
    return Limit(rate=permits, per=3600, burst=permits, **options)


def started(sched, futures):
    """Which of these tasks may start now. A task of the lowest priority starts only after all those."""
    sched.schedule(int, -1000).result(PATIENCE)
    until(lambda: not sched.pending)
    return [future.running() or future.done() for future in futures]


def test_a_full_burst_leaves_nothing_for_the_rest_of_its_window(make, clock):
    sched, starts = make(8, limits={"k": Limit(rate=100, per=0.5, burst=100)}), []
    sched.on("sent", lambda event: starts.append(event.time))
    for _ in range(199):
        sched.schedule(int, key="k")
    clock.advance(0.25)
    until(lambda: len(starts) >= 100)
    clock.start()
    sched.join()
    assert most_in_any_window(starts, 0.5) == 100


def test_a_task_spends_from_all_its_limits_or_from_none(make):
    sched = make(4, limits={"k": [hourly(5), hourly(100, unit="tokens")]})
    futures = [sched.schedule(int, key="k", cost={"tokens": 60}) for _ in range(2)]
    assert started(sched, futures) == [True, False]
    assert sched.metrics().keys["k"].tokens == pytest.approx(4, abs=0.1)


def test_a_cheap_task_does_not_overtake_an_urgent_one_that_waits(make):
    sched = make(4, limits={"k": hourly(10)})
    futures = [
        sched.schedule(int, priority, key="k", cost=cost)
        for priority, cost in ((0, 5), (1, 6), (0, 1), (2, 1))
    ]
    assert started(sched, futures) == [True, False, False, True]


def test_awaited_cheap_tasks_do_not_starve_an_urgent_costly_one(make):
    sched = make(4, limits={"k": Limit(rate=100, burst=10)})
    sched.schedule(int, key="k", cost=10).result()
    costly = sched.schedule(int, 1, key="k", cost=10)

    def keep_asking():
        for count in range(200):
            if costly.running() or costly.done():
                return count
            sched.schedule(int, key="k").result()

    assert sched.schedule(keep_asking).result(PATIENCE) <= 5


def test_an_awaited_costly_task_starts_although_cheap_ones_have_no_slot(make):
    sched = make(1, limits={"k": Limit(rate=100, burst=10)})

    def parent():
        sched.schedule(int, key="k", cost=8).result()
        sched.schedule(int, key="k")
        return sched.schedule(str, key="k", cost=10).result()

    assert sched.schedule(parent).result(PATIENCE) == ""


@pytest.mark.parametrize(
    ("cost", "message"),
    [
        (101, "counts tokens"),
        ({"words": 1}, "counts tokens"),
        ({"tokens": 101}, "never fit"),
        (-1, "0 or more"),
    ],
)
def test_a_cost_that_cannot_pass_is_refused_at_the_call(make, cost, message):
    sched = make(1, limits={"k": hourly(100, unit="tokens")})
    with pytest.raises(ValueError, match=message):
        sched.schedule(int, key=("k", "inner"), cost=cost)
    assert (sched.metrics().scheduled, sched.metrics().keys) == (0, {})


def test_submit_is_refused_if_the_default_limit_has_a_unit(make):
    with pytest.raises(ValueError, match="default_limit counts tokens"):
        make(1, default_limit=hourly(1, unit="tokens")).submit(int)


def test_configure_fails_the_tasks_that_can_no_longer_pass(blocked):
    sched = blocked()
    large, small = (sched.schedule(int, key=("k", 1), cost=cost) for cost in (11, 10))
    sched.configure(limits={"k": hourly(10)})
    assert isinstance(large.exception(0), ValueError)
    assert not small.done()


def test_requeue_to_a_key_that_has_no_room_for_the_cost_fails_the_task(make):
    sched = make(1, limits={"small": hourly(10)})
    assert isinstance(sched.schedule(fail, args=[Requeue("small")], cost=11).exception(PATIENCE), ValueError)


@pytest.mark.parametrize(("real", "room"), [(20, 80), (90, 10)])
def test_set_cost_replaces_the_charge(make, real, room):
    sched = make(1, limits={"k": hourly(100, unit="tokens")})
    sched.schedule(lambda: current_task().set_cost({"tokens": real}), key="k", cost={"tokens": 50}).result()
    futures = [sched.schedule(int, key="k", cost={"tokens": amount}) for amount in (room, 1)]
    assert started(sched, futures) == [True, False]


def test_set_cost_needs_the_unit_of_the_tasks_cost(make):
    future = make(1).schedule(lambda: current_task().set_cost(500), cost={"tokens": 50})
    assert "set_cost({'tokens'" in str(future.exception(PATIENCE))


def test_a_task_obeys_the_keys_that_it_is_inside(make):
    sched = make(4, limits={"a": hourly(3), ("a", "b"): hourly(1)})
    keys = [("a", "b", "c"), ("a", "b"), ("a", "z"), ("a",), "a"]
    assert started(sched, [sched.schedule(int, key=key) for key in keys]) == [True, False, True, True, False]


def test_default_limit_applies_to_each_exact_key(make):
    sched = make(4, default_limit=hourly(1))
    keys = ["a", "a", ("a", 1), ("a", 1), ("a", 2)]
    assert started(sched, [sched.schedule(int, key=key) for key in keys]) == [True, False, True, False, True]


@pytest.mark.parametrize(("named", "others_run"), [(None, True), ("a", False)])
def test_retry_after_pauses_its_own_key_unless_it_names_an_outer_one(make, named, others_run):
    sched = make(1)
    sched.schedule(Flaky(RetryAfter(500, key=named)), key=("a", 1))
    assert started(sched, [sched.schedule(int, key=("a", 2))]) == [others_run]


@pytest.mark.parametrize(("fair", "order"), [(False, "xxxyyb"), (True, "xbyxyx")])
def test_fair_takes_the_keys_in_turn_at_each_level(blocked, gate, fair, order):
    sched, ran = blocked(fair=fair), []
    for key in [("a", "x")] * 3 + [("a", "y")] * 2 + ["b"]:
        sched.schedule(ran.append, args=[key[-1]], key=key)
    gate.open()
    sched.join()
    assert "".join(ran) == order


def test_fair_and_aging_exclude_each_other():
    with pytest.raises(ValueError, match="fair cannot be combined with aging"):
        Scheduler(fair=True, aging=1)


@pytest.mark.parametrize(("key", "warnings"), [(None, 1), ("other", 0)])
def test_limits_that_no_task_could_have_met_are_warned_of(caplog, key, warnings):
    with Scheduler(2, limits={"k": hourly(1)}) as sched:
        sched.schedule(lambda: (time.sleep(0.02), sched.schedule(int, key=key)))
    assert caplog.text.count("none of its tasks had a key") == warnings
