"""Work that once grew with the square of the number of tasks. It is counted in lines run, not timed."""

import sys

import pytest

from priosched import Limit, RetryAfter
from priosched.core.dispatcher import Dispatcher
from priosched.core.effects import EffectSink
from priosched.core.task import SubscriberOptions, Task, TaskOptions
from priosched.policy import Settings
from priosched.pool.attempt import assess

from .test_dispatcher import CheckedSubscriber


def add(core, **options):
    task = Task(int, (), None, None, 5, False, TaskOptions(**options))
    subscriber = CheckedSubscriber(task, SubscriberOptions(None, 5, None, 0))
    core.add(task, 0)
    return subscriber


def refuse_many_keys(core, count):
    for key in range(count):
        add(core, key=key)
    while task := core.take(0, "worker"):
        error = RetryAfter(3600)
        core.fail(task, error, assess(task, error, Settings(1)), 0)


def lower_many_joiners(core, count):
    for subscriber in [add(core, dedupe_key="same") for _ in range(count)]:
        core.reprioritize(subscriber, 0, 0)


def serve_many_tenants(core, count):
    for tenant in range(count):
        add(core, key=("api", tenant))
    while task := core.take(0, "worker"):
        core.finish(task, None, 0)


def configure_many_tenants(core, count):
    for tenant in range(count):
        add(core, key=tenant, cost={None: 2})
        core.configure({"limits": {tenant: (Limit(rate=5),)}}, 0)


def lines_run(work, count):
    lines = 0

    def trace(frame, event, arg):
        nonlocal lines
        lines += 1
        return trace

    core = Dispatcher(Settings(1, max_pause=600), EffectSink())
    sys.settrace(trace)
    try:
        work(core, count)
    finally:
        sys.settrace(None)
    return lines


@pytest.mark.parametrize(
    "work", [refuse_many_keys, lower_many_joiners, serve_many_tenants, configure_many_tenants]
)
def test_ten_times_the_tasks_are_about_ten_times_the_work(work):
    assert lines_run(work, 1000) < 12 * lines_run(work, 100)
