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
from ..limits.limiter import cap_of, time_to_look_again
from ..policy import Limits, LimitTable, is_urgent
from ..scheduler import BatchLink
from ..stores.format import decode_key, encode
from ..stores.postgres.claims import ClaimTransaction, ClusterClaim
from ..stores.rows import demand_of

_LEAD = 0.02  # a job is claimed so many seconds before its turn, so that claiming does not lower a rate
_RESERVE_POLL = 0.25  # the seconds after which a key whose cap has only its reserve left is looked at again
_LONG_WAIT = 5.0  # a key that waits for more seconds than this is set aside in the store, and not in memory


class Chooser:
    """Chooses and claims for one process, under one set of limits. Its times are those of `clock.now`."""

    def __init__(self, link: BatchLink, limits: LimitTable) -> None:
        self._link, self._limits = link, limits
        self._caps_of = lru_cache(1024)(self._find_caps)
        self._largest_cap = max(cap_of(its, True) for its in (limits.default_limit, *limits.limits.values()))
        self._held_until: dict[Hashable, float] = {}  # the keys that wait, with the keys inside them
        self._held_for_answers: set[Hashable] = set()  # those of them that may go on when a job ends
        self.next_look_at = math.inf  # when an offer may have a job that the last one had not

    def _find_caps(self, key: str) -> dict[Hashable, Limits]:
        """The limits of each key that a job with this one counts towards."""
        return dict(self._limits.levels(decode_key(key)))

    def look_again(self, key: Hashable) -> None:
        """A job has come back without starting, so the jobs that were to follow it need not wait for it."""
        for each in path_of(key):
            self._held_until.pop(each, None)

    def note_end(self) -> None:
        """A job has ended, so the keys that waited for an answer may go on."""
        while self._held_for_answers:
            self._held_until.pop(self._held_for_answers.pop(), None)

    def _samples_among(self, chosen: list[Any]) -> dict[str, int]:
        """How many of each entrypoint's chosen rows the scheduler wants to have picked at random."""
        counts = Counter((row["entrypoint"], row["key"]) for row in chosen)
        return {
            entrypoint: min(wanted, count)
            for (entrypoint, key), count in counts.items()
            if (wanted := self._link.samples_wanted(decode_key(key)))
        }

    async def claim(
        self, transaction: ClaimTransaction, most: int, picked: list[Any], waiting: list[ClusterClaim]
    ) -> list[ClusterClaim]:
        """Claim up to `most` jobs, which are to start after the claimed ones that are still `waiting` here.

        `picked` has the rows that any process has claimed.
        """
        queue, batch, now = transaction.db.queue, transaction.batch, clock.now()
        self._held_until = {key: until for key, until in self._held_until.items() if until > now}
        running = Counter(key for row in picked for key in self._caps_of(row["key"]))
        full = [key for key, count in running.items() if count >= cap_of(self._limits.limits_of(key), True)]
        # A full key leaves out the keys inside it only if its cap covers them.
        trees = [*self._held_until, *filter(self._limits.covers_inner_keys, full)]
        skipped, skipped_trees = ([batch.entrypoint(encode(key)) for key in each] for each in (full, trees))
        # No key can use more of the offer than its cap. One more shows whether the key had more to offer.
        most_each = int(min(most, 1 + self._largest_cap))
        offer = await queue.candidates(batch.number, most, most_each, skipped, skipped_trees)
        chosen, waits = self._choose(offer, running, waiting, now)
        claims = await transaction.claim(offer, chosen, picked, self._samples_among(chosen)) if chosen else []
        if waits:
            await queue.set_aside(waits)
        self.next_look_at = min(self._held_until.values(), default=math.inf)
        if len(offer) == most and len(chosen) < most:  # there may be jobs behind those that were left
            self.next_look_at = now
        return claims

    def _choose(
        self, rows: list[Any], running: Counter[Hashable], waiting: list[ClusterClaim], now: float
    ) -> tuple[list[Any], dict[str, float]]:
        """Returns the rows to claim, and for how long the store is to set other entrypoints aside."""
        within_caps, down_to_reserve = [], set()
        for row in rows:
            caps, urgent = self._caps_of(row["key"]), is_urgent(-row["rank"])
            full = [key for key, limits in caps.items() if running[key] >= cap_of(limits, urgent)]
            if not full:
                running.update(caps.keys())
                within_caps.append(row)
            elif running[full[0]] < cap_of(caps[full[0]], True):  # only its reserve is left
                down_to_reserve.add(full[0])
        ahead = [demand_of(each.key, each.row.cost, each.row.rank) for each in waiting]
        tasks = [demand_of(row["key"], row["cost"], row["rank"]) for row in within_caps]
        holds = self._link.forecast(ahead + tasks, _LEAD)
        # A waiting job may be counted twice, as it spends its permits a little before it starts.
        uncertain = {each for task in ahead for each in path_of(task.key)}
        chosen, waits = [], {}
        for row, (key, _, _), hold in zip(within_caps, tasks, holds[len(waiting) :], strict=True):
            if hold is None:  # it must not overtake a job that waits for the same key
                if row["entrypoint"] not in waits and self._held_until.keys().isdisjoint(path_of(key)):
                    chosen.append(row)
            elif hold.ends_with_a_task:
                self._held_until.setdefault(hold.key, now + min(max(hold.seconds, _LEAD / 2), _LONG_WAIT))
                self._held_for_answers.add(hold.key)
            elif hold.key in uncertain:
                self._held_until.setdefault(hold.key, now + _LEAD / 2)
            elif hold.seconds > _LONG_WAIT and hold.key == key:  # very many keys may wait so
                waits[row["entrypoint"]] = time_to_look_again(hold.seconds)
            else:
                seconds = time_to_look_again(hold.seconds) if hold.seconds > _LONG_WAIT else hold.seconds
                self._held_until.setdefault(hold.key, now + max(seconds - _LEAD, _LEAD / 2))
        self._held_until = dict.fromkeys(down_to_reserve, now + _RESERVE_POLL) | self._held_until
        self._held_for_answers |= down_to_reserve
        return chosen, waits
