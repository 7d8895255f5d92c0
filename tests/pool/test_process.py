"""Exit, Ctrl-C, signals and fork, in real processes."""

import signal
import time

import pytest

from ..support import PATIENCE, PRELUDE, Child, run_script
from .test_future import FREE_THREADED


def test_a_script_that_just_ends_finishes_its_work_first():
    lines = run_script("""
        import tempfile
        sched = Scheduler(2, retry=Retry(base=0.01))
        folder = tempfile.TemporaryDirectory()
        def flaky():
            if current_task().attempt < 3:
                raise OSError
            sched.submit(say, "child", os.path.isdir(folder.name))
        sched.schedule(lambda: (time.sleep(0.1), sched.submit(flaky)))
        sched.pause(key="k")
        sched.schedule(say, args=("lifted",), key="k")
    """)
    assert sorted(lines) == ["child True", "lifted"]


def test_a_script_that_fails_cancels_only_paused_tasks():
    child = Child("""
        sched = Scheduler(1)
        sched.pause(key="k")
        sched.schedule(say, args=("paused",), key="k")
        sched.schedule(say, args=("delayed",), delay=0.1)
        raise KeyError
    """)
    assert child.finish() == ["delayed"] and child.returncode == 1


def test_exit_waits_for_schedulers_that_feed_each_other_and_for_late_threads():
    lines = run_script("""
        first, second = Scheduler(1), Scheduler(1)
        second.schedule(lambda: first.schedule(say, args=("fed",), delay=0.05), delay=0.05)
        def late():
            threading.main_thread().join()
            first.schedule(say, args=("late",), delay=0.05)
        threading.Thread(target=late).start()
    """)
    assert sorted(lines) == ["fed", "late"]


def test_exit_does_not_wait_for_an_abandoned_task():
    lines = run_script("""
        future = Scheduler(1).schedule(lambda: time.sleep(1000), total_timeout=0.05)
        say(type(future.exception()).__name__)
    """)
    assert lines == ["TaskTimeout"]


def test_a_failure_still_unread_at_exit_is_logged_once():
    child = Child("sched = Scheduler(1); kept = sched.submit(divmod, 1, 0)")
    child.finish()
    assert child.errors.count("ZeroDivisionError") == 1


WHEN_CLOSING = """
    def when_closing(pool):
        while not pool.monitor.predicates:
            time.sleep(0.005)
        say("ready")
"""
BACKLOG = f"""{WHEN_CLOSING}
    def running():
        say("running")
        sys.stdin.readline()
        say("ended", current_task().cancelled)
    def fill(sched):
        sched.submit(running)
        rest = [sched.submit(say, "backlog") for _ in range(200)]
        rest[-1].add_done_callback(lambda future: say("cancelled", future.cancelled()))
        rest[0].add_done_callback(lambda future: None)
        return rest
    def idle():
        say("ready")
        while True:
            time.sleep(0.05)  # CPython misses a signal that comes just as a sleep begins, until that ends
    def watch(sched):
        threading.Thread(target=when_closing, args=(sched._pool,), daemon=True).start()
"""
PLACES = {
    "in a with block": "with Scheduler(1) as s: fill(s); idle()",
    "in two with blocks": "with Scheduler(1) as s, Scheduler(1): fill(s); idle()",
    "in the inner of two": "with Scheduler(1), Scheduler(1) as s: fill(s); idle()",
    "leaving a with block": "with Scheduler(1) as s: fill(s); watch(s)",
    "inside shutdown": "s = Scheduler(1); fill(s); watch(s); s.shutdown()",
    "in result": "s = Scheduler(1); rest = fill(s); say('ready'); rest[0].result()",
    "after the script's end": "s = Scheduler(1); fill(s); watch(s)",
}


def interrupted(place):
    child = Child(f"{BACKLOG}    {PLACES[place]}")
    assert {child.stdout.readline(), child.stdout.readline()} == {b"running\n", b"ready\n"}
    child.send_signal(signal.SIGINT)
    child.expect("cancelled True")
    return child


@pytest.mark.parametrize("place", PLACES)
def test_ctrl_c_drops_the_backlog_and_waits_only_for_what_runs(place):
    child = interrupted(place)
    assert child.poll() is None
    child.stdin.write(b"\n")
    child.expect("ended True")
    assert child.finish() == []
    assert "KeyboardInterrupt" in child.errors
    assert child.returncode == -signal.SIGINT


