"""A batch's row, and moving its jobs into the queue, a tier at a time. Use it under the batch's lock."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from datetime import timedelta
from functools import lru_cache

from ...policy import Limit, Retry
from ..plan import Plan
from ..rows import DONE, PENDING, decode, decode_key, encode
from .database import Database

_PAGE = 5000
AT_ONCE = timedelta(hours=-1)  # the queue counts from the transaction's start, and wants a time before that


@dataclass
class Batch:
    plan: str
    number: int
    revision: int
    takeover: float
    run: int
    digest: str | None
    total: int
    completed: int
    failed: int
    starts: int
    rank: float | None
    outstanding: int
    complaint: str | None

    @classmethod
    async def read(
        cls, db: Database, name: str, known: "Batch | None" = None
    ) -> "tuple[Batch | None, float]":
        """With the database's clock. The plan may be large, and is taken from `known` if it is the same."""
        sql = f"""SELECT date_part('epoch', clock_timestamp()),
            CASE WHEN (number, revision) = ($2, $3) THEN NULL ELSE plan END, {_COLUMNS}
            FROM batches WHERE md5(name) = md5($1)"""
        row = await db.sql.fetchrow(sql, encode(name), known and known.number, known and known.revision)
        if row is None:
            return None, 0.0
        return cls(known.plan if known and row[1] is None else row[1], *row[2:]), row[0]

    async def write(self, db: Database) -> None:
        """All but the plan."""
        values = list(vars(self).values())[1:]
        places = ", ".join(f"${n}" for n, _ in enumerate(values, 1))
        await db.sql.execute(f"UPDATE batches SET ({_COLUMNS}) = ({places}) WHERE number = $1", *values)

    @property
    def rules(self) -> Plan:
        return _decode_plan(self.plan)

    def entrypoint(self, key: str) -> str:
        return f"{self.number}:{hashlib.sha256(key.encode()).hexdigest()[:24]}"

    def limit(self, key: str) -> Limit:
        return self.rules.limits.get(decode_key(key), self.rules.default_limit) or _UNLIMITED


_COLUMNS = ", ".join(field.name for field in fields(Batch)[1:])
_UNLIMITED = Limit()


def encode_plan(plan: Plan) -> str:
    """`Retry.on` is code, so only its presence is stored."""
    slots = plan.concurrency
    return encode(
        {
            "concurrency": slots
            if isinstance(slots, int)
            else [(repr(rank), n) for rank, n in slots.items()],
            "strict": plan.strict,
            "retry": {name: getattr(plan.retry, name) for name in ("retries", "base", "cap", "jitter")},
            "selective": plan.retry.on is not None,
            "limits": [(encode(key), asdict(limit)) for key, limit in plan.limits.items()],
            "default_limit": plan.default_limit and asdict(plan.default_limit),
        }
    )


@lru_cache(16)
def _decode_plan(text: str) -> Plan:
    stored = decode(text)
    slots = stored["concurrency"]
    return Plan(
        "",
        slots if isinstance(slots, int) else {float(rank): number for rank, number in slots},
        stored["strict"],
        Retry(**stored["retry"], on=() if stored["selective"] else None),
        {decode_key(key): Limit(**limit) for key, limit in stored["limits"]},
        stored["default_limit"] and Limit(**stored["default_limit"]),
    )


async def touch_keys(db: Database, batch: Batch, keys: Iterable[str]) -> None:
    """See that these keys exist, have the plan's caps, and are looked at afresh."""
    keys = list(keys)
    await db.sql.execute(
        """INSERT INTO keys (batch, entrypoint, key, cap, refresh_at)
        SELECT $1, *, '-infinity' FROM unnest($2::text[], $3::text[], $4::bigint[])
        ON CONFLICT (entrypoint) DO UPDATE SET cap = excluded.cap, refresh_at = excluded.refresh_at""",
        batch.number,
        [batch.entrypoint(key) for key in keys],
        keys,
        [batch.limit(key).concurrency for key in keys],
    )


async def open_tier(db: Database, batch: Batch) -> None:
    """Queue the pending jobs of the first tier that has not succeeded, or without `strict` of all tiers."""
    pending = f"FROM jobs WHERE batch = $1 AND run = $2 AND state = {PENDING}"
    first, last = -math.inf, math.inf
    if batch.rules.strict:
        sql = f"""SELECT rank FROM jobs WHERE batch = $1 AND run = $2 AND state != {DONE} AND rank >= $3
            ORDER BY rank LIMIT 1"""
        start = -math.inf if batch.rank is None else batch.rank
        if (rank := await db.sql.fetchval(sql, batch.number, batch.run, start)) is None:
            return
        first = last = batch.rank = rank
    place, before = (first, -1), batch.outstanding
    while rows := await db.sql.fetch(
        f"""SELECT rank, position, number, key, tier {pending} AND (rank, position) > ($3, $4) AND rank <= $5
        ORDER BY rank, position LIMIT {_PAGE}""",
        *(batch.number, batch.run, *place, last),
    ):
        _, _, numbers, keys, tiers = zip(*rows, strict=True)
        await touch_keys(db, batch, set(keys))
        ids = await db.queue.enqueue(
            [batch.entrypoint(key) for key in keys],
            [b"%d" % number for number in numbers],
            list(tiers),
            execute_after=[AT_ONCE] * len(rows),
            dedupe_key=[str(number) for number in numbers],
            on_conflict="skip",  # it is running
        )
        batch.outstanding += sum(id is not None for id in ids)
        place = (rows[-1]["rank"], rows[-1]["position"])
    if batch.outstanding - before > 500:
        await db.sql.execute("ANALYZE (SKIP_LOCKED) queue, keys")
