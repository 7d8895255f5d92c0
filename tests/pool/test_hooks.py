"""Event hooks."""

import dataclasses
import re
from collections import defaultdict

import pytest

from priosched import Retry, RetryAfter
from priosched.events import EVENTS

from ..support import PATIENCE, Flaky, fail, in_thread, until


def listen(sched):
    events = []
    for name in EVENTS:
        sched.on(name, events.append)
    return events


def test_an_event_describes_its_step(make):
    sched, error = make(1), OSError()
    events, task = listen(sched), Flaky(error, error)
    sched.schedule(task, 5, id="it", key="k", retry=Retry(1, base=0.01, jitter=0))
    sched.join()
    assert [(e.name, e.attempt, e.error, e.delay) for e in events] == [
        ("queued", 0, None, None),
        ("sent", 1, None, None),
        ("retry", 1, error, 0.01),
        ("sent", 2, None, None),
        ("error", 2, error, None),
    ]
    assert {(e.id, e.task, e.key, e.priority) for e in events} == {("it", task, "k", 5)}
    assert [e.time for e in events] == sorted(e.time for e in events)
    with pytest.raises(dataclasses.FrozenInstanceError):
        events[0].name = "other"


def test_one_tasks_events_keep_their_order_under_races(make, racy):
    sched = make(4, retry=Retry(1, base=0))
    events, stories = listen(sched), defaultdict(list)
    for n in range(1500):
        sched.schedule(Flaky(*[OSError()] * (n % 3)), id=n)
        if n % 4 == 0:
            sched.cancel(n)
    sched.join()
    until(lambda: sched.pending == 0)  # the worker of an abandoned task may still be delivering its events
    for event in events:
        stories[event.id].append(event.name)
    assert len(stories) == 1500
    for story in stories.values():
        assert re.fullmatch("queued( sent retry)?( sent)? (done|error|cancelled)", " ".join(story))


def test_each_caller_of_a_shared_task_has_its_own_first_and_last_event(blocked, gate):
    sched = blocked()
    events = listen(sched)
    for id in "ab":
        sched.schedule(int, id=id, dedupe_key=1)
    gate.open()
    sched.join()
    story = [(e.name, e.id) for e in events if e.id]
    assert story == [("queued", "a"), ("queued", "b"), ("sent", "a"), ("done", "a"), ("done", "b")]


def test_a_hook_runs_outside_the_lock_and_may_call_the_scheduler(blocked):
    sched = blocked()
    events = listen(sched)
    sched.on("queued", lambda event: in_thread(sched.cancel, event.id).join(PATIENCE))
    assert sched.schedule(int, id=1).cancelled()
    assert [event.name for event in events] == ["queued", "cancelled"]


def test_a_hook_that_raises_is_logged_and_unsubscribe_ends_it(make, caplog):
    sched = make(1)
    unsubscribe = sched.on("sent", lambda event: fail(SystemExit("from a hook")))
    events = listen(sched)
    assert sched.submit(int).result() == 0
    unsubscribe()
    unsubscribe()
    assert sched.submit(int).result() == 0
    assert len(caplog.records) == 1 and "from a hook" in caplog.text
    assert sum(event.name == "sent" for event in events) == 2


def test_the_retry_event_has_the_wait_that_was_asked_for(make):
    sched, delays = make(1, retry=1), []
    sched.on("retry", lambda event: delays.append(event.delay))
    sched.schedule(Flaky(RetryAfter(0.05), RetryAfter(0.05)), key="k").result(PATIENCE)
    assert delays == pytest.approx([0.05, 0.05])
