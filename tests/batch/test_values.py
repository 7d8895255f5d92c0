"""What becomes of results that are not plain JSON, and resetting jobs, on any store."""

import array
import dataclasses
import datetime
import enum
import shlex
import threading
import uuid
from decimal import Decimal
from pathlib import PurePosixPath

import pydantic
import pytest
from click.testing import CliRunner

import priosched
from priosched import Job, Provisional, StoreError, TierStatus, batch_status
from priosched.cli.commands import priosched as command

from ..support import PATIENCE, fail
from .test_contract import failing, jobs, never

DAY = datetime.date(2024, 2, 29)


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Order:
    total: Decimal
    days: set


class Model(pydantic.BaseModel):
    wait: datetime.timedelta


class Table(pydantic.BaseModel):
    cells: dict


class Dumps:
    def model_dump(self):
        return {"on": DAY}


def test_common_types_are_converted(run):
    pairs = [
        (DAY, "2024-02-29"),
        (datetime.datetime(2024, 1, 2, 3, 4, tzinfo=datetime.UTC), "2024-01-02T03:04:00+00:00"),
        (datetime.time(3, 4), "03:04:00"),
        (Decimal("0.10"), "0.10"),
        (uuid.UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        (PurePosixPath("a/b"), "a/b"),
        (Colour.RED, "red"),
        ({10, 9}, [9, 10]),
        (frozenset({1, "a"}), ["a", 1]),
        (Order(Decimal(1), {DAY}), {"total": "1", "days": ["2024-02-29"]}),
        (Model(wait=1), {"wait": "PT1S"}),
        (Dumps(), {"on": "2024-02-29"}),
        (array.array("i", [1, 2]), [1, 2]),
        ({DAY: 1, Colour.RED: 2, None: 3, 1.5: 4}, {"2024-02-29": 1, "red": 2, "null": 3, "1.5": 4}),
    ]
    result = run(lambda job: [given for given, _ in pairs], jobs("a"))
    assert result.results["a"] == [stored for _, stored in pairs]


def circle():
    items = []
    items.append(items)
    return items


NEEDS_RESET = {
    "object": object,
    "bytes": lambda: [b"x"],
    "nan": lambda: float("nan"),
    "lost key": lambda: {"in": [{1: "a", "1": "b"}]},
    "lost key in a model": lambda: Table(cells={1: "a", "1": "b"}),
    "tuple key": lambda: {(1, 2): 3},
    "circle": circle,
    "provisional": lambda: fail(Provisional(object())),
}


@pytest.mark.parametrize("kind", NEEDS_RESET)
def test_a_result_that_is_not_json_fails_its_job_and_stops_new_starts(run, kind):
    handler = lambda job: NEEDS_RESET[kind]() if job.id == "b" else 1  # noqa: E731
    error = failing(run, handler, jobs(*"abc"), concurrency=1, retry=0)
    assert "job 'b': its result is not JSON" in str(error) and "priosched reset" in str(error)
    assert (error.result.results, list(error.result.errors), error.result.skipped) == ({"a": 1}, ["b"], ["c"])


def test_every_job_that_was_running_with_such_a_result_stays_failed_until_it_is_reset(run, store):
    together, batch = threading.Barrier(4, timeout=PATIENCE), [*jobs(*range(6)), Job("low", priority="low")]
    failing(run, lambda job: (together.wait(), object()), batch, concurrency=4)
    assert batch_status(store)[0].tiers[0] == TierStatus(0, 0, 4, 2)

    second = failing(run, lambda job: "second", batch)
    assert (second.result.results, second.result.skipped) == ({4: "second", 5: "second"}, ["low"])

    advice = shlex.split(str(second).partition("only after: priosched")[2].replace("STORE", str(store)))
    assert CliRunner().invoke(command, advice).output == "Reset 4 jobs.\n"
    assert run(lambda job: "third", batch).started == 5


def test_tiers_above_a_job_that_waits_for_a_reset_still_run(run):
    failing(run, lambda job: object(), jobs("stuck"))
    batch = [Job("a", priority=2), Job("b", priority=1), Job("stuck"), Job("c", priority=-1)]
    assert list(failing(run, lambda job: 1, batch).result.results) == ["a", "b"]
    assert list(failing(run, lambda job: 1, batch, strict=False).result.results) == ["a", "b", "c"]


def test_a_reset_job_runs_again_and_may_have_other_data(run, store):
    run(lambda job: "old", jobs("a", 7, "kept"))
    priosched.open_batch(store, "test").reset(iter(["a", 7]))
    assert batch_status(store)[0].tiers == [TierStatus(0, 1, 0, 2)]
    assert run(lambda job: "new", jobs("a", 7, "kept")).results == {"a": "new", 7: "new", "kept": "old"}
    priosched.open_batch(store, "test").reset(["a"])
    assert run(lambda job: job.data, [Job("a", 5)]).results == {"a": 5}


def test_an_unknown_id_resets_nothing(run, store):
    run(lambda job: 1, jobs("a"))
    with pytest.raises(KeyError, match="typo"):
        priosched.open_batch(store, "test").reset(["a", "typo"])
    with pytest.raises(TypeError, match="a list of job ids"):
        priosched.open_batch(store, "test").reset("a")
    with pytest.raises(StoreError, match="no batch named 'typo'"):
        priosched.open_batch(store, "typo")
    assert run(never, jobs("a")).completed == 1


def test_a_running_batch_cannot_be_reset(run, store, gate, make):
    running = make(1).submit(run, lambda job: gate(), jobs("a"))
    gate.reached()
    with pytest.raises(StoreError, match="running"):
        priosched.open_batch(store, "test").reset(["a"])
    gate.open()
    assert running.result().completed == 1


def test_the_command_takes_ids_that_are_text_or_numbers(run, store):
    def reset(*ids):
        return CliRunner().invoke(command, ["reset", str(store), "--name", "test", *ids])

    run(lambda job: "old", jobs("1", 2, "c"))
    assert (reset().exit_code, reset("c", "9").exit_code, reset("1", "2").exit_code) == (2, 1, 0)
    assert run(lambda job: "new", jobs("1", 2, "c")).results == {"1": "new", 2: "new", "c": "old"}
