import asyncio
import contextvars
import gc
import logging
import sysconfig
import threading
import traceback
import weakref
from concurrent import futures
from concurrent.futures import CancelledError, Future

import pytest

from ..support import PATIENCE, fail, in_thread, run_script, until

# There, an object is freed by the thread that made it, or by the collector while that thread sleeps.
FREE_THREADED = sysconfig.get_config_var("Py_GIL_DISABLED")


class Payload:
    def __call__(self, *args):
        pass


def test_it_is_a_real_future_that_takes_attributes(blocked, gate):
    future = blocked().submit(int)
    future.id = future.key = future.state = future.task = "mine"
    assert isinstance(future, Future) and "pending" in repr(future)
    with pytest.raises(TimeoutError):
        future.result(0.01)
    with pytest.raises(TimeoutError):
        future.exception(-1)
    with pytest.raises(futures.InvalidStateError):
        future.set_result(1)
    gate.open()
    assert (future.result(), future.exception(), future.done(), future.cancel()) == (0, None, True, False)


def test_wait_mixes_ours_with_stock_futures(blocked, gate):
    sched, stock = blocked(), Future()
    good, bad = sched.submit(int), sched.submit(fail, KeyError())
    assert futures.wait([good, bad, stock], timeout=0).done == set()
    in_thread(lambda: (until(lambda: bad._waiters), gate.open()))
    assert futures.wait([good, bad, stock], return_when=futures.FIRST_EXCEPTION).done == {good, bad}
    assert futures.wait([bad, stock], return_when=futures.FIRST_EXCEPTION).done == {bad}
    assert isinstance(bad.exception(), KeyError)


def test_wait_and_as_completed_see_each_future_once_under_races(make, racy):
    sched = make(4)
    for _ in range(150):
        batch = [sched.submit(int) for _ in range(20)]
        seen = list(futures.as_completed(batch, PATIENCE))
        assert len(seen) == len(set(seen)) == 20
        batch = [sched.submit(int) for _ in range(20)]
        assert futures.wait(batch, PATIENCE).not_done == set()
        one = sched.submit(int)
        one.result()
        assert futures.wait([one], 0).done == {one}


def test_each_callback_runs_once_whenever_it_is_added(make, racy):
    sched, calls = make(4), []
    for n in range(3000):
        sched.submit(int).add_done_callback(lambda _, n=n: calls.append(n))
    sched.shutdown()  # `join` can miss a callback that is added just as its future settles
    assert sorted(calls) == list(range(3000))


class Falsy(Exception):
    def __bool__(self):
        return False


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit, GeneratorExit, Falsy, CancelledError])
def test_whatever_a_task_raises_settles_only_its_future(blocked, gate, kind):
    sched, error = blocked(), kind()
    bad, good = sched.submit(fail, error), sched.submit(int)
    gate.open()
    assert bad.exception() is error and not bad.cancelled()
    with pytest.raises(kind):
        bad.result()
    assert good.result() == 0


def test_a_callback_cannot_kill_a_worker_or_stop_the_next_callback(blocked, gate, caplog):
    sched, calls = blocked(), []
    future = sched.submit(int)
    future.add_done_callback(lambda _: fail(SystemExit("from a callback")))
    future.add_done_callback(calls.append)
    gate.open()
    sched.join()
    assert calls == [future] and sched.submit(int).result() == 0
    assert "from a callback" in caplog.text


def test_an_error_that_cannot_be_formatted_is_logged_by_its_type_and_kills_no_worker(blocked, gate, caplog):
    class Strange(Exception):
        def __getattr__(self, name):
            raise KeyError(name)

    sched = blocked()
    sched.submit(int).add_done_callback(lambda _: fail(Strange()))
    after = sched.submit(str, "ok")
    gate.open()
    assert after.result(PATIENCE) == "ok"
    assert "Strange" in caplog.text


def test_an_error_with_a_note_is_logged_without_its_secret(make, caplog):
    error = ValueError("https://api.example.com/?token=s3cr3t")
    error.add_note("row 3")
    sched = make(1)
    sched.submit(int).add_done_callback(lambda _: fail(error))
    until(lambda: "ValueError" in caplog.text)
    assert "s3cr3t" not in caplog.text


def test_a_callback_may_be_added_while_the_collector_interrupts_the_adding_of_another():
    """The collector can switch threads. Python 3.11 crashes if two then make one object's `__dict__`."""
    script = """
    import gc
    def interrupt(phase, info):
        if to_add and sys._getframe(1).f_code.co_name not in ("<module>", "add_done_callback"):
            future.add_done_callback(to_add.pop())
    def count(future):
        called.append(None)
    sched, called, to_add = Scheduler(1), [], []
    sched.pause()
    for n in range(1000):
        future, held = sched.submit(int), None
        to_add.append(count)
        gc.collect(0)
        held = [{} for _ in range(200)]  # no free dict is left, so making one may start a collection
        gc.callbacks.append(interrupt)
        gc.set_threshold(gc.get_count()[0] + n % 5)
        future.add_done_callback(count)
        future.name = n
        gc.set_threshold(700)
        gc.callbacks.clear()
        if to_add:
            future.add_done_callback(to_add.pop())
        future.cancel()
    gc.collect()
    say(len(called))
    """
    assert run_script(script) == ["2000"]


