"""Cancelling, and what a task sees of it."""

import asyncio
import threading
from concurrent.futures import CancelledError, Future

import pytest

from priosched import current_task

from ..support import PATIENCE, until


def test_cancel_takes_running_work_at_once_and_signals_it(make, gate):
    sched, seen = make(1), []

    def task():
        me = current_task()
        me.on_cancel(lambda: seen.append("early"))
        seen.append((me.id, me.attempt, me.cancelled))
        gate()
        me.on_cancel(lambda: seen.append("late"))
        with pytest.raises(CancelledError):
            me.sleep(100)
        seen.append(me.cancelled)

    future = sched.schedule(task, id="it")
    gate.reached()
    assert not future.cancel() and sched.cancel("it") and future.cancelled()
    assert sched.pending == 1 and not sched.cancel(future)
    gate.open()
    until(lambda: sched.pending == 0)
    assert seen == [("it", 1, False), "early", "late", True]


def test_a_task_that_looks_only_after_the_signal_sees_it(make, gate):
    sched, seen = make(1), []
    future = sched.submit(lambda: (gate(), seen.append(current_task().cancelled)))
    gate.reached()
    sched.cancel(future)
    gate.open()
    assert sched.submit(lambda: current_task().cancelled).result() is False and seen == [True]


def test_cancel_reaches_into_a_coroutine(make):
    sched, entered = make(1), threading.Event()

    async def forever():
        entered.set()
        await asyncio.sleep(100)

    future = sched.schedule(forever)
    assert entered.wait(PATIENCE) and sched.cancel(future)
    assert sched.submit(int).result(PATIENCE) == 0


def test_cancel_is_false_for_what_it_does_not_know(blocked, make):
    foreign = blocked().submit(int)
    assert not any(make(1).cancel(target) for target in ("unknown", None, Future(), foreign))
    assert not foreign.done() and current_task() is None


def test_an_id_is_free_again_once_its_task_has_settled(blocked):
    sched = blocked()
    sched.schedule(int, id=0)
    with pytest.raises(ValueError, match="id 0"):
        sched.schedule(int, id=0)
    assert sched.cancel(0)
    sched.schedule(int, id=0)
    assert sched.size == 1


def test_cancel_racing_the_finish_tells_the_truth(make, racy):
    sched = make(2)
    for n in range(3000):
        future = sched.submit(int)
        sum(range(n % 50 * 40))
        assert sched.cancel(future) == future.cancelled()
        assert future.cancelled() or future.result(0) == 0
    until(lambda: sched.pending == 0)
