"""`run_map`, on both stores. `sdks/test_notebook.py` has it with pandas, in a real kernel."""

import dataclasses
import datetime
import enum
import math
import signal
import threading
from collections import Counter, namedtuple
from functools import partial
from typing import NamedTuple

import pydantic
import pytest

from priosched import (
    BatchError,
    Job,
    Limit,
    StoreError,
    add_jobs,
    batch_status,
    current_task,
    open_batch,
    run_map,
    run_worker,
)

from ..support import Child, fail, run_script


@pytest.fixture
def on_both(store):
    return partial(run_map, store=store, name="test", retry=0)


@pytest.fixture
def on_file(path):
    return partial(run_map, store=path, name="test", retry=0)


def never(item):
    raise AssertionError("it has run again")


def test_items_may_be_reordered_removed_and_added(on_both):
    assert on_both(str.upper, iter("abc")) == ["A", "B", "C"]
    assert on_both(lambda item: item, ["d", "c", "a"]) == ["d", "C", "A"]
    assert on_both(never, ["b", "d"]) == ["B", "d"]


def test_equal_items_each_get_a_call_of_their_own(on_both):
    counter = iter(range(99))
    assert sorted(on_both(lambda _: next(counter), ["same"] * 3)) == [0, 1, 2]
    assert sorted(on_both(lambda _: next(counter), ["same"] * 4)) == [0, 1, 2, 3]


def test_two_maps_in_one_store_do_not_see_each_others_results(on_both):
    assert [on_both(fn, ["a"], name=fn.__name__) for fn in (str.upper, len)] == [["A"], [1]]


@dataclasses.dataclass
class Charge:
    amount: int


class Refund(Charge):
    pass


class Point(NamedTuple):
    x: int


class Size(enum.IntEnum):
    SMALL = 1


class Yes(pydantic.BaseModel):
    words: set[str] = set()


class No(Yes):
    pass


class Vote(pydantic.BaseModel):
    answer: Yes | No
    url: pydantic.AnyUrl = pydantic.AnyUrl("https://example.com/a")


def test_items_that_differ_only_in_type_are_different_items(on_file):
    day = datetime.date(2020, 1, 2)
    items = [
        1,
        "1",
        True,
        1.0,
        Size.SMALL,
        [1],
        (1,),
        {1},
        Point(1),
        {1: 1},
        {"1": 1},
        None,
        "None",
        math.nan,
    ]
    items += [
        Charge(5),
        Refund(5),
        {"amount": 5},
        day,
        day.isoformat(),
        Vote(answer=Yes()),
        Vote(answer=No()),
    ]
    items += [Vote(answer=No(), url="https://example.com/b")]
    on_file(repr, items)
    assert on_file(never, items[::-1]) == [repr(item) for item in items[::-1]]


def test_field_names_and_hidden_fields_count(on_file):
    class Photo(pydantic.BaseModel):
        pixels: str = pydantic.Field(exclude=True)

    items = [namedtuple("Row", "buy")(5), namedtuple("Row", "sell")(5), Photo(pixels="a"), Photo(pixels="b")]
    on_file(repr, items)
    assert on_file(never, items[::-1]) == [repr(item) for item in items[::-1]]


def test_a_value_whose_text_hides_its_content_is_refused(on_file):
    class Login(pydantic.BaseModel):
        password: pydantic.SecretStr

    with pytest.raises(TypeError, match="pass id="):
        on_file(never, [Login(password="a")])


def test_an_error_of_parse_names_its_item_or_takes_its_place(on_file):
    with pytest.raises(ValueError, match="item 1"):
        on_file(str, ["1", "x"], parse=int)
    assert list(map(type, on_file(never, ["1", "x"], parse=int, return_exceptions=True))) == [int, ValueError]


def test_a_function_cannot_add_jobs(on_file):
    with pytest.raises(BatchError, match="add_jobs cannot"):
        on_file(lambda _: add_jobs([Job(1)]), [1])


def test_the_order_of_keys_and_of_a_set_does_not_count(on_file):
    words = [str(n) for n in range(50)]
    on_file(lambda item: 1, [{"a": 1, "b": [{2, "x"}]}, Yes(words=words)])
    assert on_file(never, [{"b": [{"x", 2}], "a": 1}, Yes(words=words[::-1])]) == [1, 1]


def test_the_ids_under_which_results_are_stored_never_change(on_file, path):
    on_file(lambda item: 1, ["a", "a", {"b": [1.5, None, Charge(2), {3}]}, Vote(answer=No())])
    assert [id for id, _ in open_batch(path, "test").results()] == [
        "ac8d8342bbb2362d13f0a559a3621bb4",
        "ac8d8342bbb2362d13f0a559a3621bb4-2",
        "5f0a99c8c96da080d619136511d5f3e1",
        "4425e566ac78b6bd203193ed1a6f0827",
    ]


def test_the_store_does_not_keep_the_items(on_file, path):
    on_file(len, ["a secret text"])
    assert b"secret" not in b"".join(each.read_bytes() for each in path.parent.iterdir())


