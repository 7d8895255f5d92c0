"""Requests a second against a server that answers at once, and how soon an abort frees its worker."""

import os
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import certifi
from requests_futures.sessions import FuturesSession

from priosched import RequestScheduler

from .harness import Report
from .servers import hosts

WORKERS = 8


def rate(kind: Any, base: str, count: int, **options: Any) -> float:
    with kind(max_workers=WORKERS) as client:
        began = time.perf_counter()
        for future in [client.get(f"{base}/{n}?size=100", **options) for n in range(count)]:
            future.result().raise_for_status()
        return count / (time.perf_counter() - began)


def slowest_abort(base: str) -> float:
    slowest = 0.0
    with RequestScheduler(1) as http:
        for fault in ("hang", "drip-headers", "drip") * 5:
            future = http.get(f"{base}/?size=1000&fault={fault}")
            time.sleep(0.05)
            began = time.perf_counter()
            http.cancel(future)
            http.submit(int).result()
            slowest = max(slowest, time.perf_counter() - began)
    return slowest


def run(report: Report) -> None:
    def compare(work: str, bound: float, *args: Any, **options: Any) -> None:
        ours, theirs = (partial(rate, kind, *args, **options) for kind in (RequestScheduler, FuturesSession))
        report.compare(work, "a second", ours, {"requests-futures": theirs}, at_least=bound)

    print(f"{len(os.environ)} environment variables, which requests scans for each call")
    with hosts(["instant", "tls"], keep_log=False) as servers, tempfile.TemporaryDirectory() as folder:
        plain, secure = servers.bases
        compare("requests, keep-alive", 1.4, plain, 4000)
        bundle = Path(folder, "bundle.pem")  # the default bundle, and the one CA that signs for loopback
        bundle.write_bytes(Path(certifi.where()).read_bytes() + Path(servers.ca_path).read_bytes())
        compare(
            "requests, new TLS connections",
            3,
            secure,
            200,
            verify=str(bundle),
            headers={"Connection": "close"},
        )
        took = slowest_abort(plain)
        report.check(f"an abort frees its worker in at most {took * 1000:.1f} ms", took < 0.1)
