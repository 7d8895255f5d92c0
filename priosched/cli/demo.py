"""`priosched demo`: priosched beside a `ThreadPoolExecutor`, with urgent requests and with throttling."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import median

import click
import requests
from rich.console import Console
from rich.table import Table

from ..scheduler import Scheduler

WORKERS, LATENCY = 4, 0.05
BACKGROUND, URGENT, BACKLOG = 60, 4, 120  # requests
RATE = 30  # the requests a second that the path /limited admits

Get = Callable[[str], requests.Response]

_admitted = deque([-1.0] * RATE, maxlen=RATE)  # the times of the latest requests to /limited


class _Handler(BaseHTTPRequestHandler):
    """Answers after `LATENCY` seconds, or at once with a 429."""

    def do_GET(self) -> None:
        is_refused = self.path == "/limited" and time.monotonic() - _admitted[0] < 1
        if not is_refused:
            if self.path == "/limited":
                _admitted.append(time.monotonic())
            time.sleep(LATENCY)
        self.send_response(429 if is_refused else 204)
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass


def _measure(usual: Executor, urgent: Executor, get: Get) -> list[str]:
    """One column of the table."""
    began = time.monotonic()

    def time_to_answer() -> float:
        get("/").raise_for_status()
        return time.monotonic() - began

    kinds = [[usual.submit(time_to_answer) for _ in range(BACKGROUND)]]
    kinds.append([urgent.submit(time_to_answer) for _ in range(URGENT)])
    waits = [f"{median(each.result() for each in futures):.2f} s" for futures in kinds]
    began = time.monotonic()
    delivered = sum(each.ok for each in usual.map(get, ["/limited"] * BACKLOG))
    return [*waits, f"{delivered} in {time.monotonic() - began:.1f} s"]


@click.command()
def demo() -> None:
    """Show urgent requests going first, and a backlog getting through throttling. Needs no network."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server, requests.Session() as session:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        session.trust_env = False  # ignore proxy settings, because the server is local

        def get(path: str) -> requests.Response:
            return session.get(f"http://127.0.0.1:{server.server_port}{path}", timeout=10)

        with ThreadPoolExecutor(WORKERS) as pool:
            theirs = _measure(pool, pool, get)
        with Scheduler(WORKERS, retry=3) as sched:
            api = sched.with_options(key="demo")
            ours = _measure(api, api.with_options(priority="high"), get)
        server.shutdown()

    table = Table(f"{WORKERS} workers, {LATENCY * 1000:.0f} ms a request", "ThreadPoolExecutor", "priosched")
    rows = (
        f"Median wait, {BACKGROUND} background",
        f"Median wait, {URGENT} urgent",
        f"Delivered, of {BACKLOG} throttled",
    )
    for row in zip(rows, theirs, ours, strict=True):
        table.add_row(*row)
    note = f"The urgent ones were queued last. The server throttled beyond {RATE} a second."
    Console(highlight=False).print(table, note)
