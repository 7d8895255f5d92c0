"""The `priosched fetch` command, in a process of its own."""

import csv
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from urllib.parse import quote, quote_plus, urlsplit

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
_WORDS = (
    "annual report summer photo data set train final draft map lake red shoe part v2 IMG "
    "Straße café 東京 отчёт"
)
_SIGNATURE = (
    "X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Credential=KEY%2F20240101%2Feu-west-1%2Fs3%2Faws4_request"
    "&X-Amz-Date=20240101T000000Z&X-Amz-Expires=3600&X-Amz-SignedHeaders=host&X-Amz-Signature="
)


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
        report.compare("2,000 files of 4 kB", "s", lambda: ours()[0], {"aria2c": aria2c}, at_most=1.5)


def varied_urls(count: int) -> Iterator[str]:
    """URLs in the styles of data sets, shops, wikis and APIs. A few hosts have many, and most have few."""
    chance, words = random.Random(0), _WORDS.split()
    for n in range(count):
        site, token = int(50_000 ** chance.random()), uuid.UUID(int=chance.getrandbits(128))
        title = " ".join(chance.choices(words, [10] * 16 + [2] * 4, k=chance.randint(1, 4)))
        slug, kind = title.replace(" ", "-"), chance.choice(["jpg", "JPG", "png", "pdf", "tar.gz", "parquet"])
        styles = {
            f"/images/{token.hex[:2]}/{token}.{kind}": 25,
            f"/wp-content/uploads/{2010 + n % 15}/{1 + n % 12:02}/{quote(slug)}-{n}-300x200.{kind}": 20,
            f"/cdn/shop/products/{n}_1024x.{kind}?v={token.time_low}&width=800": 15,
            f"/datasets/v1.2/resolve/main/train-{n:07}-of-{count}.{kind}": 10,
            f"/api/v2/items/{n}/export?format=csv&q={quote_plus(title)}": 10,
            f"/Shared Documents/{title} ({n}).{kind}": 5,
            f"/wiki/{quote(title).lower()}_{n}#History": 5,
            f"/image/fetch/w_640,q_auto/{quote(f'https://photos.example/{n}.{kind}', safe='')}": 5,
            f"/exports/{token}.{kind}?{_SIGNATURE}{token.hex * 2}": 4,
            f"/news/../~{words[n % 9]}/{slug}-{n}/": 1,
        }
        (path,) = chance.choices(list(styles), list(styles.values()))
        yield f"{'https' if site % 5 else 'http'}://{words[site % 9]}.site{site}.localhost{path}"


def long_list(report: Report, count: int = 1_000_000) -> None:
    with tempfile.TemporaryDirectory() as folder:
        with open(path := f"{folder}/list.csv", "w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([["url"], *([url] for url in varied_urls(count))])

        def read() -> float:
            began = time.process_time()
            with open(path, encoding="utf-8", newline="") as file:
                for row in csv.reader(file):
                    urlsplit(row[0])
            return time.process_time() - began

        report.compare(
            f"CPU time before the first of {count:,} requests",
            "s",
            partial(cpu_before_first_request, path),
            {"csv and urlsplit": read},
            at_most=5,
        )


def cpu_before_first_request(path: str) -> float:
    """Every request goes to a proxy that never answers. The command is killed when the first one arrives."""
    with tempfile.TemporaryDirectory() as out, socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        environment = os.environ | {"http_proxy": address, "https_proxy": address, "no_proxy": ""}
        words = [sys.executable, "-m", "priosched", "fetch", path, "-o", out]
        before = os.times()
        with subprocess.Popen(words, env=environment, stderr=subprocess.DEVNULL) as child:
            try:
                proxy.settimeout(600)
                proxy.accept()[0].close()
            finally:
                child.kill()
        after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def run(report: Report) -> None:
    report.compare(
        "the mixed job, sorted, through fetch", "s", mixed_job, {"the library": library}, at_most=1.1
    )
    small_files(report)
    long_list(report)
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
