"""How an executor from `with_options` stops."""

import signal

import pytest

from .support import Child, Gate, in_thread, until


@pytest.mark.parametrize("wait", ["api.wrap(work)()", "api.submit(work)", "api.submit(work).result()"])
def test_ctrl_c_waits_for_the_running_call(wait):
    child = Child(f"""
        def work():
            say("started")
            while not current_task().cancelled:
                time.sleep(0.01)
            time.sleep(0.2)
            say("ended")

        with Scheduler(1) as sched, sched.with_options(key="k") as api:
            {wait}
    """)
    child.expect("started")
    child.send_signal(signal.SIGINT)
    assert child.finish() == ["ended"]


def test_a_call_whose_options_are_being_worked_out_is_refused_after_shutdown(make):
    slow_key = Gate("k")
    api = make(1).with_options(key=slow_key)
    submitting = make(1).submit(api.submit, str)
    slow_key.reached()
    api.shutdown()
    slow_key.open()
    with pytest.raises(RuntimeError, match="after shutdown"):
        submitting.result()


def test_shutdown_waits_for_a_call_that_waits_for_room(blocked, gate):
    sched, order = blocked(max_size=1), []
    sched.submit(str)
    api = sched.with_options(key="k")
    submitting = in_thread(api.submit, order.append, "call")
    until(lambda: api._submissions)
    stopping = in_thread(lambda: (api.shutdown(), order.append("shutdown")))
    until(lambda: api._is_shut_down)
    gate.open()
    submitting.join()
    stopping.join()
    assert order == ["call", "shutdown"]
