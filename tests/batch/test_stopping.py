"""Ctrl-C and other exceptions from signal handlers, in real processes, on any store."""

import signal
from pathlib import Path

import pytest

from priosched import Job, TierStatus, batch_status

from ..support import Child, run_script, until

STOPS = {"Ctrl-C": (signal.SIGINT, -signal.SIGINT), "sys.exit": (signal.SIGTERM, 143)}
EXIT_ON_SIGTERM = """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
"""
HANDLERS = """
    from concurrent.futures import CancelledError
    import asyncio
    signalled = threading.Event()
    def polls():
        while not current_task().cancelled:
            time.sleep(0.01)
        signalled.set()
    def has_a_callback():
        told = threading.Event()
        current_task().on_cancel(told.set)
        told.wait()
    def catches():
        try:
            current_task().sleep(100)
        except CancelledError:
            pass
    async def awaits():
        try:
            say("running")
            await asyncio.sleep(100)
        except asyncio.CancelledError:
            return "partial"
    def fails():
        polls()
        raise OSError("the connection was closed by the signal")
    def oblivious():
        signalled.wait()
        return "whole"
    KINDS = {kind.__name__: kind for kind in (polls, has_a_callback, catches, awaits, fails, oblivious)}
    def handler(job):
        if job.id != "awaits":
            say("running")
        return KINDS[job.id]() or "partial"
    run_batch(handler, map(Job, [*KINDS, *range(50)]), store=sys.argv[1], name="test", concurrency=6)
"""
CUT_SHORT = ["polls", "has_a_callback", "catches", "awaits", "fails"]


@pytest.mark.parametrize("stop", STOPS)
def test_a_stop_starts_nothing_and_records_only_the_jobs_that_did_not_see_it(run, store, stop):
    child = Child(EXIT_ON_SIGTERM + HANDLERS, store)
    for _ in range(6):
        child.expect("running")
    child.send_signal(STOPS[stop][0])
    assert child.finish() == []
    assert child.returncode == STOPS[stop][1]
    logged = next(line for line in child.errors.splitlines() if "not recorded" in line)
    assert [id for id in [*CUT_SHORT, "oblivious"] if repr(id) in logged] == CUT_SHORT
    assert batch_status(store)[0].tiers == [TierStatus(0, 1, 0, 55)]
    resumed = run(lambda job: "resumed", map(Job, [*CUT_SHORT, "oblivious", *range(50)]))
    assert (resumed.results["oblivious"], resumed.started) == ("whole", 55)


def test_sys_exit_in_a_signal_handler_stops_fetch(server, tmp_path):
    script = """
    from priosched.fetch import fetch
    fetch([f"{sys.argv[1]}&n={n}" for n in range(100)], sys.argv[2], per_host=2)
    """
    child = Child(EXIT_ON_SIGTERM + script, server.url(wait=0.2), tmp_path)
    until(lambda: server.log)
    child.terminate()
    child.finish()
    assert child.returncode == 143
    assert len(server.log) < 50


def test_three_sigterms_during_one_job_are_not_its_crashes(run, store):
    script = """
    def handler(job):
        say("running")
        time.sleep(100)
    run_batch(handler, [Job("long", priority=1), Job("later")], store=sys.argv[1], name="test")
    """
    for _ in range(3):
        child = Child(script, store if isinstance(store, Path) else f"{store}?takeover=1")
        child.expect("running")
        child.terminate()
        child.finish()
        assert child.returncode == -signal.SIGTERM
    assert run(lambda job: 1, [Job("long", priority=1), Job("later")]).results == {"long": 1, "later": 1}


def test_a_batch_leaves_sigterm_as_it_found_it(store):
    script = """
    for name, handler in [("a", signal.SIG_DFL), ("b", signal.SIG_IGN), ("c", lambda *_: None)]:
        signal.signal(signal.SIGTERM, handler)
        is_kept = lambda job=None: signal.getsignal(signal.SIGTERM) is handler
        say(run_batch(is_kept, [Job(1)], store=sys.argv[1], name=name).results[1], is_kept())
    """
    assert run_script(script, store) == ["False True", "True True", "True True"]


def test_a_forked_child_of_a_job_dies_of_sigterm_as_usual(path):
    script = """
    import warnings
    warnings.simplefilter("ignore", DeprecationWarning)  # of a fork in a process that has threads
    def handler(job):
        if not os.fork():
            os._exit(signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL)
        return os.wait()[1]
    say(run_batch(handler, [Job(1)], store=sys.argv[1], name="test").results)
    """
    assert run_script(script, path) == ["{1: 0}"]
