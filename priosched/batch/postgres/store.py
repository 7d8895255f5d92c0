"""The `Store` for PostgreSQL.

One thread has an event loop and the connection. It polls: in each `ClaimTransaction` it records the jobs that
have ended here, and claims as many as there are free slots. It waits out any loss of the connection.
"""

import asyncio
import math
import threading
import uuid
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, Self

import asyncpg

from ... import clock
from ...errors import StoreError
from ...redaction import logger
from ...rules.shared import Margin
from ...scheduler import Scheduler
from ...storage.format import worker_name
from ...storage.postgres import schema
from ...storage.postgres.address import DRIVER_ERRORS, Address
from ...storage.postgres.connection import StatementTimeout, answer_timeout
from ...storage.postgres.database import Database, lock_number
from ..config import BatchConfig
from ..outcome import Outcome
from ..rows import Row
from ..spool import JobSpool
from ..stopping import stopping_on_error
from ..store import Claim, Runner
from ..values import BatchProgress, BatchResult
from . import submit
from .batches import BatchRow, read_result
from .claims import ClaimTransaction, ClusterClaim
from .services import Services

_SHORTEST_POLL, _LONGEST_POLL = 0.01, 0.25  # seconds
_TIME_TO_RECORD = 5  # the seconds for which a stopped process still tries to record what has finished
_JOBS_ENTERED_PER_SECOND = 1000  # at the least; a statement that enters very many jobs is given more time
# The SQLSTATEs of transient errors: a lost connection, a shutdown, a rollback, the end of a session in which
# we had frozen, a failover, and a server with no free connection.
_TRANSIENT = ("08", "57", "40", "25P03", "25006", "53300")
_MOST_CANCELS = 5  # a server that cancels so many statements in a row has too short a statement_timeout


