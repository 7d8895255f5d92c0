"""Several cores that share their rates through a store in memory, on a virtual clock."""

import heapq
import itertools
import math
import random

import pytest

from priosched import Limit, StoreError
from priosched.core.dispatcher import Dispatcher
from priosched.core.effects import EffectSink
from priosched.core.task import DONE, TaskOptions
from priosched.limits.cost import check_cost
from priosched.limits.shared import Ledger
from priosched.policy import Settings

from ..support import most_in_any_window
from .test_dispatcher import CheckedSubscriber, CheckedTask


class World:
    """The clock, the store, and what is going to happen."""

    def __init__(self, latency=lambda: 0.001):
        self.now, self.events, self.numbers = 0.0, [], itertools.count()
        self.rows, self.starts, self.latency, self.is_down = {}, [], latency, False

    def after(self, seconds, process, action):
        heapq.heappush(self.events, (self.now + seconds, next(self.numbers), process, action))

    def run(self, until=math.inf):
        while self.events and self.events[0][0] <= until:
            at, _, process, action = heapq.heappop(self.events)
            self.now = max(self.now, at)
            if process.is_alive:
                action()
                process.settle_down()
        if until < math.inf:
            self.now = until


class Process:
    def __init__(self, world, concurrency=8, **limits):
        self.world, self.is_alive, self.wakes_at = world, True, math.inf
        limits = {("a", "x") if key == "ax" else key: tuple(its) for key, its in limits.items()}
        self.core = Dispatcher(Settings(concurrency, limits=limits, shares_rates=True), EffectSink())

    def add(self, count=1, key="a", cost=1, priority=0, takes=0.0):
        options = [TaskOptions(key=key, cost=check_cost(cost)) for _ in range(count)]
        tasks = [CheckedTask(int, (takes,), None, None, priority, False, each) for each in options]
        subscribers = [CheckedSubscriber(task, None) for task in tasks]
        for task in tasks:
            self.core.add(task, self.world.now)
        self.settle_down()
        return subscribers

    def settle_down(self):
        world, core = self.world, self.core
        while core.slots.fill(world.now):
            if task := core.take(world.now, "worker"):
                world.starts.append((world.now, task.cost[None], task.key, task.priority, self))
                world.after(task.args[0], self, lambda task=task: core.finish(task, None, world.now))
        if request := core.gate.take_request(None, world.now):
            world.after(world.latency(), self, lambda: self.spend(request))
        if (at := min(core.next_wakeup(world.now), core.gate.request_due_at())) < self.wakes_at:
            self.wakes_at = at
            heapq.heappush(world.events, (at, next(world.numbers), self, self.tick))

    def tick(self):
        if self.wakes_at <= self.world.now:
            self.wakes_at = math.inf
            self.core.expire(self.world.now)

    def spend(self, request):
        world = self.world
        if world.is_down:
            return self.core.gate.on_error(StoreError("it is down"), world.now)
        rows = [row[:3] for row in world.rows.values() if row[3] > world.now]
        ledger = Ledger(str(id(self)), rows, world.now, (world.now, world.now))
        replies = ledger.run(request)
        world.rows |= {row[0]: row for row in ledger.rows()}
        world.after(world.latency(), self, lambda: self.core.on_store_replies(replies, world.now))


def wait_of(world, priority, since):
    return next(at for at, _, _, its_priority, _ in world.starts if its_priority == priority) - since


@pytest.mark.parametrize("seed", range(30))
def test_no_window_is_exceeded_and_everything_runs(seed):
    rng = random.Random(seed)
    world = World(lambda: rng.choice([0.0005, 0.002, 0.002, 0.03, rng.choice([0.002] * 9 + [0.6])]))
    outer = [Limit(rate=20, burst=rng.choice([1, 5, 20])), Limit(rate=50, per=4, burst=50)]
    processes = [
        Process(world, rng.choice([1, 3, 8]), a=outer, ax=[Limit(rate=6, burst=3)]) for _ in range(3)
    ]
    subscribers = []
    for _ in range(60):
        process, key = rng.choice(processes), rng.choice(["a", ("a", "x"), ("a", "y"), None])
        added = process.add(
            rng.randint(1, 4), key, rng.choice([1, 1, 2, 5]), rng.randint(0, 2), rng.choice([0, 0.3])
        )
        world.run(world.now + rng.choice([0, 0.001, 0.01, 0.4]))
        if rng.random() < 0.3:
            process.core.cancel(added.pop(), False, world.now)
        rng.choice(
            [process.core.recover, lambda now, core=process.core: core.pause("a", 0.1, now), *[int] * 8]
        )(world.now)
        process.settle_down()
        subscribers += added
    world.run()
    assert {subscriber._status for subscriber in subscribers} == {DONE}
    keyed = [start[:2] for start in world.starts if start[2] is not None]
    assert most_in_any_window(keyed, 1) <= 20
    assert most_in_any_window(keyed, 4) <= 50
    assert most_in_any_window([start[:2] for start in world.starts if start[2] == ("a", "x")], 1) <= 6
    assert all(process.core.is_idle() and not process.core.metrics(world.now).keys for process in processes)


