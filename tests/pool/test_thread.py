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


def test_a_signal_handler_may_shut_down_while_a_thread_is_about_to_start():
    lines = run_script("""
        sched, start = Scheduler(1), threading.Thread.start
        signal.signal(signal.SIGTERM, lambda *_: sched.shutdown())
        def signal_and_start(thread):
            signal.raise_signal(signal.SIGTERM)
            start(thread)
        threading.Thread.start = signal_and_start
        say(sched.submit(int).result())
    """)
    assert lines == ["0"]


def test_a_callback_that_gets_no_thread_cannot_block_the_timer():
    lines = run_script("""
        from priosched import DeadlockError
        def refuse(thread):
            raise RuntimeError("can't start new thread")
        def wait_for_a_delayed_task(timed_out):
            timed_out.exception()
            try:
                sched.schedule(int, delay=0.01).result()
            except DeadlockError:
                say("refused")
        sched = Scheduler(1)
        sched.submit(int).result()
        threading.Thread.start = refuse
        sched.schedule(int, delay=60, total_timeout=0.5).add_done_callback(wait_for_a_delayed_task)
        sched.join()
    """)
    assert lines == ["refused"]