class _PostgresStore:
    """What a call of `run_batch` and a worker have in common."""

    is_shared = True
    _is_caller: bool
    # These are set by `serve` and `_main`.
    _runner: Runner
    _loop: asyncio.AbstractEventLoop
    _wakeup: asyncio.Event
    _db: Database

    def __init__(self, url: str, name: str) -> None:
        self._address = Address(url)
        self._name = name
        self._process = uuid.uuid4()
        self._is_closing = False
        # The rest is used only on the loop's thread.
        self._batch: BatchRow | None = None  # as of the last transaction
        self._running: set[ClusterClaim] = set()
        self._awaiting_isolation: list[ClusterClaim] = []  # a job that starts when all others here have ended
        self._ended: list[ClusterClaim] = []  # until they are recorded
        self._margin = Margin()
        self._services = Services()
        self._heartbeat_at = -math.inf
        self._no_takeover_until = -math.inf

    def __enter__(self) -> Self:
        self._loop_scheduler = Scheduler(1, "batch-store")
        self._stack = ExitStack()
        self._stack.enter_context(stopping_on_error(self._loop_scheduler))
        return self

    def __exit__(self, *exc_info: Any) -> None:
        """After an error this cancels `_main`, which first has `_TIME_TO_RECORD` to record outcomes."""
        self._stack.__exit__(*exc_info)

    def serve(self, runner: Runner) -> None:
        self._runner = runner
        try:
            with self._address.as_store_error():
                self._loop_scheduler.schedule(self._main).result()
        finally:
            self._is_closing = True

    def begin(self, claim: Claim) -> Row:
        return claim.row

    def end_attempt(self, claim: Claim) -> None:
        """The store hears of that when it gets the claim back."""

    def record(self, claim: Claim, outcome: Outcome) -> None:
        """The next transaction writes the outcome, and only then claims a job for the slot."""

    def release(self, claim: Claim) -> None:
        assert isinstance(claim, ClusterClaim)
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._take_back, claim)

    def _take_back(self, claim: ClusterClaim) -> None:
        self._running.remove(claim)
        self._ended.append(claim)
        self._wakeup.set()

    # The two subclasses supply these.

    async def _on_connected(self) -> None:
        """Do what comes first, once the schema is there."""

    def _config_of(self, batch: BatchRow) -> BatchConfig:
        raise NotImplementedError

    def _on_missing_batch(self) -> None:
        raise NotImplementedError

    async def _after_commit(self, batch: BatchRow, progress: list[BatchProgress]) -> None:
        pass

    # The loop

    @property
    def _takeover(self) -> float:
        return (self._batch or self._address).takeover

    def _is_stopping(self) -> bool:
        return self._is_closing or self._runner.is_stopped

    def _claims(self) -> list[ClusterClaim]:
        return [*self._running, *self._awaiting_isolation, *self._ended]

    async def _main(self) -> None:
        self._loop, self._wakeup = asyncio.get_running_loop(), asyncio.Event()
        self._db = await Database.connect(self._address)
        try:
            await schema.install(self._db)
            await self._on_connected()
            polling = asyncio.create_task(self._poll())
            try:
                await asyncio.shield(polling)
            except asyncio.CancelledError:
                self._wakeup.set()
                await asyncio.wait([polling], timeout=_TIME_TO_RECORD)
                raise
        finally:
            await self._disconnect()

    async def _disconnect(self) -> None:
        sql = self._db.connection
        with suppress(*DRIVER_ERRORS):  # if this fails, the registration expires
            sql.timeout = 1
            await sql.execute("ROLLBACK")
            async with sql.transaction():
                await self._db.unregister(self._process)
        sql.close()

    async def _poll(self) -> None:
        interval, must_reconnect, timeouts, cancels = _SHORTEST_POLL, False, 0, 0
        while not self._is_stopping() or self._claims():
            self._wakeup.clear()
            try:
                if must_reconnect:
                    await self._reconnect()
                # Double the timeout after each timeout, in case the statement was only slow.
                self._db.connection.timeout = answer_timeout(self._takeover) * 2 ** min(timeouts, 10)
                await self._send_heartbeats()
                was_busy, longest_wait = await self._transact()
                if must_reconnect:
                    logger.warning("%s: connected again", self._address)
                must_reconnect, timeouts, cancels = False, 0, 0
            except DRIVER_ERRORS as error:
                cancels += isinstance(error, asyncpg.QueryCanceledError)
                is_refusal = isinstance(error, asyncpg.PostgresError) and not (
                    error.sqlstate or ""
                ).startswith(_TRANSIENT)
                if is_refusal or cancels >= _MOST_CANCELS:
                    raise
                if not must_reconnect:
                    logger.warning("%s; trying again until it is back", self._address.describe(error))
                must_reconnect, was_busy, longest_wait = True, False, _LONGEST_POLL
                timeouts += isinstance(error, StatementTimeout)
            interval = _SHORTEST_POLL if was_busy else min(interval * 2, _LONGEST_POLL, self._takeover / 8)
            is_done = self._is_stopping() and not self._claims()
            if must_reconnect or not (self._ended or is_done):
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(interval, longest_wait)):
                        await self._wakeup.wait()

    async def _reconnect(self) -> None:
        self._db.connection.close()
        self._db = await Database.connect(self._address)
        self._heartbeat_at = -math.inf
        # If the server was down, the other processes have missed their heartbeats too.
        self._no_takeover_until = clock.now() + self._takeover / 2

    async def _send_heartbeats(self) -> None:
        if (now := clock.now()) - self._heartbeat_at > self._takeover / 5:
            async with self._db.connection.transaction():
                await self._db.register(self._process, self._name, self._is_caller, self._takeover)
                await self._db.queue.heartbeat(claim.queue_row for claim in self._claims())
            self._heartbeat_at = now

    async def _transact(self) -> tuple[bool, float]:
        """Record and claim. Returns whether there was anything to do, and the seconds until there will be."""
        db, began = self._db, clock.now()
        if self._is_stopping():
            self._ended, self._awaiting_isolation = self._ended + self._awaiting_isolation, []
        if not await db.connection.try_to_begin(lock_number("batch", self._name), self._takeover):
            return True, 0
        batch, now = await BatchRow.read(db, self._name, known=self._batch)
        if batch is None:
            await db.connection.execute("COMMIT")
            self._on_missing_batch()
            return False, math.inf
        config, before, ended = self._config_of(batch), replace(batch), list(self._ended)
        transaction = ClaimTransaction(db, self._process, batch, self._services, self._margin.seconds, now)
        if ended:
            await transaction.record(ended)
        if batch.outstanding:
            await transaction.refresh_keys()
        # Jobs may have ended while the statements above ran. They keep their slots until they are recorded.
        busy = [*self._running, *self._ended[len(ended) :]]
        runs_alone = bool(self._awaiting_isolation) and not busy
        claims: list[ClusterClaim] = []
        wait: float | None = None
        claiming_began = clock.now()
        if runs_alone:
            claims = [
                claim for claim in self._awaiting_isolation if await transaction.note_start_alone(claim)
            ]
        elif batch.rank != before.rank:
            wait = 0  # claim in the next transaction, as opening the tier may have made `now` stale
        elif free := self._free_slots(batch, config, busy):
            if began > self._no_takeover_until:
                await transaction.take_over(batch.takeover, busy)
                self._no_takeover_until = began + min(_LONGEST_POLL, batch.takeover / 8) / 2
            claims = await transaction.claim(free, busy)
            if transaction.may_claim_more:
                wait = 0
            elif len(claims) < free and config.limits.has_rates():
                wait = await transaction.time_to_next_permit()
        if batch != before:
            await batch.write(db)
        await db.connection.execute("COMMIT")

        self._batch = batch
        if claims:
            self._margin.note_exchange(clock.now() - claiming_began)
        del self._ended[: len(ended)]
        if runs_alone:
            self._awaiting_isolation = []
        self._runner.configure(config, config.slots(batch.rank))
        for claim in claims:
            self._hand_over(claim, runs_alone)
        await self._after_commit(batch, transaction.progress)
        self._services.sweep(began)
        lead = self._margin.seconds / 2
        next_at = min(
            math.inf if wait is None else began + wait, self._services.next_ready_at(began + lead) - lead
        )
        return bool(ended or claims), next_at - clock.now()

    def _free_slots(self, batch: BatchRow, config: BatchConfig, busy: list[ClusterClaim]) -> int:
        if not batch.outstanding or batch.stop_reason or self._is_stopping():
            return 0
        if self._awaiting_isolation or any(claim.must_run_alone for claim in self._running):
            return 0
        return max(0, config.slots(batch.rank) - len(busy))

    def _hand_over(self, claim: ClusterClaim, is_alone: bool) -> None:
        if claim.outcome is not None:
            self._ended.append(claim)
        elif claim.must_run_alone and not is_alone:
            self._awaiting_isolation.append(claim)
        else:
            self._running.add(claim)
            self._start_on_time(claim)

    def _start_on_time(self, claim: ClusterClaim) -> None:
        grant, now = claim.chosen.grant, clock.now()
        if now < grant.not_before:
            self._loop.call_later(grant.not_before - now, self._start_on_time, claim)
        elif now <= grant.not_after or claim.must_run_alone:
            self._runner.start(claim)
        else:  # the store's record of its start would be wrong
            self._margin.note_missed(grant)
            self._take_back(claim)