@pytest.mark.parametrize(("rate", "count"), [(1000, 1), (40, 1), (40, 4), (2, 3)])
def test_nearly_all_of_the_quota_is_used(rate, count):
    world = World()
    for _ in range(count):
        Process(world, a=[Limit(rate=rate)]).add(4 * rate + 20)
    world.run(4)
    assert len(world.starts) >= 0.96 * 4 * rate


@pytest.mark.parametrize("limit", [Limit(rate=40), Limit(rate=40, burst=10), Limit(rate=1)])
def test_backlogs_delay_another_process_by_a_few_intervals(limit):
    world = World()
    for _ in range(2):
        Process(world, a=[limit]).add(1000, priority=9)
    world.run(2.5)
    Process(world, a=[limit]).add(priority=1)
    world.run(9)
    assert wait_of(world, 1, since=2.5) <= 0.05 + 4 / limit.rate


def test_cheap_tasks_of_other_processes_do_not_starve_a_costly_one():
    world, limits = World(), [Limit(rate=40, burst=20)]
    Process(world, a=limits).add(1000)
    world.run(2)
    Process(world, a=limits).add(cost=20, priority=1)
    world.run(9)
    assert wait_of(world, 1, since=2) < 0.7


def test_a_process_that_waits_for_a_limit_of_its_own_holds_up_no_other():
    world = World()
    Process(world, a=[Limit(rate=40), Limit(rate=1, per=3600)]).add(1)
    world.run(0.1)
    Process(world, a=[Limit(rate=40), Limit(rate=1, per=3600)]).add(1)
    Process(world, a=[Limit(rate=40)]).add(100)
    world.run(3)
    assert len(world.starts) == 101


def test_a_process_that_dies_while_it_waits_holds_up_nobody():
    world, limits = World(), [Limit(rate=40, burst=40)]
    Process(world, a=limits).add(1000)
    world.run(1.5)
    (doomed := Process(world, a=limits)).add(cost=40)
    world.run(2)
    doomed.is_alive = False
    world.run(2.5)
    assert world.starts[-1][0] > 2


def test_an_urgent_task_gets_its_turn_although_long_tasks_take_the_only_slot():
    world, limits = World(), [Limit(rate=40)]
    Process(world, a=limits).add(1000)
    (busy := Process(world, 1, a=limits)).add(100, key=None, takes=1)
    world.run(0.5)
    busy.add(priority=1)
    world.run(9)
    assert wait_of(world, 1, since=0.5) < 2


def test_a_failed_store_holds_no_slot_and_fails_its_tasks_after_a_minute():
    world = World()
    world.is_down = True
    needy = (process := Process(world, 1, a=[Limit(rate=1)])).add(500, priority=1)
    (free,) = process.add(key=None)
    world.run(59)
    assert (free._status, [each for each in needy if each._status]) == (DONE, [])
    world.run(61)
    assert all(isinstance(each._value.error, StoreError) for each in needy)
    assert all("it is down" in str(each._value.error) for each in needy)


def test_after_a_failure_the_most_urgent_task_goes_first():
    world = World()
    world.is_down = True
    (process := Process(world, a=[Limit(rate=10)])).add(50)
    world.run(3)
    process.add(priority=1)
    world.is_down = False
    world.run()
    assert [priority for _, _, _, priority, _ in world.starts] == [1] + [0] * 50


def test_a_process_that_comes_back_late_has_kept_its_turn():
    world, limits = World(), [Limit(rate=60, per=60)]
    for _ in range(2):
        Process(world, a=limits).add(100)
    (busy := Process(world, 1, a=limits)).add(100, key=None, takes=0.6)
    world.run(2)
    busy.add(priority=1)
    world.run(30)
    assert wait_of(world, 1, since=2) < 6


@pytest.mark.parametrize(("latency", "is_idle"), [(2, False), (60, True)])
def test_a_shutdown_waits_for_a_slow_store_to_record_a_debt_but_not_for_ever(latency, is_idle):
    process = Process(world := World(), a=[Limit(rate=10, per=3600, burst=10)])
    process.add(takes=1)
    world.run(until=0.5)
    world.latency = lambda: latency
    process.core.adjust_cost("a", 0, check_cost(8), world.now)
    process.settle_down()
    world.run(until=0.5 + 0.9 * latency)
    assert process.core.is_idle() == is_idle


def test_one_hiccup_that_makes_many_tasks_late_does_not_stall_the_rate():
    process = Process(world := World(), 16, a=[Limit(rate=50, burst=50)])
    process.add(150)
    world.run(0.0015)  # the store has granted the first permits, and its answer is on the way
    world.now += 0.1
    world.run()
    assert len(world.starts) == 150 and world.starts[-1][0] < 3.5
