import io
import re
import threading

import pytest
from rich.console import Console

from priosched import Job, Limit, RetryAfter, run_batch
from priosched.observe import Progress

from ..support import Flaky, until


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
    assert lines[-1] == "paused: busy; limited: [slow]" and max(map(len, lines)) <= width
    assert width < 80 or re.search(r"/s, 0:00:\d\d left", lines[-2])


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
