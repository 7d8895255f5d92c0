import dataclasses

import pytest

from priosched import Limit, Retry


@pytest.mark.parametrize(
    ("n", "roll", "wait"), [(0, 0.5, 0.5), (3, 0.5, 4), (3, 0, 2), (3, 1, 6), (7, 0.5, 30), (10**6, 1, 45)]
)
def test_backoff_doubles_up_to_the_cap_and_varies_by_the_jitter(n, roll, wait):
    assert Retry().backoff(n, roll) == wait


@pytest.mark.parametrize(
    ("on", "selected"),
    [
        (None, [1, 1, 0]),
        (KeyError, [1, 0, 0]),
        ((OSError, SystemExit), [0, 1, 1]),
        (lambda e: e.args, [0, 1, 0]),
    ],
)
def test_on_is_a_type_a_tuple_or_a_predicate(on, selected):
    assert [Retry(on=on).selects(error) for error in (KeyError(), OSError(1), SystemExit())] == selected


@pytest.mark.parametrize(("value", "name"), [(Limit(), "rate"), (Retry(), "retries")])
def test_policies_are_frozen(value, name):
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(value, name, 1)
