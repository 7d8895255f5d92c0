"""`priosched demo`: compares how long urgent requests wait in priosched and in a `ThreadPoolExecutor`."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import median

import click
import requests
from rich.console import Console
from rich.table import Table

from ..http import RequestScheduler

WORKERS, LATENCY = 4, 0.05
KINDS = {"background": (60, 0), "urgent": (4, 10)}  # the number of requests, and their priority


class _Handler(BaseHTTPRequestHandler):
    """Answers every request to the demo's local server with an empty response, after `LATENCY` seconds."""

    def do_GET(self) -> None:
        time.sleep(LATENCY)
        self.send_response(204)
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass


def _measure_waits(send: Callable[[str, int], Future[requests.Response]]) -> dict[str, list[float]]:
    """Send all the requests, one kind after the other. Return their response times in seconds, by kind."""
    waits = defaultdict(list)

    def queue(kind: str, number: int, priority: int) -> Future[requests.Response]:
        queued, future = time.monotonic(), send(f"/{kind}/{number}", priority)
        future.add_done_callback(lambda _: waits[kind].append(time.monotonic() - queued))
        return future

    futures = [queue(kind, n, priority) for kind, (count, priority) in KINDS.items() for n in range(count)]
    for future in futures:
        future.result().raise_for_status()
    return waits


@click.command()
def demo() -> None:
    """Show urgent requests overtaking a backlog. Needs no network."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server, requests.Session() as session:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        session.trust_env = False  # ignore proxy settings, because the server is local
        url = f"http://127.0.0.1:{server.server_port}"
        with ThreadPoolExecutor(WORKERS) as pool:
            theirs = _measure_waits(lambda path, priority: pool.submit(session.get, url + path))
        with RequestScheduler(WORKERS, session=session) as http:
            ours = _measure_waits(lambda path, priority: http.get(url + path, priority=priority))
        server.shutdown()

    table = Table("Median wait", "ThreadPoolExecutor", "priosched")
    for kind, (count, _) in KINDS.items():
        table.add_row(f"{count} {kind}", *(f"{median(waits[kind]):.2f} s" for waits in (theirs, ours)))
    console = Console(highlight=False)
    console.print(f"{WORKERS} workers, {LATENCY * 1000:.0f} ms a request, queued in this order:", table)
