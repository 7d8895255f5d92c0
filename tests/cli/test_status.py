import json
import signal

import pytest
from click.testing import CliRunner

from priosched import BatchError, Job, run_batch
from priosched.cli.commands import priosched
from priosched.fetch import Item, fetch

from ..support import Child, fail, until


def status(*args):
    return CliRunner().invoke(priosched, ["status", *map(str, args)])


def test_status_shows_tiers_and_errors_as_text_and_never_writes(tmp_path):
    store, batch = tmp_path / "jobs.db", [Job("ok", priority="high"), Job("bad"), Job("left", priority=-1.5)]
    with pytest.raises(BatchError):
        run_batch(
            lambda job: job.id == "ok" or fail(OSError("[red]\x1b[2J")),
            batch,
            store=store,
            name="[b]",
            retry=0,
        )
    before = store.read_bytes()
    words = status(store).output.replace("│", " ").split()
    assert "high 1 0 0 normal 0 1 0 -1.5 0 0 1" in " ".join(words)
    assert words[0] == "[b]" and words[-3:] == ["bad:", "OSError:", "[red]\\x1b[2J"]
    (shown,) = json.loads(status(store, "--json").output)
    assert (shown["done"], shown["failed"], shown["remaining"], shown["errors"][0]["id"]) == (1, 1, 1, "bad")
    assert store.read_bytes() == before and list(tmp_path.iterdir()) == [store]


def test_status_works_while_the_batch_runs(tmp_path):
    store = tmp_path / "jobs.db"
    handler = lambda job: json.loads(status(store, "--json").output)[0]["done"]  # noqa: E731
    assert run_batch(handler, map(Job, range(3)), store=store, name="n", concurrency=1).results == {
        0: 0,
        1: 1,
        2: 2,
    }


def test_a_missing_store_is_an_error_and_is_not_created(tmp_path):
    result = status(tmp_path / "typo.db")
    assert result.exit_code == 1 and "no such file" in result.output and not list(tmp_path.iterdir())


def test_status_takes_a_fetch_folder_and_shows_its_transfers(serve, tmp_path, make, gate):
    server = serve(rule=lambda arrival: {"raw": [gate, b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"]})
    running = make(1).submit(fetch, [Item(server.url(), path="report.pdf")], tmp_path)
    gate.reached()
    assert json.loads(status(tmp_path, "--json").output)[0]["running"][0]["id"].startswith("report.pdf ")
    gate.open()
    running.result()
    assert json.loads(status(tmp_path, "--json").output)[0]["done"] == 1


def test_watch_goes_on_until_ctrl_c(tmp_path):
    run_batch(lambda job: 1, [Job("a")], store=tmp_path / "jobs.db", name="first")
    child = Child(
        "from priosched.cli import main; main()", "status", tmp_path / "jobs.db", "--watch", "--json"
    )
    assert len(json.loads(child.stdout.readline())) == 1
    run_batch(lambda job: 1, [Job("a")], store=tmp_path / "jobs.db", name="second")
    until(lambda: len(json.loads(child.stdout.readline())) == 2)
    child.send_signal(signal.SIGINT)
    child.finish()
    assert (child.returncode, child.errors) == (0, "")
