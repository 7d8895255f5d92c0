"""Starting a thread neither deadlocks with a finalizer nor touches the garbage collector."""

from ..support import run_script


def test_a_finalizer_on_a_thread_that_is_starting_does_not_deadlock():
    lines = run_script("""
        import gc
        class Finalized:
            def __init__(self, sched):
                self.cycle, self.sched = self, sched
            def __del__(self):
                self.sched.size
        set_event = threading.Event.set
        def collect_and_set(event):  # a thread sets an Event as it starts
            if gc.isenabled():
                gc.collect()
            set_event(event)
        threading.Event.set = collect_and_set
        with Scheduler(1) as sched:
            gc.collect()
            Finalized(sched)
            say(sched.submit(int).result())
    """)
    assert lines == ["0"]


def test_a_task_may_turn_the_collector_off():
    lines = run_script("""
        import gc
        start = threading.Thread.start
        def start_and_wait(thread):  # so that the task runs before `start` returns
            start(thread)
            time.sleep(0.1)
        threading.Thread.start = start_and_wait
        with Scheduler(1) as sched:
            sched.submit(gc.disable).result()
        say(gc.isenabled())
    """)
    assert lines == ["False"]