def test_with_id_the_function_gets_any_item_and_a_changed_one_keeps_its_result(on_file):
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"item 1 .* pass id="):
        on_file(never, [(0, 0), (1, lock)])
    assert on_file(lambda item: item[1] is lock, [(1, lock)], id=lambda item: item[0]) == [True]
    assert on_file(never, [(1, "changed")], id=lambda item: item[0]) == [True]


def test_results_come_back_as_stored_or_as_parse_makes_them(on_both):
    assert on_both(lambda word: Yes(words={word}), ["a"]) == [{"words": ["a"]}]
    assert on_both(never, ["a"], parse=Yes.model_validate) == [Yes(words={"a"})]


def test_nan_may_be_an_item_and_a_result(on_both):
    on_both(lambda item: [item], [math.nan])
    assert math.isnan(on_both(never, [float("nan")])[0][0])


@pytest.mark.parametrize("items", [[0], [0, 1, 2]])
def test_a_result_that_cannot_be_stored_stops_the_map(on_both, items):
    with pytest.raises(BatchError, match=r"not JSON.*\nThat job is item 0\."):
        on_both(bytes, items, concurrency=1, return_exceptions=True)


def test_a_failure_stops_no_other_item_and_the_next_call_runs_only_the_failed(on_both):
    with pytest.raises(
        BatchError, match=r"2 of 4 items failed\. The first is item 1: ValueError.*\n.*next call"
    ):
        on_both(int, ["1", "x", "3", "y"])
    assert on_both(str.upper, ["1", "x", "3", "y"]) == [1, "X", 3, "Y"]


def test_with_return_exceptions_a_failed_items_place_has_its_exception(on_both):
    error = KeyError("no")
    assert on_both(lambda n: n or fail(error), [1, 0], return_exceptions=True, parse=str) == ["1", error]


def test_an_item_that_has_timed_out_has_an_exception_too(on_file):
    [error] = on_file(lambda _: current_task().sleep(99), [1], attempt_timeout=0.01, return_exceptions=True)
    assert isinstance(error, Exception)
    assert "TaskTimeout" in str(error)


def test_an_async_function_is_awaited(on_file):
    async def double(n):
        return 2 * n

    assert on_file(double, [1, 2]) == [2, 4]


def test_key_cost_and_priority_may_be_functions_of_the_item(on_both):
    seen = []
    options = {"key": str, "cost": abs, "priority": abs, "limit": Limit(rate=1000, burst=9), "concurrency": 1}
    on_both(lambda n: seen.append((current_task().key, current_task().cost)), [1, 3, 2], **options)
    assert seen == [("3", 3), ("2", 2), ("1", 1)]


def test_the_limit_applies_to_the_key_which_is_the_name(on_file):
    assert on_file(lambda _: current_task().key, [1]) == ["test"]


def test_an_error_about_a_cost_names_the_item(on_file):
    with pytest.raises(ValueError, match=r"can never fit.*\nThat job is item 1\."):
        on_file(never, [1, 2], limit=Limit(rate=1), cost=abs)


@pytest.mark.parametrize("items", ["text", b"text", 5])
def test_a_string_is_not_taken_for_its_characters(on_file, items):
    with pytest.raises(TypeError, match="a list of inputs"):
        on_file(never, items)


def test_no_items_give_no_results(on_both):
    assert on_both(never, []) == []


def test_it_says_how_many_results_came_from_an_earlier_call(on_both, caplog):
    for count in (2, 3, 3):
        on_both(abs, range(count))
    assert caplog.messages == [
        f"map 'test': {count} of 3 results come from an earlier call. A new name starts afresh."
        for count in (2, 3)
    ]


def test_status_failures_and_reset_work_on_a_map(on_both, store):
    on_both(int, ["1", "x"], return_exceptions=True)
    batch = open_batch(store, "test")
    assert [(tier.done, tier.failed) for tier in batch_status(store)[0].tiers] == [(1, 1)]
    assert ["ValueError" in each.error for each in batch.failures()] == [True]
    batch.reset(id for id, _ in batch.results())
    assert on_both(str, ["1", "x"]) == ["1", "x"]


def test_a_worker_refuses_a_map(database):
    run_map(abs, [1], store=database, name="test")
    with pytest.raises(StoreError, match="is a map"):
        run_worker(abs, store=database, name="test", any_handler=True)


def test_it_survives_being_killed(store):
    script = """
        from priosched import run_map
        def square(n):
            say(n)
            if n == 60 and sys.argv[2] == "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            return n * n
        squares = run_map(square, range(100), store=sys.argv[1], name="test", concurrency=4)
        say(squares == [n * n for n in range(100)])
        """
    location = f"{store}?takeover=1" if isinstance(store, str) else store
    first = (child := Child(script, location, "dies")).finish()
    *second, is_right = Child(script, location, "lives").finish()
    assert (child.returncode, is_right) == (-signal.SIGKILL, "True")
    assert sum(count - 1 for count in Counter(first + second).values()) <= 4


@pytest.mark.parametrize("prelude", ["", "sys.modules['rich'] = None"])
def test_it_prints_nothing_without_a_terminal_and_needs_no_extra(path, prelude):
    script = f"{prelude}\nfrom priosched import run_map\nsay(run_map(abs, [-1], store=sys.argv[1], name='n'))"
    assert run_script(script, path) == ["[1]"]
