"""The garbage collector is off while a scheduler's thread starts, and only then."""

import textwrap

from ..support import PRELUDE, run_script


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


def run_during_a_thread_start(script):
    """Run a script while another thread is in the middle of starting a scheduler's worker."""
    prelude = PRELUDE + textwrap.dedent("""
        import gc, queue, warnings
        start, starting = threading.Thread.start, queue.SimpleQueue()
        def wait_and_start(thread):
            if thread.name.startswith("slow"):
                starting.put(go_on := queue.SimpleQueue())
                go_on.get()
            start(thread)
        def begin_start():
            (starter := threading.Thread(target=Scheduler(1, "slow").submit, args=(int,))).start()
            go_on = starting.get()
            return lambda: (go_on.put(None), starter.join())
        threading.Thread.start = wait_and_start
        finish_first = begin_start()
    """)
    return run_script(script, prelude=prelude)


def test_the_collector_stays_off_until_the_last_of_two_threads_has_started():
    lines = run_during_a_thread_start("""
        finish_second = begin_start()
        finish_first()
        say(gc.isenabled())
        finish_second()
        say(gc.isenabled())
    """)
    assert lines == ["False", "True"]


def test_the_collector_is_off_and_then_on_if_one_start_ends_just_as_another_begins():
    lines = run_during_a_thread_start("""
        is_enabled = gc.isenabled
        gc.isenabled = lambda: (is_enabled(), finish_first())[0]
        finish_second = begin_start()
        say(is_enabled())
        finish_second()
        say(is_enabled())
    """)
    assert lines == ["False", "True"]


def test_the_collector_is_on_in_a_child_that_was_forked_while_a_thread_started():
    lines = run_during_a_thread_start("""
        warnings.simplefilter("ignore", DeprecationWarning)
        if not os.fork():
            say(gc.isenabled())
            os._exit(0)
        os.wait()
        finish_first()
    """)
    assert lines == ["True"]


def test_a_collector_that_the_program_has_turned_off_stays_off():
    script = "import gc; gc.disable(); Scheduler(1).submit(int).result(); say(gc.isenabled())"
    assert run_script(script) == ["False"]