@pytest.mark.parametrize("ending", ["", "sys.exit(0)", "threading.Timer(100, print).start()"])
def test_ctrl_c_after_the_last_line_still_runs_exit_handlers_and_flushes_files(tmp_path, ending):
    script = f"""{WHEN_CLOSING}
    import atexit
    atexit.register(print, "registered later")
    never_closed = open(sys.argv[1], "w")
    never_closed.write("kept")
    class Finalized:
        def __del__(self, path=sys.argv[1], mkdir=os.mkdir):
            mkdir(path + "-finalized")
    finalized = Finalized()
    sched = Scheduler(1)
    sched.submit(when_closing, sched._pool)
    sched.schedule(say, args=("backlog",), delay=100)
    {ending}
    """
    prelude = "import atexit; atexit.register(print, 'registered first')\n" + PRELUDE
    child = Child(script, tmp_path / "file", prelude=prelude)
    child.expect("ready")
    child.send_signal(signal.SIGINT)
    assert child.finish() == ["registered later", "registered first"]
    assert child.returncode == -signal.SIGINT
    assert (tmp_path / "file-finalized").exists()
    if not FREE_THREADED:  # there, any program's collector may close a file before it flushes its buffer
        assert (tmp_path / "file").read_text() == "kept"


@pytest.mark.parametrize("place", PLACES)
def test_a_second_ctrl_c_leaves_at_once(place):
    child = interrupted(place)
    time.sleep(0.05)
    child.send_signal(signal.SIGINT)
    child.wait(PATIENCE)
    assert child.finish() == []


