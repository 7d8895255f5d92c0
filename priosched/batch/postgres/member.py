"""A process that works on a batch: a call of `run_batch`, or a worker.

One thread has an event loop and the connection, and takes turns. Jobs run on a `Scheduler`.
"""

import asyncio
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import replace
from typing import Any

import asyncpg

from ...scheduler import Scheduler
from ..intake import Intake
from ..plan import (
    Handler,
    OnProgress,
    Plan,
    log_cut_short,
    logger,
    reset_command,
    stopping_on_error,
    tell,
    warn_if_complete,
)
from ..rows import PENDING, decode, decode_key
from ..values import BatchResult, JobId, StoreError, check_key
from . import entering, reading
from .address import FAULTS, Address
from .claim import Claim
from .connection import NoAnswer, patience
from .database import Database, lock_number
from .tiers import Batch
from .turn import Turn

_SHORTEST_POLL, _LONGEST_POLL = 0.01, 0.25
_JOBS_ENTERED_PER_SECOND = 1000  # at least; a statement that enters very many jobs gets more time
_LAST_WORDS = 5  # seconds to record what has finished, after Ctrl-C
_NEVER = 1e9
# SQLSTATEs: a lost connection, a shutdown, a rollback, our own freeze, a failover, and no free connection.
_PASSING = ("08", "57", "40", "25P03", "25006", "53300")


def run(
    place: str, plan: Plan, jobs: Intake, handler: Handler, on_progress: OnProgress | None
) -> tuple[BatchResult, str | None]:
    for key in plan.limits:
        check_key(key)
    with Scheduler(1, "batch-progress") as teller:
        caller = _Caller(Address(place), handler, plan, jobs, teller, on_progress)
        caller.serve()
    assert caller.outcome is not None
    result, complaint = caller.outcome
    return replace(result, started=len(caller.started)), complaint


def work(place: str, name: str, handler: Handler, concurrency: int | None, stop: threading.Event) -> None:
    _Member(Address(place), handler, name, concurrency, stop).serve()