def test_ctrl_c_in_the_first_use_of_a_future_does_not_keep_it_alive():
    script = """
    import contextlib, gc, weakref
    from tests.pool.interruptions import at_every_step, ctrl_c
    sched, refs = Scheduler(1), []
    sched.pause()
    for interruption in at_every_step(ctrl_c):
        future = sched.submit(int)
        refs.append(weakref.ref(future))
        with contextlib.suppress(TimeoutError), interruption:
            future.add_done_callback(id)
            future.result(0)
        future.cancel()
    sched.shutdown()
    del future
    gc.collect()
    say(sum(ref() is not None for ref in refs))
    """
    assert run_script(script) == ["0"]


def test_reading_an_error_again_does_not_lengthen_its_traceback(make):
    future, lengths = make(1).submit(fail, KeyError()), set()
    for _ in range(3):
        with pytest.raises(KeyError) as caught:
            future.result()
        lengths.add(len(traceback.extract_tb(caught.tb)))
    assert len(lengths) == 1


def test_schedule_runs_a_coroutine_and_submit_returns_it(make):
    async def double(x):
        await asyncio.sleep(0)
        return x * 2

    sched = make(1)
    assert sched.schedule(double, args=(2,)).result() == 4
    assert asyncio.run(sched.submit(double, 3).result()) == 6


def test_a_task_sees_its_submitters_context_and_no_other(make):
    sched, name = make(1), contextvars.ContextVar("name", default="unset")
    sched.submit(name.set, "leaked").result()
    assert sched.submit(name.get).result() == "unset"
    name.set("caller")
    assert sched.schedule(name.get).result() == "caller"


@pytest.mark.parametrize("reader", ["nobody", "result", "exception", "hook"])
def test_a_failure_is_logged_once_only_if_nobody_read_it(make, caplog, reader):
    sched = make(1)
    if reader == "hook":
        sched.on("error", lambda event: None)
    future = sched.submit(lambda: {}["unread"])
    if reader == "result":
        with pytest.raises(KeyError):
            future.result()
    elif reader == "exception":
        future.exception()
    sched.shutdown()
    del future
    gc.collect()
    logged = [(r.name, r.levelno) for r in caplog.records if r.exc_info and r.exc_info[1].args == ("unread",)]
    assert logged == [("priosched", logging.ERROR)] * (reader == "nobody")


def test_cancel_frees_a_waiting_task_and_wakes_wait_at_once(blocked):
    sched, task, argument, waited = blocked(), Payload(), Payload(), []
    for _ in range(5):
        sched.submit(int)
    future = sched.schedule(task, args=(argument,))
    refs = weakref.ref(task), weakref.ref(argument)
    del task, argument
    waiter = in_thread(lambda: waited.append(futures.wait([future]).done))
    until(lambda: future._waiters)
    assert future.cancel() and future.cancel() and future.cancelled()
    assert sched.size == 5 and [ref() for ref in refs] == [None, None]
    waiter.join(PATIENCE)
    assert waited == [{future}]
    with pytest.raises(CancelledError):
        future.result()


@pytest.mark.parametrize("options", [{}, {"key": "k", "id": 1, "dedupe_key": 1, "total_timeout": 99}])
def test_an_idle_worker_keeps_nothing_of_its_last_task(make, options):
    sched, task = make(1), Payload()
    future = sched.schedule(lambda task=task: Payload(), **options)
    refs = weakref.ref(task), weakref.ref(future.result())
    del task
    until(lambda: refs[0]() is None)
    del future
    until(lambda: (FREE_THREADED and gc.collect(), refs[1]() is None)[1])


@pytest.mark.skipif(FREE_THREADED, reason="the interpreter chooses a finalizer's thread")
@pytest.mark.parametrize("ending", ["done", "cancelled", "timed out"])
def test_finalizers_run_outside_the_lock(blocked, gate, ending):
    sched, freed = blocked(), threading.Event()

    class Finalized(Payload):
        def __del__(self):
            if not (sched._pool.monitor.is_held_here() or "timer" in threading.current_thread().name):
                freed.set()

    sched.on("error", lambda event: None)
    sched.schedule(Finalized(), id="it", total_timeout=0.05 if ending == "timed out" else None)
    if ending == "done":
        gate.open()
    elif ending == "cancelled":
        sched.cancel("it")
    assert freed.wait(PATIENCE)


def test_the_fields_that_asyncio_reads_from_python_3_15_hold_the_outcome(make):
    sched, error = make(1), KeyError()
    good, bad = sched.submit(str, "value"), sched.submit(fail, error)
    sched.join()
    assert (good._state, good._result, good._exception) == ("FINISHED", "value", None)
    assert (bad._state, bad._result, bad._exception) == ("FINISHED", None, error)
