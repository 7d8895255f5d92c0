"""How processes spend from the same rates, through a store. Nothing here does I/O.

The store has one record for each key, with the state of its rates. In one transaction, a process reads the
records of the keys that it needs, books a start time for each task that is about to start, and writes the
records back. It books only a moment ahead, so that a backlog cannot take the permits of the future.

A process that is refused is told when to ask again, and is noted in the record as waiting. Others leave its
share to it, so the processes take turns and a costly task is not starved. The note expires if the process
does not come back, so one that is killed holds up nobody.
"""

import json
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from ..policy import Level
from .cost import Cost
from .rate import LONG_AGO, Rate

LONGEST_WAIT = 0.25  # a waiting process asks again at least this often, to keep its turn and to see refunds
PUNCTUALITY = 0.1  # how many seconds late it may be before its turn goes to the next

Row = tuple[str, str, float, float]  # a key, its record, and the store's times of writing and of expiry


class Ask(NamedTuple):
    """A task that is about to start."""

    levels: Sequence[Level]  # those that have a rate, the innermost first
    cost: Cost
    horizon: float  # how many seconds ahead its start may be booked
    waiting_since: float = math.inf  # when it was first refused, which keeps its turn if it comes back late


class Adjustment(NamedTuple):
    """A debt, or a negative refund of what was spent at `at`."""

    levels: Sequence[Level]
    change: Cost
    at: float


class Request(NamedTuple):
    """All that one process wants of one transaction. Its times are on that process's clock."""

    asker: str
    asks: Sequence[Ask]  # the most urgent first
    adjustments: Sequence[Adjustment]
    margin: float  # how many seconds after its booked time a task may still start


class Grant(NamedTuple):
    """The span of time in which a task may start."""

    not_before: float
    not_after: float
    margin: float  # the one that it was given with


class Refusal(NamedTuple):
    """The key whose rate does not allow a task yet, and when to ask again."""

    key: Hashable
    ask_again_at: float


Reply = Grant | Refusal


class LimitStore(Protocol):
    """A connection to a store of shared rates, for one thread. It connects when it needs to."""

    def exchange(self, request: Request) -> list[Reply]:
        """Carry out a request in one transaction, and reply to each of its asks. Raises `StoreError`."""

    def close(self) -> None: ...


class Margin:
    """How many seconds after its booked time a task may still start.

    Spending is dated that much later in the store, which costs a little of the quota. So the margin is small,
    and grows only as far as a slow store or a busy process needs.
    """

    _LEAST, _MOST = 0.02, 5.0

    def __init__(self) -> None:
        self.seconds = self._LEAST

    def note_exchange(self, seconds_taken: float) -> None:
        self.seconds = min(
            max(3 * seconds_taken, 0.9 * self.seconds, self._LEAST), 2 * self.seconds, self._MOST
        )

    def note_missed(self, grant: Grant) -> None:
        self.seconds = min(max(self.seconds, 2 * grant.margin), self._MOST)


def with_rates(levels: Iterable[Level]) -> list[Level]:
    return [level for level in levels if any(limit.rate for limit in level.limits)]


class _Waiter(NamedTuple):
    """A process that has been refused."""

    since: float
    expires_at: float
    needs: dict[str, float]  # by the name of the rate
    waits_for: list[str]  # the key and the name of the rate that has refused it, which may be an outer key's


class _Record:
    """One key's record.

    Stored times count from the time of writing, so that a clock that is set back is harmless.
    """

    def __init__(self, text: str | None, written_at: float, now: float) -> None:
        stored = {"rates": {}, "waiters": {}} if text is None else json.loads(text)
        self._now = now
        self._rates: dict[str, Rate] = {}
        # Each rate that nobody here has asked for: its end, when its bucket is full, and its slices.
        self._stored = {
            name: (
                end + written_at,
                full_at + written_at,
                [[at + written_at, amount] for at, amount in slices],
            )
            for name, (end, full_at, slices) in stored["rates"].items()
            if end + written_at > now
        }
        self.waiters = {
            asker: _Waiter(since + written_at, expires_at + written_at, *rest)
            for asker, (since, expires_at, *rest) in stored["waiters"].items()
            if expires_at + written_at > now
        }

    def rates(self, level: Level) -> dict[str, Rate]:
        """The level's rates by name. Processes share the rates that have the same period and unit."""
        rates, seen = {}, Counter[str]()
        for limit in level.limits:
            if limit.rate:
                seen[kind := f"{float(limit.per)!r} {limit.unit!r}"] += 1
                if (name := f"{kind} {seen[kind]}") not in self._rates:
                    _, full_at, slices = self._stored.pop(name, (0, LONG_AGO, []))
                    self._rates[name] = Rate(limit, full_at, slices)
                    self._rates[name].trim(self._now)
                rates[name] = self._rates[name]
        return rates

    def dump(self) -> tuple[str, float]:
        """The record as text, and for how many seconds it matters."""
        now = self._now
        every = self._stored | {
            name: (rate.forgettable_at(), max(rate.full_at, now), rate.slices)
            for name, rate in self._rates.items()
        }
        rates = {
            name: (end - now, full_at - now, [(at - now, amount) for at, amount in slices])
            for name, (end, full_at, slices) in every.items()
            if end > now
        }
        waiters = {
            asker: (each.since - now, each.expires_at - now, *each[2:])
            for asker, each in self.waiters.items()
        }
        ends = [end for end, _, _ in rates.values()] + [waiter[1] for waiter in waiters.values()]
        return json.dumps({"rates": rates, "waiters": waiters}, separators=(",", ":")), max(ends, default=0)


