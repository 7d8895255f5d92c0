"""How processes spend from the same rates, through a store. Nothing here does I/O.

The store has one record for each key, with the state of its rates. Just before an attempt, a process asks
the store to spend the attempt's cost now, or else to say how long to wait.

A process that is refused leaves a note in the record. Processes that began to wait later are refused until
it has been served, so they take turns, and neither a costly task nor a process with a lower limit is starved.
A note expires if its process does not come back on time, so one that is killed holds up nobody for long.
A task that has to leave a reserve stands behind all those that need not.
"""

import json
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from ..policy import Level, Limit
from .cost import Cost
from .limiter import LONG_AGO, SHARED_ALLOWANCE, Rate

MOST_LATENESS = 0.1  # the seconds by which a process may be late, before its turn goes to the next
# A refused process asks again within so many seconds, to keep its turn and to see refunds.
_SHORTEST_WAIT, _LONGEST_WAIT = 0.002, 0.25


class Spend(NamedTuple):
    """The cost of an attempt that is about to start."""

    levels: Sequence[Level]  # those that have a rate, the innermost first
    cost: Cost
    is_urgent: bool
    ready_at: float  # from when the task could have started
    refused_since: float  # when its process began to wait for one of these keys, or else infinity


class Adjustment(NamedTuple):
    """A debt, or a negative refund of what was spent at `at`."""

    levels: Sequence[Level]
    change: Cost
    at: float


class Request(NamedTuple):
    """All that one process wants of one transaction. Its times are on that process's clock."""

    spends: Sequence[Spend]  # the most urgent first
    adjustments: Sequence[Adjustment]
    margin: float  # the most seconds that may pass between the spending and the start

    def record_keys(self) -> list[str]:
        """The keys whose records are needed."""
        items: list[Spend | Adjustment] = [*self.spends, *self.adjustments]
        return list(map(_key_text, {level.key for item in items for level in item.levels}))


class Refusal(NamedTuple):
    """The key whose rate does not allow a task yet, when to ask again, and about when it will."""

    key: Hashable
    ask_again_at: float
    ready_at: float
    limit: Limit
    spares_urgent: bool  # whether the task had to leave a reserve, which an urgent one may use


Reply = float | Refusal  # a number means that the cost is spent, and is the time by which the task must start


class LimitStore(Protocol):
    """A connection to a store of shared rates, for one thread. It connects when it needs to."""

    def spend(self, request: Request) -> list[Reply]:
        """Carry out a request in one transaction, and reply to each of its spends. Raises `StoreError`."""

    def close(self) -> None: ...


def with_rates(levels: Iterable[Level]) -> list[Level]:
    return [level for level in levels if any(limit.rate for limit in level.limits)]


def _key_text(key: Hashable) -> str:
    return json.dumps(key, separators=(",", ":"))


def _leaves_reserve(spend: Spend, rate: Rate) -> bool:
    return rate.limit.reserve > 0 and not spend.is_urgent


class _Note(NamedTuple):
    """A process's place in the line for one rate."""

    rate: str
    since: float
    due_at: float  # when it is going to ask again
    leaves_reserve: bool


class _Record:
    """One key's record. Its times count from when it was written, so a clock that is set back is harmless."""

    def __init__(self, text: str, written_at: float, now: float) -> None:
        stored = json.loads(text)
        self._now = now
        self._rates: dict[str, Rate] = {}
        # For each rate: until when it matters, when its bucket is full, and the slices of its window.
        self._states = {
            name: (end + written_at, full_at + written_at, [[at + written_at, n] for at, n in slices])
            for name, (end, full_at, slices) in stored.get("rates", {}).items()
        }
        self.line = {
            asker: _Note(rate, since + written_at, due_at + written_at, leaves_reserve)
            for asker, (rate, since, due_at, leaves_reserve) in stored.get("line", {}).items()
            if due_at + written_at + MOST_LATENESS > now
        }

    def rates(self, level: Level) -> dict[str, Rate]:
        """The level's rates by name. Processes share the rates that have the same period and unit."""
        if self._rates:
            return self._rates
        seen = Counter[str]()
        for limit in level.limits:
            if limit.rate:
                seen[kind := f"{float(limit.per)!r} {limit.unit!r}"] += 1
                _, full_at, slices = self._states.pop(name := f"{kind} {seen[kind]}", (0, LONG_AGO, []))
                self._rates[name] = Rate(limit, full_at, slices)
                self._rates[name].trim(self._now)
        return self._rates

    def dump(self) -> tuple[str, float]:
        """The record as text, and for how many seconds it matters."""
        now = self._now
        for name, rate in self._rates.items():
            self._states[name] = (rate.forgettable_at(), max(rate.full_at, now), rate.slices)
        rates = {
            name: (end - now, full_at - now, [(at - now, amount) for at, amount in slices])
            for name, (end, full_at, slices) in self._states.items()
            if end > now
        }
        line = {
            asker: (rate, since - now, due_at - now, leaves_reserve)
            for asker, (rate, since, due_at, leaves_reserve) in self.line.items()
        }
        ends = [state[0] for state in rates.values()] + [note[2] + MOST_LATENESS for note in line.values()]
        return json.dumps({"rates": rates, "line": line}, separators=(",", ":")), max(ends, default=0)


