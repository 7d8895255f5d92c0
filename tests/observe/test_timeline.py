import json
import threading
import time
from collections import Counter

from priosched import Retry, current_task
from priosched.observe import trace

from ..support import PATIENCE, Child, Flaky

# What the Trace Event Format asks of each phase, beside ph, name, ts, pid and tid.
FIELDS = {"M": {"args"}, "X": {"dur"}, "i": {"s"}, "C": {"args"}, "b": {"cat", "id"}, "e": {"cat", "id"}}


def checked(path):
    events, waits = json.loads(path.read_text())["traceEvents"], Counter()
    for event in events:
        assert event.keys() >= {"ph", "name", "ts", "pid", "tid"} | FIELDS[event["ph"]]
        assert all(
            type(event.get(name, 0)) is int and event.get(name, 0) >= 0
            for name in ("ts", "dur", "pid", "tid")
        )
        if event["ph"] in "be":
            waits[event["id"], event["name"]] += 1 if event["ph"] == "b" else -1
            assert waits[event["id"], event["name"]] in (0, 1)
    assert not any(waits.values())
    spans = [event for event in events if event["ph"] == "X"]
    for a in spans:
        for b in spans:  # on one thread they nest, or do not touch
            assert not (a["tid"] == b["tid"] and a["ts"] < b["ts"] < a["ts"] + a["dur"] < b["ts"] + b["dur"])
    return events, spans


def test_a_trace_has_a_lane_for_each_worker_with_waits_retries_and_depth(make, tmp_path):
    sched, path = make(3, "w", retry=Retry(1, base=0.001, on=lambda error: True)), tmp_path / "run.json"
    together, workers = threading.Barrier(3, timeout=PATIENCE), set()
    sched.on("sent", lambda event: workers.add(event.worker))
    with trace(sched, path):
        sched.pause()
        for _ in range(3):
            sched.schedule(together.wait)
        sched.schedule(Flaky(OSError("SECRET")), id="flaky", key="k")
        for _ in range(10):
            sched.schedule(lambda: current_task().sleep(100), attempt_timeout=0.003)
        for n in range(60):
            sched.schedule(time.sleep, args=(0.002,), dedupe_key=n // 2)
        sched.submit(lambda: sched.submit(int).result())
        sched.cancel(sched.schedule(int, delay=100))
        sched.resume()
        sched.join()
    events, spans = checked(path)
    lanes = {e["args"]["name"] for e in events if e["name"] == "thread_name"}
    assert lanes == workers >= {"w_0", "w_1", "w_2"}  # the nested task, or one that stops late, adds a thread
    assert len(spans) == sched.metrics().queue_time.count
    assert [
        (s["args"]["outcome"], s["args"].get("error")) for s in spans if s["args"].get("id") == "flaky"
    ] == [
        ("retry", "OSError"),
        ("done", None),
    ]
    assert Counter(e["name"] for e in events if e["ph"] in "bi")["retry"] == sched.metrics().retried == 11
    assert (
        max(e["args"]["waiting"] for e in events if e["ph"] == "C") > 5 and "SECRET" not in path.read_text()
    )


def test_a_trace_may_begin_and_end_in_the_middle_of_tasks(blocked, gate, tmp_path):
    sched, path = blocked(), tmp_path / "run.json"
    earlier = sched.submit(int)
    with trace(sched, path):
        sched.schedule(int, delay=100)
        gate.open()
        earlier.result()
    assert [span["name"] for span in checked(path)[1]] == ["int"] and not sched._pool._hooks.by_event


def test_a_trace_opens_after_its_process_was_killed(tmp_path):
    script = """
        import os
        from priosched.observe import trace
        with Scheduler(2) as sched, trace(sched, sys.argv[1]):
            list(sched.map(abs, range(50)))
            sched.join()
            os.kill(os.getpid(), 9)
    """
    Child(script, path := tmp_path / "run.json").finish()
    assert len(checked(path)[1]) == 50
