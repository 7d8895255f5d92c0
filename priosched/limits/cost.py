"""What a task costs, whether its limits can ever allow that, and correcting the cost afterwards."""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from .. import checks
from ..policy import Level, Limit
from ..redaction import shown

CostArgument = float | Mapping[str, float]  # as a user gives it
Cost = Mapping[str | None, float]  # the permits for each unit; None stands for the limits with no unit

ONE: Cost = {None: 1}


class Demand(NamedTuple):
    """What decides when a task may start."""

    key: Hashable
    cost: Cost
    priority: float


def check_cost(value: CostArgument) -> Cost:
    if type(value) is int and value == 1:
        return ONE
    if not isinstance(value, Mapping):
        return ONE if checks.non_negative("cost", value) == 1 else {None: checks.number("cost", value)}
    for unit in value:
        if not isinstance(unit, str):
            raise checks.wrong_type("each unit in cost", "text", unit)
    return {**ONE, **{unit: checks.non_negative(f"cost[{unit!r}]", amount) for unit, amount in value.items()}}


def as_argument(cost: Cost) -> CostArgument:
    """The reverse of `check_cost`."""
    return {unit: amount for unit, amount in cost.items() if unit is not None} or cost[None]


def most_in_window(limit: Limit) -> int:
    assert limit.rate is not None
    return math.ceil(max(limit.rate, limit.burst))


def check_cost_fits(cost: Cost, levels: Iterable[Level]) -> None:
    """Raise a `ValueError` if a task with this cost could never pass these limits."""
    for key, limits in levels:
        for limit in limits:
            if limit.rate is not None and cost.get(limit.unit, math.inf) > most_in_window(limit):
                raise _misfit(cost, "default_limit" if key is None else f"the limit of {shown(key)}", limit)


def _misfit(cost: Cost, name: str, limit: Limit) -> ValueError:
    if limit.unit not in cost:
        return ValueError(f"{name} counts {limit.unit}, so the task needs cost={{{limit.unit!r}: ...}}")
    return ValueError(
        f"a cost of {cost[limit.unit]:,} can never fit {name}, which allows {most_in_window(limit):,} "
        f"{limit.unit or 'permits'} in {limit.per:g} s"
    )


def corrected(charged: Cost, value: CostArgument) -> Cost:
    """The cost after `set_cost(value)`. A unit that `value` does not name stays as it was charged."""
    cost, units = check_cost(value), [unit for unit in charged if unit is not None]
    if units and cost.keys().isdisjoint(units):
        raise ValueError(f"this task's cost is in {units[0]}, so call set_cost({{{units[0]!r}: ...}})")
    return {**charged, **cost}


def negated(cost: Cost) -> Cost:
    return {unit: -amount for unit, amount in cost.items()}
