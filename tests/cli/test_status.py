import json

import pytest
from click.testing import CliRunner

from priosched import BatchError, Job, run_batch
from priosched.cli.commands import priosched

from ..support import fail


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