class _Member:
    def __init__(
        self, address: Address, handler: Handler, name: str, concurrency: int | None, stop: threading.Event
    ) -> None:
        self.address, self.handler, self.name, self.concurrency = address, handler, name, concurrency
        self.asked_to_stop = stop.is_set  # never set here, as a signal handler may be setting it
        self.leaving = False
        self.me = uuid.uuid4()
        self.lock = lock_number("batch", name)
        self.batch: Batch | None = None  # as of the last turn
        self.running: set[Claim] = set()
        self.held: list[Claim] = []  # a suspect, until it can run alone
        self.ended: list[Claim] = []  # until they are recorded
        self.beaten = 0.0
        # After an outage, the others have missed their heartbeats too, so nothing is taken over until then.
        self.wary_until = 0.0
        self.slots = 1
        self.silences = 0  # statements in a row that got no answer
        self.cut_short: list[JobId] = []
        self.sched = Scheduler(self.slots, "batch")

    def serve(self) -> None:
        # Ctrl-C leaves the inner block first, so the loop is there to record the jobs that finish.
        loop = Scheduler(1, "batch-store")
        try:
            with self.address.as_store_error(), stopping_on_error(loop), stopping_on_error(self.sched):
                try:
                    loop.schedule(self._main).result()
                finally:
                    self.leaving = True
        finally:
            log_cut_short(self.name, self.cut_short)

    @property
    def takeover(self) -> float:
        return (self.batch or self.address).takeover

    def stopping(self) -> bool:
        return self.leaving or self.asked_to_stop()

    async def arrive(self) -> None:
        await self.db.install()

    async def _main(self) -> None:
        self.wake = asyncio.Event()
        self.db = await Database.connect(self.address)
        try:
            await self.arrive()
            turns = asyncio.create_task(self._take_turns())
            try:
                await asyncio.shield(turns)
            except asyncio.CancelledError:
                self.wake.set()
                await asyncio.wait([turns], timeout=_LAST_WORDS)
                raise
        finally:
            with suppress(*FAULTS):  # if this fails, the row expires
                self.db.sql.patience = 1
                await self.db.sql.execute("ROLLBACK")
                await self.db.leave(self.me)
            self.db.sql.close()

    def _claims(self) -> list[Claim]:
        return [*self.running, *self.held, *self.ended]

    async def _take_turns(self) -> None:
        poll, lost = _SHORTEST_POLL, False
        while not self.stopping() or self._claims():
            self.wake.clear()
            try:
                if lost:
                    await self.reconnect()
                # The patience doubles, in case the statement was only slow.
                self.db.sql.patience = patience(self.takeover) * 2 ** min(self.silences, 10)
                busy, soonest = await self._turn()
                lost, self.silences = False, 0
            except FAULTS as error:
                self.silences += isinstance(error, NoAnswer)
                if isinstance(error, asyncpg.PostgresError) and not (error.sqlstate or "").startswith(
                    _PASSING
                ):
                    raise
                if not lost:
                    logger.warning("%s; trying again until it is back", self.address.describe(error))
                lost, busy, soonest = True, False, _LONGEST_POLL
            poll = _SHORTEST_POLL if busy else min(poll * 2, _LONGEST_POLL, self.takeover / 8)
            if lost or not (self.ended or (self.stopping() and not self._claims())):
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(poll, soonest)):
                        await self.wake.wait()

    async def reconnect(self) -> None:
        self.db.sql.close()
        self.db = await Database.connect(self.address)
        self.beaten = 0
        self.wary_until = time.monotonic() + self.takeover / 2

    async def _turn(self) -> tuple[bool, float]:
        """Whether anything happened, and the seconds until something will."""
        db, began = self.db, time.monotonic()
        soonest: float | None = None
        if self.stopping():
            self.ended, self.held = self.ended + self.held, []
        if began - self.beaten > self.takeover / 5:
            async with db.sql.transaction():
                await db.heartbeat(self.me, self.name, isinstance(self, _Caller), self.takeover)
                await db.queue.update_heartbeat([claim.queued.id for claim in self._claims()])
            self.beaten = began
        if not await db.sql.try_to_begin(self.lock, self.takeover):
            return True, 0
        batch, now = await Batch.read(db, self.name, self.batch)
        if batch is None:
            await db.sql.execute("COMMIT")
            return self.missing()
        plan, before, ended = self.plan(batch), replace(batch), list(self.ended)
        turn, new = Turn(db, self.me, batch, now), []
        if ended:
            await turn.record(ended)
        if batch.outstanding:
            await turn.refresh()
        unrecorded = len(self.ended) - len(ended)
        if alone := bool(self.held and not (self.running or unrecorded)):
            new = [claim for claim in self.held if await turn.strike(claim)]
        elif batch.rank != before.rank:
            soonest = 0  # queueing a tier may have taken long, and a claim would bear the turn's first time
        elif free := self._free_slots(batch, plan, unrecorded):
            stale_after = batch.takeover if time.monotonic() > self.wary_until else _NEVER
            mine = {claim.queued.id for claim in (*self.running, *self.ended[len(ended) :])}
            new = await turn.claim(free, stale_after, mine)
            if len(new) < free and (plan.limits or plan.default_limit):
                soonest = await turn.next_token()
        if batch != before:
            await batch.write(db)
        await db.sql.execute("COMMIT")

        self.batch = batch
        del self.ended[: len(ended)]
        if alone:
            self.held = []
        for claim in new:
            if claim.state != PENDING:
                self.ended.append(claim)
            elif claim.is_suspect and not alone:
                self.held.append(claim)
            else:
                self._start(claim, plan)
        await self.report(batch, turn.counts)
        return bool(ended or new), _NEVER if soonest is None else soonest - (time.monotonic() - began)

    def _free_slots(self, batch: Batch, plan: Plan, unrecorded: int) -> int:
        if not batch.outstanding or batch.complaint or self.stopping() or self.held:
            return 0
        if any(claim.is_suspect for claim in self.running):
            return 0
        if self.slots != (slots := self.concurrency or plan.slots(batch.rank)):
            self.slots = slots
            self.sched.configure(concurrency=slots)
        return max(0, self.slots - len(self.running) - unrecorded)

    def _start(self, claim: Claim, plan: Plan) -> None:
        loop = asyncio.get_running_loop()

        def end() -> None:
            self.running.remove(claim)
            self.ended.append(claim)
            self.wake.set()

        def on_done(_: Any) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(end)

        self.running.add(claim)
        id, key = decode(claim.row.id), decode_key(claim.key)
        try:
            self.sched.schedule(
                claim, args=(self.handler, plan, self.cut_short), id=id, key=key
            ).add_done_callback(on_done)
        except (RuntimeError, ValueError):  # Ctrl-C; or an earlier claim of the same job still runs here
            claim.delay = _LONGEST_POLL
            end()

    # A caller overrides these, `arrive` and `_start`

    def plan(self, batch: Batch) -> Plan:
        if batch.rules.retry.on is not None:
            raise StoreError(
                f"the batch {self.name!r} has Retry(on=...), which is code and so not in the store: "
                "join it by running its script"
            )
        return replace(batch.rules, reset_command=reset_command("STORE", self.name))

    def missing(self) -> tuple[bool, float]:
        self.ended.clear()
        return False, _NEVER

    async def report(self, batch: Batch, counts: list[tuple[int, int]]) -> None:
        pass


class _Caller(_Member):
    """It brings the jobs, and stays for the result."""

    def __init__(
        self,
        address: Address,
        handler: Handler,
        plan: Plan,
        jobs: Intake,
        teller: Scheduler,
        on_progress: OnProgress | None,
    ) -> None:
        super().__init__(address, handler, plan.name, None, threading.Event())
        self.own_plan, self.jobs, self.digest = plan, jobs, entering.digest(jobs)
        self.teller, self.on_progress = teller, on_progress
        self.started: set[int] = set()
        self.told: tuple[int, int] | None = None
        self.outcome: tuple[BatchResult, str | None] | None = None

    async def arrive(self) -> None:
        await super().arrive()
        self.db.sql.patience += self.jobs.count / _JOBS_ENTERED_PER_SECOND
        batch = await entering.enter(self.db, self.me, self.own_plan, self.jobs, self.digest)
        warn_if_complete(self.own_plan, batch.completed, batch.total)

    def _start(self, claim: Claim, plan: Plan) -> None:
        self.started.add(claim.number)
        super()._start(claim, plan)

    def plan(self, batch: Batch) -> Plan:
        if batch.digest != self.digest:
            raise StoreError(f"the batch {self.name!r} was given other jobs while it ran")
        return self.own_plan

    def missing(self) -> tuple[bool, float]:
        raise StoreError(f"the batch {self.name!r} was deleted while it ran")

    async def report(self, batch: Batch, counts: list[tuple[int, int]]) -> None:
        latest = (batch.completed, batch.failed)
        if self.on_progress is not None:
            for each in counts or [latest] * (self.told not in (None, latest)):
                self.teller.submit(tell, self.on_progress, batch.total, *each)
        self.told = latest
        if self.outcome is None and (not batch.outstanding or (batch.complaint and not self._claims())):
            self.outcome = await reading.outcome(self.db, self.name)
            self.leaving |= self.outcome is not None