def key_text(key: Hashable) -> str:
    return json.dumps(key, separators=(",", ":"))


def keys_in(items: Iterable[Ask | Adjustment]) -> list[str]:
    """The keys whose records are needed for these."""
    return [key_text(key) for key in {level.key for item in items for level in item.levels}]


class Exchange:
    """The work of one transaction, between reading the records and writing them.

    Args:
        asker: A name for the process, or for the processes that share one queue.
        margin: How many seconds after its booked time a task may still start.
        rows: Each record that was read, with its key and the store's time of writing.
        store_time: The time on the store's clock.
        now: The time on the asker's clock, read after `store_time` was.
        clock_error: The most seconds that may have passed between those two readings.
    """

    def __init__(
        self,
        asker: str,
        margin: float,
        rows: Iterable[Sequence[Any]],
        store_time: float,
        now: float,
        clock_error: float = 0,
    ) -> None:
        self._asker, self._margin, self._clock_error = asker, margin, clock_error
        self._store_time, self._now = store_time, now
        self._unread = {
            key: (text, now - max(0.0, store_time - written_at)) for key, text, written_at in rows
        }
        self._records: dict[Hashable, _Record] = {}
        self._refusals: dict[Hashable, Refusal] = {}

    def run(self, request: Request) -> list[Reply]:
        for adjustment in request.adjustments:
            self.adjust(adjustment)
        return [self.ask(ask) for ask in request.asks]

    def _record(self, key: Hashable) -> _Record:
        if key not in self._records:
            text, written_at = self._unread.get(key_text(key), (None, self._now))
            self._records[key] = _Record(text, written_at, self._now)
        return self._records[key]

    def adjust(self, adjustment: Adjustment) -> None:
        for level in adjustment.levels:
            for rate in self._record(level.key).rates(level).values():
                rate.adjust(adjustment.change.get(rate.unit, 0), adjustment.at, self._now)

    def ask(self, ask: Ask) -> Reply:
        """Book a start, or refuse. Once a key has refused a task, it refuses the less urgent ones too."""
        for level in ask.levels:
            if level.key in self._refusals:
                return self._refusals[level.key]
        rates = [self._record(level.key).rates(level) for level in ask.levels]
        names = [
            [key_text(level.key), name] for level, its in zip(ask.levels, rates, strict=True) for name in its
        ]
        for depth, level in enumerate(ask.levels):
            turn_at, name = self._turn_at(self._record(level.key), rates[depth], ask, names)
            if turn_at > self._now + ask.horizon:
                again_at = min(turn_at - ask.horizon / 2, self._now + LONGEST_WAIT)
                # It keeps its turn at the inner keys too, or it could starve between two limits.
                for passed, its_rates in zip(ask.levels[: depth + 1], rates, strict=False):
                    self._wait(passed.key, its_rates, ask, again_at, [key_text(level.key), name])
                return self._refusals.setdefault(level.key, Refusal(level.key, again_at))
        every = [(rate, ask.cost.get(rate.unit, 0)) for its in rates for rate in its.values()]
        at = max([self._now, *(rate.ready_at(amount) for rate, amount in every)])
        for rate, amount in every:
            rate.spend(amount, at, at + self._margin)
        for level in ask.levels:
            self._record(level.key).waiters.pop(self._asker, None)
        return Grant(at, at + self._margin - self._clock_error, self._margin)

    def _turn_at(
        self, record: _Record, rates: dict[str, Rate], ask: Ask, names: list[list[str]]
    ) -> tuple[float, str]:
        """When the task could start after those that have waited longer, and which rate decides that.

        A process that waits for a rate which this task does not have, such as one per day, is not waited for.
        """
        cost, since = ask.cost, self._since(record, ask)
        earlier = [
            each
            for asker, each in record.waiters.items()
            if each.since < since and asker != self._asker and each.waits_for in names
        ]
        return max(
            (
                rate.ready_after(
                    cost.get(rate.unit, 0), sum(each.needs.get(name, 0) for each in earlier), self._now
                ),
                name,
            )
            for name, rate in rates.items()
        )

    def _since(self, record: _Record, ask: Ask) -> float:
        own = record.waiters.get(self._asker)
        return min(ask.waiting_since, math.inf if own is None else own.since)

    def _wait(
        self, key: Hashable, rates: dict[str, Rate], ask: Ask, again_at: float, waits_for: list[str]
    ) -> None:
        record, needs = self._record(key), {name: ask.cost.get(rate.unit, 0) for name, rate in rates.items()}
        since = min(self._since(record, ask), self._now)
        record.waiters[self._asker] = _Waiter(since, again_at + self._margin + PUNCTUALITY, needs, waits_for)

    def on_store_clock(self, at: float) -> float:
        return self._store_time + at - self._now

    def rows(self) -> list[Row]:
        """The records to write."""
        dumps = {key_text(key): record.dump() for key, record in self._records.items()}
        return [(key, text, self._store_time, self._store_time + life) for key, (text, life) in dumps.items()]