class Ledger:
    """The records of one transaction, between reading them and writing them.

    Args:
        asker: A name for the process, or for all the processes that share one queue of jobs.
        rows: Each record that was read, with its key and the store's time of writing.
        store_time: The time on the store's clock.
        read_between: The times on the asker's clock just before and just after `store_time` was read.
    """

    def __init__(
        self, asker: str, rows: Iterable[Sequence[Any]], store_time: float, read_between: tuple[float, float]
    ) -> None:
        self._asker, self._store_time = asker, store_time
        self._earliest, self._now = read_between
        self._unread = {key: (text, self._now - max(0.0, store_time - at)) for key, text, at in rows}
        self._records: dict[Hashable, _Record] = {}
        self._refusals: dict[Hashable, Refusal] = {}
        self._served: set[Hashable] = set()

    def run(self, request: Request) -> list[Reply]:
        for levels, change, at in request.adjustments:
            for level in levels:
                for rate in self._record(level.key).rates(level).values():
                    rate.adjust(change.get(rate.unit, 0), at, self._now)
        return [self._refusal(each) or self._spend(each, request.margin) for each in request.spends]

    def rows(self) -> list[tuple[str, str, float, float]]:
        """The records to write, each with its key before it, and its times of writing and expiry after it."""
        dumps = {_key_text(key): record.dump() for key, record in self._records.items()}
        return [(key, text, self._store_time, self._store_time + life) for key, (text, life) in dumps.items()]

    def _record(self, key: Hashable) -> _Record:
        if key not in self._records:
            self._records[key] = _Record(*self._unread.get(_key_text(key), ("{}", self._now)), self._now)
        return self._records[key]

    def _refusal(self, spend: Spend) -> Refusal | None:
        """Once a key has refused a task, it refuses the less urgent ones too."""
        now, since = self._now, min(spend.refused_since, self._now)
        for level in spend.levels:
            if (refusal := self._refusals.get(level.key)) and not (spend.is_urgent and refusal.spares_urgent):
                return refusal
        for level in spend.levels:
            record = self._record(level.key)
            rates = record.rates(level)
            at, name = max((self._turn_at(record, name, rates[name], spend, since), name) for name in rates)
            if at > now:
                due_at = min(at, now + _LONGEST_WAIT)
                since = now if level.key in self._served else since
                leaves_reserve = _leaves_reserve(spend, rate := rates[name])
                record.line[self._asker] = _Note(name, since, due_at, leaves_reserve)
                self._refusals[level.key] = Refusal(level.key, due_at, at, rate.limit, leaves_reserve)
                return self._refusals[level.key]
        return None

    def _turn_at(self, record: _Record, name: str, rate: Rate, spend: Spend, since: float) -> float:
        """When a rate allows the task, and those who are ahead in its line should have been served."""
        amount, place = spend.cost.get(rate.unit, 0), (_leaves_reserve(spend, rate), since)
        ahead = [
            note.due_at
            for asker, note in record.line.items()
            if note.rate == name and (note.leaves_reserve, note.since) < place and asker != self._asker
        ]
        gap = min(max(amount * rate.interval, _SHORTEST_WAIT), MOST_LATENESS)
        ready_at = rate.ready_at(rate.needed_for(spend.cost, spend.is_urgent))
        return max(ready_at, max(self._now, *ahead) + gap if ahead else -math.inf)

    def _spend(self, spend: Spend, margin: float) -> float:
        for level in spend.levels:
            record = self._record(level.key)
            for rate in record.rates(level).values():
                bucket_time = max(spend.ready_at, self._now - SHARED_ALLOWANCE)
                rate.spend(spend.cost.get(rate.unit, 0), bucket_time, self._now + margin)
            record.line.pop(self._asker, None)
            self._served.add(level.key)
        return self._earliest + margin
