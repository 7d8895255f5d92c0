"""Which jobs a process claims next from a store that it shares with others.

The store offers its most urgent jobs. A job is claimed if the caps have room for it, counting the jobs of all
processes, and if this process's own scheduler says that it could start now. A key that has to wait is left
out of the next offers, so that they reach the jobs behind it.
"""

import math
from collections import Counter
from collections.abc import Hashable
from functools import lru_cache
from typing import Any

from .. import clock
from ..keys import path_of
from ..limits.cost import Cost, check_cost
from ..limits.limiter import cap_of, time_to_look_again
from ..policy import LimitTable
from ..scheduler import Scheduler, forecast
from ..stores.format import decode, decode_key, encode
from ..stores.postgres.claims import ClaimTransaction, ClusterClaim

_LEAD = 0.02  # a job is claimed so many seconds before its turn, so that claiming does not lower a rate
_LONG_WAIT = 5.0  # seconds


@lru_cache(1024)
def _task_of(key: str, cost: str) -> tuple[Hashable, Cost]:
    return decode_key(key), check_cost(decode(cost))


class Chooser:
    """Chooses and claims for one process, under one set of limits. Its times are those of `clock.now`."""

    def __init__(self, sched: Scheduler, limits: LimitTable) -> None:
        self._sched, self._limits = sched, limits
        self._caps_of = lru_cache(1024)(self._find_caps)
        self._largest_cap = max(map(cap_of, (limits.default_limit, *limits.limits.values())))
        self._held_until: dict[Hashable, float] = {}  # the keys that wait briefly, with the keys inside them
        self.next_look_at = math.inf  # when an offer may have a job that the last one had not

    def _find_caps(self, key: str) -> dict[Hashable, float]:
        """The cap of each key that a job with this one counts towards."""
        return {level.key: cap_of(level.limits) for level in self._limits.levels(decode_key(key))}

    async def claim(
        self, transaction: ClaimTransaction, most: int, waiting: list[ClusterClaim], stale_after: float | None
    ) -> list[ClusterClaim]:
        """Claim up to `most` jobs, which are to start after the claimed ones that are still `waiting` here.

        With `stale_after`, that includes the jobs of processes that have been silent for so many seconds.
        """
        queue, batch, now = transaction.db.queue, transaction.batch, clock.now()
        self._held_until = {key: until for key, until in self._held_until.items() if until > now}
        picked = await queue.refresh(batch.number, stale_after)
        running = Counter(key for row in picked if not row["is_stale"] for key in self._caps_of(row["key"]))
        full = [key for key, count in running.items() if count >= cap_of(self._limits.limits_of(key))]
        # A full key leaves out the keys inside it only if its cap covers them.
        trees = [*self._held_until, *filter(self._limits.covers_inner_keys, full)]
        skipped, skipped_trees = ([batch.entrypoint(encode(key)) for key in each] for each in (full, trees))
        # No key can use more of the offer than its cap. One more shows whether the key had more to offer.
        most_each = int(min(most, 1 + self._largest_cap))
        offer = await queue.candidates(batch.number, most, most_each, skipped, skipped_trees)
        stale = [row for row in picked if row["is_stale"]]
        rows = sorted([*offer, *stale], key=lambda row: (-row["priority"], row["id"]))[:most]
        chosen, waits = self._choose(rows, running, waiting, now)
        claims = await transaction.claim(rows, chosen, picked, stale_after) if chosen else []
        if waits:
            await queue.set_aside(waits)
        # If some of a full offer were left, there may be jobs behind them.
        self.next_look_at = (
            now if len(chosen) < len(rows) == most else min(self._held_until.values(), default=math.inf)
        )
        return claims

    def _choose(
        self, rows: list[Any], running: Counter[Hashable], waiting: list[ClusterClaim], now: float
    ) -> tuple[list[Any], dict[str, float]]:
        """Returns the rows to claim, and for how long the store is to set other entrypoints aside."""
        within_caps = []
        for row in rows:
            caps = self._caps_of(row["key"])
            if all(running[key] < cap for key, cap in caps.items()):
                for key in caps:
                    running[key] += 1
                within_caps.append(row)
        ahead = [_task_of(each.key, each.row.cost) for each in waiting]
        tasks = [_task_of(row["key"], row["cost"]) for row in within_caps]
        holds = forecast(self._sched, ahead + tasks, _LEAD)
        # A waiting job may be counted twice, as it spends its permits a little before it starts.
        uncertain = {each for key, _ in ahead for each in path_of(key)}
        chosen, waits = [], {}
        for row, (key, _), hold in zip(within_caps, tasks, holds[len(waiting) :], strict=True):
            if hold is not None and hold.key in uncertain:
                self._held_until.setdefault(hold.key, now + _LEAD / 2)
            elif hold is not None and hold.seconds > _LONG_WAIT:
                waits[row["entrypoint"]] = time_to_look_again(hold.seconds)
            elif hold is not None:
                self._held_until.setdefault(hold.key, now + max(hold.seconds - _LEAD, _LEAD / 2))
            elif row["entrypoint"] not in waits and self._held_until.keys().isdisjoint(path_of(key)):
                chosen.append(row)  # it overtakes no job that waits for the same key
        return chosen, waits
