"""Random faults and cancels, judged from the servers' logs."""

import gc
import os
import random
import threading
import time
from collections import Counter
from urllib.parse import urlsplit

import pytest

from priosched import Limit, RequestScheduler, Retry, TaskTimeout
from priosched.limits.limiter import WAKE_UP_ALLOWANCE

from ..server import content
from ..support import threads_of, until

CAP, RATE, BURST = 3, 300, 5
FAULTS = [{"fault": name} for name in ("reset", "cut", "cut-headers", "hang", "drip")] + [{"status": "500"}]


def descriptors():
    gc.collect()
    return len(os.listdir("/dev/fd"))


@pytest.mark.parametrize("seed", range(4))
def test_chaos(serve, ca, seed):
    rng, dice = random.Random(seed), random.Random(seed)
    rule = lambda arrival: dice.choice(FAULTS) if dice.random() < 0.15 else {}  # noqa: E731
    servers = [serve(f"127.0.0.{n}", rule=rule, tls=n == 3) for n in (1, 2, 3)]
    before = descriptors(), threading.active_count()
    limit = Limit(rate=RATE, burst=BURST, concurrency=CAP)
    http = RequestScheduler(8, "chaos", default_limit=limit, retry=Retry(2, base=0.002))
    attempts, calls, cancelled, timed_out = Counter(), [], set(), set()
    http.on("sent", lambda event: attempts.update([event.task.url]))
    for name in ("retry", "error"):
        http.on(name, lambda e: isinstance(e.error, TaskTimeout) and timed_out.add(urlsplit(e.task.url).path))
    http.pause()
    for n in range(300):
        method, server = rng.choice(["GET", "GET", "POST"]), rng.choice(servers)
        path = f"/{server.host}/{method}/{rng.randrange(40) if method == 'GET' else n}"
        url = server.url(path, size=3000, wait=0.002)
        future = http.request(method, url, priority=rng.randrange(3), attempt_timeout=0.25, verify=ca.path)
        calls.append((path, future))
    began = time.monotonic() - WAKE_UP_ALLOWANCE
    http.resume()
    for path, future in rng.sample(calls, 60):
        time.sleep(0.005)
        if http.cancel(future):
            cancelled.add(path)
    http.shutdown()
    until(lambda: not threads_of("chaos"))  # `shutdown` does not wait for an abandoned attempt
    until(lambda: http.pending == 0 and descriptors() <= before[0] and threading.active_count() <= before[1])

    log = [arrival for server in servers for arrival in server.log]
    outcomes, served = Counter(), Counter(arrival.path for arrival in log)
    for path, future in calls:
        outcome = "cancelled" if future.cancelled() else "failed" if future.exception() else "completed"
        outcomes[outcome] += 1
        assert outcome != "completed" or future.result().content == content(path, 3000)
    assert all(count <= (1 if "POST" in path else 3) for path, count in served.items())
    for server in servers:
        arrivals = sorted(server.log, key=lambda arrival: arrival.time)
        assert all(n <= BURST + (arrival.time - began) * RATE for n, arrival in enumerate(arrivals, 1))
        # The server learns late of a client that went, so only whole answers have a sure end.
        whole = [a for a in arrivals if a.whole and a.path not in cancelled | timed_out]
        assert max(sum(other.time <= a.time < other.ended for other in whole) for a in whole) <= CAP

    m = http.metrics()
    assert outcomes == Counter(completed=m.completed, failed=m.failed, cancelled=m.cancelled)
    assert m.deduped == len(calls) - len({path for path, _ in calls}) > 0
    assert len(log) <= m.run_time.count == attempts.total() <= len(attempts) + m.retried
    good = Counter(arrival.path for arrival in log if arrival.whole and arrival.status == 200)
    assert all(count == 1 for path, count in good.items() if path not in timed_out)
    assert all(
        served[urlsplit(url).path] == n
        for url, n in attempts.items()
        if urlsplit(url).path not in cancelled | timed_out
    )
    assert not http._pool._dispatcher._dedupe.tasks
