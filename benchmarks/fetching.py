"""The `priosched fetch` command, in a process of its own."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from tests.nginx import nginx

from . import mixed
from .harness import Report
from .servers import hosts

# Linux's own count of the peak, which a child does not inherit.
_MAIN = """
import atexit, re, signal
from priosched.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with it ignored
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
main()
"""


def command(urls: list[str], *options: object, interrupt_after: float | None = None) -> tuple[float, float]:
    """Seconds, from the start or from Ctrl-C, and the peak memory in MB."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "list").write_text("\n".join(urls))
        words = [
            sys.executable,
            "-c",
            _MAIN,
            "fetch",
            f"{folder}/list",
            "-o",
            f"{folder}/out",
            *map(str, options),
        ]
        began = time.monotonic()
        child = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        if interrupt_after is not None:
            time.sleep(interrupt_after)
            began = time.monotonic()
            os.kill(child.pid, signal.SIGINT)
        out = child.communicate()[0]
        assert child.returncode == (0 if interrupt_after is None else 130), out
        return time.monotonic() - began, int(out.split()[-1]) / 1024


def mixed_job(interrupt_after: float | None = None) -> float:
    options = [
        "--limit",
        f"127.0.0.1={mixed.RATE}/s",
        "--timeout",
        mixed.TIMEOUT,
        "--retries",
        5,
        "--max-time",
        mixed.MAX_TIME,
    ]
    with hosts(mixed.KINDS) as servers:
        return command(mixed.job(servers, "sorted", 0)[0], *options, interrupt_after=interrupt_after)[0]


def library() -> float:
    with hosts(mixed.KINDS) as servers:
        return max(mixed.drive(mixed.ours, servers, mixed.job(servers, "sorted", 0)[0], []).values())


def small_files(report: Report, count: int = 2000, connections: int = 16) -> None:
    with nginx() as server:
        for n in range(count):
            (server.root / f"{n}.bin").write_bytes(os.urandom(4000))
        urls = [f"{server.base}/{n}.bin" for n in range(count)]

        def aria2c() -> float:
            with tempfile.TemporaryDirectory() as folder:
                began = time.monotonic()
                words = [
                    "aria2c",
                    "--no-conf",
                    "-q",
                    "-i",
                    "-",
                    "-d",
                    folder,
                    "-j",
                    str(connections),
                    "--no-proxy=127.0.0.1",
                ]
                subprocess.run(words, input="\n".join(urls).encode(), check=True)
                assert len(os.listdir(folder)) == count
                return time.monotonic() - began

        ours = partial(command, urls, "-j", connections, "--per-host", connections)
        report.compare("2,000 files of 4 kB", "s", lambda: ours()[0], {"aria2c": aria2c}, at_most=1)


def run(report: Report) -> None:
    report.compare(
        "the mixed job, sorted, through fetch", "s", mixed_job, {"the library": library}, at_most=1.1
    )
    small_files(report)
    took = mixed_job(interrupt_after=2)
    report.check(f"Ctrl-C exits in {took:.2f} s", took < 1)
    with hosts(["instant"] * 4, keep_log=False) as servers:
        many = [f"{servers.bases[n % 4]}/files/{n}.bin?size=100" for n in range(100_000)]
        for work, urls in (
            ("100,000 URLs", many),
            ("one 2 GB file", [f"{servers.bases[0]}/big?size={2**31}"]),
        ):
            took, peak = command(urls)
            report.check(f"{work}: {peak:.0f} MB at most, in {took:.0f} s", peak < 200)
