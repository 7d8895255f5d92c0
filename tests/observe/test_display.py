import io
import re
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial

import pytest
from rich.console import Console

from priosched import BatchError, Job, Limit, RetryAfter, run_batch
from priosched.observe import Progress

from ..batch.conftest import path, run, store  # noqa: F401
from ..services import HttpError
from ..support import Flaky, fail, in_thread, until


@pytest.mark.parametrize("width", [40, 80])
def test_on_a_terminal_it_fits_and_names_throttled_keys(make, width, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    sched, screen = make(1, limits={"[slow]": Limit(rate=1, per=3600)}), io.StringIO()
    with Progress(sched, console=Console(file=screen, force_terminal=True, width=width)):
        until(lambda: "0/0 done" in screen.getvalue())  # the rate counts from the display's first look
        for key in ("[slow]", "[slow]", None):
            sched.schedule(int, key=key)
        sched.schedule(Flaky(RetryAfter(500)), key="busy")
        sched.submit(divmod, 1, 0).exception()
        until(lambda: "2/5 done, 1 failed" in screen.getvalue())
    lines = re.split(r"[\r\n]+", re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", screen.getvalue()).strip())
    assert max(map(len, lines)) <= width
    if width == 80:
        assert re.match(r"busy: paused \(RetryAfter\), next try in 0:08:\d\d, gives up in", lines[-2])
        assert lines[-1].startswith("[slow]: limited (Limit(rate=1, per=3600)), next try in")


def test_elsewhere_it_prints_plain_lines_for_a_batch(tmp_path, capsys):
    with Progress() as progress:
        run_batch(lambda job: 1, map(Job, range(3)), store=tmp_path / "db", name="n", on_progress=progress)
    out, err = capsys.readouterr()
    assert out == "" and re.fullmatch(r"3/3 done, 0 failed, [\d,.]+/s", err.splitlines()[-1])


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_large_download_is_shown_with_its_bytes(http, serve, tmp_path, monkeypatch, is_terminal):
    monkeypatch.setenv("TERM", "xterm")
    head, finish = b"HTTP/1.1 200 OK\r\nContent-Length: 3000000\r\n\r\n", threading.Event()
    server = serve(rule=lambda arrival: {"raw": [head, bytes(1 << 20), finish.wait, None]})
    screen, sent = io.StringIO(), []
    with Progress(http, console=Console(file=screen, force_terminal=is_terminal, width=100)):
        http.on("sent", sent.append)
        http.get(server.url(), to=tmp_path / "big.bin", retry=0)
        until(lambda: sent and sent[0].task.download.saved == 1 << 20)
    finish.set()
    assert ("1 of 3 MB  big.bin" if is_terminal else "big.bin: 1 of 3 MB") in screen.getvalue()


def shown_during(run_with, is_ready):
    """Runs a batch with a display until `is_ready(text)`, and returns the display's last lines until then."""
    screen, scheds = io.StringIO(), []

    @contextmanager
    def observe(sched):
        scheds.append(sched)
        yield

    def run_until_stopped():
        with suppress(BatchError):
            run_with(on_progress=progress, observe=observe)

    with Progress(console=Console(file=screen, force_terminal=True, width=200)) as progress:
        thread = in_thread(run_until_stopped)
        try:
            until(lambda: is_ready(screen.getvalue()))
            return screen.getvalue().rpartition(" done, ")[2]
        finally:
            scheds[0].interrupt()
            thread.join()


@pytest.mark.parametrize("key", ["api", None])
def test_a_paused_batch_says_why_and_for_how_long(run, key, monkeypatch, caplog):  # noqa: F811
    monkeypatch.setenv("TERM", "xterm")
    jobs, refusal = [Job(n, key=key) for n in range(20)], HttpError(429, {"retry-after": "1800"})
    text = shown_during(partial(run, lambda job: fail(refusal), jobs), lambda text: "paused" in text)
    wait = "0:(29|30):" if key else "0:0(0|1):"
    assert re.search(rf"at least {wait}\d\d left", text)
    assert re.search(rf"{key or 'no key'}: paused \(429\), next try in {wait}", text)
    assert "is paused (429)" in caplog.text


def test_a_daily_limit_shows_in_the_time_left_before_it_binds(run, monkeypatch):  # noqa: F811
    monkeypatch.setenv("TERM", "xterm")
    jobs, limits = (
        [Job(n, key="api") for n in range(12_000)],
        {"api": Limit(rate=1000, per=86400, burst=1000)},
    )
    batch = partial(run, lambda job: time.sleep(0.05), jobs, limits=limits, concurrency=2)
    assert re.search(
        "at least 1[01]\\.\\d days", shown_during(batch, lambda text: re.search(r"\b[1-9]\d*/12,000", text))
    )


def test_no_time_left_is_estimated_while_a_key_is_down(run, monkeypatch):  # noqa: F811
    monkeypatch.setenv("TERM", "xterm")
    jobs = [Job(n, key="api") for n in range(200)]
    batch = partial(run, lambda job: job.id < 20 or fail(ConnectionRefusedError()), jobs)
    text = shown_during(batch, lambda text: "down" in text)
    assert "api: down (connection refused)" in text
    assert "left" not in text