class CallerStore(_PostgresStore):
    """The store of a call of `run_batch`, which brings the jobs and stays until the batch has ended."""

    _is_caller = True

    def __init__(self, url: str, config: BatchConfig, jobs: JobSpool) -> None:
        super().__init__(url, config.name)
        self._config = config
        self._jobs = jobs
        self._digest = submit.digest(jobs)
        self._reported: BatchProgress | None = None
        self._result: tuple[BatchResult[Any], str | None] | None = None

    def read(self) -> tuple[BatchResult[Any], str | None]:
        assert self._result is not None
        return self._result

    async def _on_connected(self) -> None:
        self._db.connection.timeout += self._jobs.count / _JOBS_ENTERED_PER_SECOND
        batch = await submit.submit_jobs(self._db, self._process, self._config, self._jobs, self._digest)
        self._reported = batch.progress
        self._runner.on_submitted(batch.progress)

    def _config_of(self, batch: BatchRow) -> BatchConfig:
        if batch.digest != self._digest:
            raise StoreError(f"the batch {self._name!r} was given other jobs while it ran")
        return self._config

    def _on_missing_batch(self) -> None:
        raise StoreError(f"the batch {self._name!r} was deleted while it ran")

    async def _after_commit(self, batch: BatchRow, progress: list[BatchProgress]) -> None:
        if not progress and batch.progress != self._reported:  # other processes have finished jobs
            progress = [batch.progress]
        for each in progress:
            self._runner.report(each)
        self._reported = batch.progress
        if self._result is None and (not batch.outstanding or (batch.stop_reason and not self._claims())):
            self._db.connection.timeout += batch.total / _JOBS_ENTERED_PER_SECOND
            self._result = await read_result(self._db, self._name, self._config.load_results)
            self._is_closing |= self._result is not None


class WorkerStore(_PostgresStore):
    """A worker's store. It reads the batch's settings from the database, and runs until `stop` is set."""

    _is_caller = False

    def __init__(
        self, url: str, name: str, concurrency: int | None, handler_name: str | None, stop: threading.Event
    ) -> None:
        super().__init__(url, name)
        self._concurrency = concurrency
        self._handler_name = handler_name  # None if any handler will do
        self._has_joined = False
        self._stop = stop  # it is only read here, since a signal handler may be setting it

    def _is_stopping(self) -> bool:
        return super()._is_stopping() or self._stop.is_set()

    def _config_of(self, batch: BatchRow) -> BatchConfig:
        if batch.config.retry.on is not None:
            raise StoreError(
                f"the batch {self._name!r} has Retry(on=...), which is code and so not in the store: "
                "join it by running its script"
            )
        if self._handler_name is not None and batch.config.handler_name not in (None, self._handler_name):
            raise StoreError(
                f"the batch {self._name!r} was submitted with the handler {batch.config.handler_name}, and "
                f"this worker has {self._handler_name}: if that is meant, pass --any-handler, or "
                "any_handler=True"
            )
        if not self._has_joined:
            self._has_joined = True
            logger.info("%s has joined the batch %r on %s", worker_name(), self._name, self._address)
        return replace(
            batch.config, name=self._name, concurrency=self._concurrency or batch.config.concurrency
        )

    def _on_missing_batch(self) -> None:
        self._ended.clear()
        self._has_joined = False

    async def _on_connected(self) -> None:
        logger.info(
            "%s is connected to %s, and waits for the batch %r", worker_name(), self._address, self._name
        )