AT_EVERY_STEP = """
    import gc
    from concurrent.futures import wait
    gc.disable()  # a finalizer could set the hook off inside the interpreter's own call of it, and free it
    def at_step(n, action):
        '''Do `action` at the n-th point from now at which CPython could run a signal handler.'''
        steps = iter(range(n))
        def hook(frame, event, arg):
            ours = "priosched" in frame.f_code.co_filename or "heapq" in frame.f_code.co_filename
            if ours and event in ("call", "c_return") and next(steps, None) is None:
                sys.setprofile(None)
                fired.append(n)
                action()
        sys.setprofile(hook)
    def scenes(options):
        for backlog in (0, 1, 12):
            for n in range(1000):
                sched, gate = Scheduler(1, limits={"k": Limit(rate=1000)}), threading.Event()
                sched.schedule(int, key="k").result()
                before = [sched.schedule(gate.wait, dedupe_key=i or None) for i in range(backlog)]
                fired.clear()
                yield n, sched, gate, before, options
                if not fired:
                    assert n > 10
                    break
    fired = []
"""
OPTIONS = [{}, {"key": "k", "id": "a", "dedupe_key": 1, "total_timeout": 99}, {"delay": 0.001}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_ctrl_c_at_any_step_of_schedule_leaves_a_working_scheduler(options):
    lines = run_script(
        AT_EVERY_STEP
        + f"""
    def interrupt():
        raise KeyboardInterrupt
    for n, sched, gate, before, options in scenes({options}):
        try:
            at_step(n, interrupt)
            sched.schedule(int, **options)
            sys.setprofile(None)
        except KeyboardInterrupt:
            pass
        after = sched.schedule(int, key="k")
        gate.set()
        assert not wait([*before, after], 10).not_done, (n, options)
        assert sched.join(10), (n, options)
        sched.shutdown()
        m = sched.metrics()
        assert (m.size, m.pending, m.scheduled) == (0, 0, m.completed), (n, options, m)
    say("ok")
    """
    )
    assert lines == ["ok"]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("cancel", [False, True])
def test_shutdown_in_a_signal_handler_at_any_step_of_schedule_strands_nothing(cancel, options):
    lines = run_script(
        AT_EVERY_STEP
        + f"""
    for n, sched, gate, futures, options in scenes({options}):
        signal.signal(signal.SIGTERM, lambda *_: sched.shutdown(wait=False, cancel_futures={cancel}))
        try:
            at_step(n, lambda: signal.raise_signal(signal.SIGTERM))
            futures.append(sched.schedule(int, **options))
            sys.setprofile(None)
        except RuntimeError as error:
            assert "after shutdown" in str(error)
        gate.set()
        while fired and not sched._pool.is_finished:
            time.sleep(0.001)
        assert not wait(futures, 10).not_done, (n, options)
        sched.shutdown()
    say("ok")
    """
    )
    assert lines == ["ok"]


def test_a_storm_of_real_interrupts_loses_no_accepted_task():
    lines = run_script("""
        armed = False
        def handler(*_):
            global armed
            if armed:
                armed = False
                raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, handler)
        sched, futures, hits = Scheduler(4), [], 0
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        while hits < 200:
            try:
                armed = True
                futures.append(sched.schedule(int, len(futures) % 3))
                armed = False
            except KeyboardInterrupt:
                hits += 1
        signal.setitimer(signal.ITIMER_REAL, 0)
        sched.shutdown()
        say(all(future.done() for future in futures), sched.size, sched.pending)
    """)
    assert lines == ["True 0 0"]


def test_a_forked_child_starts_empty_and_works():
    lines = run_script("""
        import warnings
        warnings.simplefilter("ignore")
        sched, gate = Scheduler(1), threading.Event()
        sched.submit(gate.wait)
        waiting = sched.submit(say, "only in the parent")
        if os.fork() == 0:
            empty = sched.size, sched.pending, waiting.cancelled()
            say("child", *empty, sched.schedule(int, delay=0.01).result())
            sched.schedule(say, args=("child drained",), delay=0.01)
            sys.exit()
        os.wait()
        gate.set()
    """)
    assert lines == ["child 0 0 True 0", "child drained", "only in the parent"]


def test_a_multiprocessing_child_forked_under_load_finishes_its_work():
    lines = run_script("""
        import multiprocessing, warnings
        warnings.simplefilter("ignore")
        sched = Scheduler(4)
        def fork():
            child = multiprocessing.get_context("fork").Process(
                target=lambda: sched.schedule(say, args=("child",), delay=0.01))
            child.start()
            child.join()
        for n in range(10):
            for _ in range(2000):
                sched.submit(int)
            fork()
        sched.submit(fork).result()
    """)
    assert lines == ["child"] * 11


def test_ctrl_c_at_any_step_of_wait_cancel_or_join_hangs_nothing():
    lines = run_script(
        AT_EVERY_STEP
        + """
    for call in (lambda fs: wait(fs, 0), lambda fs: fs[-1].cancel(), lambda fs: [sched.size, sched.join(0)]):
        for n in range(1000):
            sched, gate = Scheduler(1), threading.Event()
            futures = [sched.schedule(gate.wait, key=i % 2 or None, id=i) for i in range(4)]
            fired.clear()
            try:
                at_step(n, lambda: signal.raise_signal(signal.SIGINT))
                call(futures)
                sys.setprofile(None)
            except KeyboardInterrupt:
                pass
            gate.set()
            sched.shutdown()
            assert not wait(futures, 10).not_done, n
            if not fired:
                say(n > 10)
                break
    """
    )
    assert lines == ["True"] * 3


def test_shutdown_in_a_signal_handler_at_any_step_of_join_ends_it():
    lines = run_script(
        AT_EVERY_STEP
        + """
    for n in range(14):
        sched = Scheduler(1)
        sched.schedule(int, delay=1000)
        at_step(n, lambda: sched.shutdown(wait=False, cancel_futures=True))
        sched.join()
        sys.setprofile(None)
    say(len(fired) == 14)
    """
    )
    assert lines == ["True"]


def test_ctrl_c_under_asyncio_run_drops_the_backlog():
    child = Child("""
        import asyncio
        async def main():
            with Scheduler(1) as sched:
                sched.schedule(say, delay=1000)
                signal.raise_signal(signal.SIGINT)
                await asyncio.sleep(1000)
        asyncio.run(main())
    """)
    assert child.finish() == [] and "KeyboardInterrupt" in child.errors


def test_a_thread_that_a_task_starts_is_no_daemon():
    assert run_script("Scheduler(1).submit(lambda: threading.Timer(0.2, say, ['late']).start())") == ["late"]


def test_a_pause_holds_while_another_thread_outlives_the_main_one():
    lines = run_script("""
        sched = Scheduler(1)
        sched.pause()
        future = sched.submit(say, "ran")
        def late():
            threading.main_thread().join()
            say(future.done())
        threading.Thread(target=late).start()
    """)
    assert lines == ["False", "ran"]


def test_work_that_comes_too_late_for_exit_is_refused():
    child = Child(
        "sched = Scheduler(1)",
        prelude="import atexit; atexit.register(lambda: sched.submit(int))\n" + PRELUDE,
    )
    child.finish()
    assert "after shutdown" in child.errors


def test_sys_exit_in_a_signal_handler_ends_the_wait_after_the_last_line_with_its_status():
    child = Child(f"""{WHEN_CLOSING}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    sched = Scheduler(1)
    sched.submit(when_closing, sched._pool)
    sched.schedule(say, args=("backlog",), delay=100)
    """)
    child.expect("ready")
    child.terminate()
    assert (child.finish(), child.returncode, child.errors) == ([], 143, "")


def test_it_works_when_imported_before_gevent_patches_the_standard_library():
    lines = run_script("""
        import warnings; warnings.simplefilter("ignore")
        from gevent import monkey
        monkey.patch_all()
        def task(n):
            time.sleep(0.01)
            return current_task().id, sched.schedule(str, args=(n,), delay=0.01).result()
        with Scheduler(2) as sched:
            futures = [sched.schedule(task, args=(n,), id=n) for n in range(4)]
            say([future.result() for future in futures] == [(n, str(n)) for n in range(4)], current_task())
    """)
    assert lines == ["True None"]


def test_a_child_that_a_callback_forks_runs_none_of_the_parents_tasks():
    lines = run_script("""
        import warnings; warnings.simplefilter("ignore")
        def fork(_):
            if os.fork():
                os.wait()
            else:
                threading.Timer(0.3, os._exit, [0]).start()
        with Scheduler(1) as sched:
            sched.pause()
            sched.submit(int).add_done_callback(fork)
            sched.submit(say, "once")
    """)
    assert lines == ["once"]
