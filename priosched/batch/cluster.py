"""The runner for PostgreSQL, where several processes may work on one batch.

One thread has an event loop and the connection. It polls: in each transaction it records the jobs that have
ended here, and claims as many as there are free slots. It waits out any loss of the connection.

A claimed job is meant to start at once. So it goes back to the store, for any process to claim, if it has to
wait after all or is to be retried.
"""

import asyncio
import math
import threading
import uuid
from abc import abstractmethod
from collections import deque
from collections.abc import Hashable
from concurrent.futures import Future
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from .. import clock
from ..errors import LimitStoreFailed, StoreError
from ..jobs import BatchProgress, BatchResult
from ..limits.cost import Demand
from ..redaction import logger
from ..stores.format import decode_key, encode, worker_name
from ..stores.postgres import batches, connection, schema
from ..stores.postgres.address import DRIVER_ERRORS, Address
from ..stores.postgres.batches import BatchRow
from ..stores.postgres.claims import ClaimTransaction, ClusterClaim
from ..stores.postgres.connection import Connection, LoopThread, lock_number
from ..stores.postgres.limits import PostgresLimitStore
from ..stores.rows import Claim
from ..stores.spool import JobSpool
from ..throttle.records import MOST_AT_STAKE
from ..throttle.retry import Action, RefusedTooLong, ServiceCall, refusal
from .choice import Chooser
from .config import BatchConfig, decode_config, encode_config
from .runner import ProgressReporter, Runner

_SHORTEST_POLL, _LONGEST_POLL = 0.01, 0.25  # seconds
_RECALL_AFTER = 0.25  # the seconds for which a claimed job may wait here to start
_TIME_TO_RECORD = 5  # the seconds for which a stopped process still tries to record what has finished
_JOBS_ENTERED_PER_SECOND = 1000  # at the least; a statement that enters very many jobs is given more time
_MOST_CANCELS = 5  # a server that cancels so many statements in a row has too short a statement_timeout
_RECENTLY = 70  # seconds, which cover the time for which a scheduler waits for its limit store


def open_runner(
    location: str, config: BatchConfig, jobs: JobSpool, reporter: ProgressReporter
) -> AbstractContextManager[Runner]:
    return closing(CallerRunner(location, config, reporter, jobs))


class _ClusterRunner(Runner):
    """What a call of `run_batch` and a worker have in common."""

    retries_in_store = True
    _is_caller: bool
    _db: Connection

    def __init__(self, url: str, config: BatchConfig, reporter: ProgressReporter) -> None:
        super().__init__(config, reporter)
        self._address, self._name, self._process = Address(url), config.name, uuid.uuid4()
        # The batch's processes stand in line for a rate as one, since any of them may run the next job.
        self.limit_store = partial(PostgresLimitStore, self._address, f"batch {self._name!r}")
        self._thread = LoopThread(self._main)
        self._wakeup = asyncio.Event()
        self._is_closing = self._is_waking = False
        self._released: deque[Any] = deque()  # the claims that the loop's thread is to take back
        self._result: tuple[BatchResult[Any], str | None] | None = None
        # The rest is used only on the loop's thread.
        self._batch: BatchRow | None = None  # as of the last transaction
        self._scheduled: dict[ClusterClaim, tuple[Future[Any] | None, float]] = {}  # with when that was
        self._suspects: list[ClusterClaim] = []  # each starts when all other jobs here have ended
        self._ended: list[ClusterClaim] = []  # until they are recorded
        # This has each key that was paused in this call. If it was not also refused, its time has passed.
        self._refused_until: dict[Hashable, float] = {}
        self._pauses_read = self._slots = 0
        self._heartbeat_at = self._no_takeover_until = self._lost_at = -math.inf

    def _serve(self) -> None:
        try:
            with self._address.as_store_error():
                self._thread.run()
        finally:
            self._is_closing = True

    def close(self) -> None:
        """After an error this cancels `_main`, which first has `_TIME_TO_RECORD` to record outcomes."""
        self._thread.close()

    def read(self) -> tuple[BatchResult[Any], str | None]:
        assert self._result is not None
        return self._result

    def record_stop(self) -> None:
        def give_back_all() -> None:
            self._is_closing = True
            # What the running jobs have attempted is not counted, neither as attempts nor as crashes.
            self._ended += [each if each.outcome else replace(each, attempts=0) for each in self._scheduled]
            self._scheduled.clear()
            self._wakeup.set()

        self.is_stopped = True
        self._thread.call(give_back_all)
        self._thread.wait(_TIME_TO_RECORD)

    def handle_waiting_failure(self, error: BaseException) -> bool:
        """While the database is away, jobs wait for as long as that takes."""
        is_waited_out = isinstance(error, LimitStoreFailed) and clock.now() < self._lost_at + _RECENTLY
        return not is_waited_out and super().handle_waiting_failure(error)

    def note_failure(self, claim: Claim, call: ServiceCall) -> None:
        assert isinstance(claim, ClusterClaim)
        if (decision := call.decision) is not None and decision.action is not Action.GIVE_UP:
            claim.history, claim.delay = decision.history[:4], decision.delay
            claim.new_key = encode(decision.new_key) if decision.action is Action.MOVE else None
        for key, reaction in call.reactions:
            # After `max_pause` of refusals, the pause is endless, so all processes fail the key's jobs.
            if (seconds := math.inf if reaction.refused_for else reaction.pause) is not None:
                is_refusal = seconds > self.config.max_pause
                claim.pauses.append((encode(key), seconds, is_refusal, reaction.reason))

    def _release(self, claim: Claim) -> None:
        """Waking the loop takes a system call, so one serves all the jobs that end before it has woken."""
        self._released.append(claim)
        if not self._is_waking:
            self._is_waking = True
            self._thread.call(self._take_back_released)

    def _take_back_released(self) -> None:
        self._is_waking = False
        while self._released:
            if self._scheduled.pop(claim := self._released.popleft(), None) is not None:
                self._ended.append(claim)
                self._chooser.note_end()
        self._wakeup.set()

    # The two subclasses supply these.

    async def _on_connected(self) -> None:
        """Do what comes first, once the schema is there."""

    async def _on_stopped(self) -> None:
        """Do what comes last, once this process has no more jobs."""

    @abstractmethod
    def _config_of(self, batch: BatchRow) -> BatchConfig:
        """The settings under which this process is to work on the batch as it is now stored."""

    @abstractmethod
    def _on_missing_batch(self) -> None:
        """The store has no batch of this name."""

    async def _after_commit(self, batch: BatchRow, progress: list[BatchProgress]) -> None:
        """A transaction has ended. `progress` has an entry for each outcome that it has recorded."""

    # The loop

    @property
    def _takeover(self) -> float:
        return (self._batch or self._address).takeover

    def _is_stopping(self) -> bool:
        return self._is_closing or self.is_stopped or self._link.is_closed

    def _claims(self) -> list[ClusterClaim]:
        return [*self._scheduled, *self._suspects, *self._ended]

    async def _main(self) -> None:
        self._db = await Connection.open(self._address)
        try:
            await schema.install(self._db)
            await self._on_connected()
            polling = asyncio.create_task(self._poll())
            try:
                await asyncio.shield(polling)
                await self._on_stopped()
            except asyncio.CancelledError:
                self._wakeup.set()
                await asyncio.wait([polling], timeout=_TIME_TO_RECORD)
                raise
        finally:
            await batches.leave(self._db, self._process)

    async def _poll(self) -> None:
        interval, must_reconnect, timeouts, cancels = _SHORTEST_POLL, False, 0, 0
        while not self._is_stopping() or self._claims():
            self._wakeup.clear()
            try:
                if must_reconnect:
                    await self._reconnect()
                # Double the timeout after each timeout, in case the statement was only slow.
                self._db.timeout = connection.answer_timeout(self._takeover) * 2 ** min(timeouts, 10)
                await self._send_heartbeats()
                was_busy, longest_wait = await self._transact()
                if must_reconnect:
                    logger.warning("%s: connected again", self._address)
                must_reconnect, timeouts, cancels = False, 0, 0
            except DRIVER_ERRORS as error:
                cancels += connection.is_cancelled(error)
                if not connection.is_transient(error) or cancels >= _MOST_CANCELS:
                    raise
                if not must_reconnect:
                    logger.warning("%s; trying again until it is back", self._address.describe(error))
                must_reconnect, was_busy, longest_wait = True, False, _LONGEST_POLL
                self._lost_at = clock.now()
                timeouts += isinstance(error, connection.StatementTimeout)
            interval = _SHORTEST_POLL if was_busy else min(interval * 2, _LONGEST_POLL, self._takeover / 8)
            is_done = self._is_stopping() and not self._claims()
            if must_reconnect or not (self._ended or is_done):
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(interval, longest_wait)):
                        await self._wakeup.wait()

    async def _reconnect(self) -> None:
        self._db.close()
        self._db = await Connection.open(self._address)
        self._heartbeat_at = -math.inf
        # If the server was down, the other processes have missed their heartbeats too.
        self._no_takeover_until = clock.now() + self._takeover / 2

    async def _send_heartbeats(self) -> None:
        if (now := clock.now()) - self._heartbeat_at > self._takeover / 5:
            async with self._db.transaction():
                await batches.register(self._db, self._process, self._name, self._is_caller, self._takeover)
                await self._db.queue.heartbeat(claim.queue_row for claim in self._claims())
            self._heartbeat_at = now

    async def _transact(self) -> tuple[bool, float]:
        """Record and claim. Returns whether there was anything to do, and the seconds until there will be."""
        db = self._db
        self._recall_waiting()
        if not await db.try_to_begin(lock_number("batch", self._name), self._takeover):
            return True, 0
        if (batch := await BatchRow.read(db, self._name, known=self._batch)) is None:
            await db.execute("COMMIT")
            self._on_missing_batch()
            return False, math.inf
        self._follow_config(batch)
        before, ended = replace(batch), list(self._ended)
        transaction = ClaimTransaction(db, self._process, batch, batch.now - clock.now())
        if ended:
            await transaction.record(ended)
        await self._follow_pauses(transaction)
        for outage, key in self._link.outages_to_count().items():
            counted = await transaction.count_never_failed(encode(key), MOST_AT_STAKE, outage.began_at)
            outage.note_stored(*counted)
        # Jobs may have ended while the statements above ran. They keep their slots until they are recorded.
        busy = [*self._scheduled, *self._ended[len(ended) :]]
        alone = self._suspects[:1] if not busy else []
        claims: list[ClusterClaim] = []
        self._chooser.next_look_at = math.inf
        if alone:
            claims = [claim for claim in alone if await transaction.note_start_alone(claim)]
        elif batch.rank != before.rank:
            self._chooser.next_look_at = 0  # claim in the next transaction, as opening a tier takes long
        elif free := self._free_slots(batch, busy):
            stale_after = batch.takeover if clock.now() > self._no_takeover_until else None
            waiting = [claim for claim, (future, _) in self._scheduled.items() if _is_waiting(claim, future)]
            picked = await transaction.requeue_stale(stale_after, own=self._claims())
            claims = await self._chooser.claim(transaction, free, picked, waiting)
        if batch != before:
            await batch.write(db)
        await db.execute("COMMIT")

        self._batch, self._pauses_read = batch, batch.pauses
        del self._ended[: len(ended)], self._suspects[: len(alone)]
        if (slots := self.config.slots(batch.rank)) != self._slots:
            self._slots = slots
            self.sched.configure(concurrency=slots)
        running = {claim.number: claim for claim in self._scheduled}
        for claim in claims:
            self._hand_over(claim, running.get(claim.number), is_alone=bool(alone))
        await self._after_commit(batch, transaction.progress)
        return bool(ended or claims), self._chooser.next_look_at - clock.now()

    def _follow_config(self, batch: BatchRow) -> None:
        """A new call of `run_batch` brings its own settings, and tries the paused keys again."""
        config, known = self._config_of(batch), self._batch
        if known is None or (known.number, known.revision) != (batch.number, batch.revision):
            limits = dict.fromkeys(self.config.limits) | config.limits  # None removes the old ones
            self.config, self._chooser, self._pauses_read = config, Chooser(self._link, config), 0
            self.sched.configure(**config.scheduler_settings(limits=limits))
            for key in self._refused_until:
                self.sched.resume(key=key)
            self._refused_until, self._refusals = {}, {}

    async def _follow_pauses(self, transaction: ClaimTransaction) -> None:
        """Apply the pauses that any process has recorded, and end the refusals whose time is over."""
        now = clock.now()
        for text, paused_for, refused_for, reason in await transaction.read_pauses(self._pauses_read):
            self._refused_until[key := decode_key(text)] = now + refused_for
            if refused_for == math.inf:
                self._refusals[key] = refusal(self.config.max_pause, reason, RefusedTooLong, key)
            elif refused_for > 0:
                self._refusals[key] = refusal(refused_for, reason)
            elif paused_for > 0:
                self._link.pause_for_service(key, paused_for, reason)
            if refused_for > 0:
                self.sched.resume(key=key)  # so that its jobs are claimed, and fail
        for key in list(self._refusals):  # a worker's thread may be adding to it
            if self._refused_until.get(key, math.inf) <= now:
                del self._refusals[key]

    def _recall_waiting(self) -> None:
        """Take back the jobs that have waited here for too long, or that would."""
        if self._is_stopping():
            self._ended, self._suspects = self._ended + self._suspects, []
        for claim, (future, since) in self._scheduled.items():
            if future is not None and _is_waiting(claim, future):
                # Its own cost is left out, since the scheduler may be spending that just now.
                (hold,) = self._link.forecast([Demand(decode_key(claim.key), {}, -claim.row.rank)])
                if max(clock.now() - since, hold.seconds if hold else 0) > _RECALL_AFTER:
                    claim.is_recalled = True  # the future's callback reads this inside `cancel`
                    claim.is_recalled = future.cancel()
                    self._chooser.look_again(decode_key(claim.key))

    def _free_slots(self, batch: BatchRow, busy: list[ClusterClaim]) -> int:
        if not batch.outstanding or batch.stop_reason or self._is_stopping():
            return 0
        if self._suspects or any(claim.must_run_alone for claim in self._scheduled):
            return 0
        return max(0, self.config.slots(batch.rank) - len(busy))

    def _hand_over(self, claim: ClusterClaim, twin: ClusterClaim | None, is_alone: bool) -> None:
        """`twin` is an earlier claim of the same job that still runs here."""
        if twin is not None and twin.queue_row.id == claim.queue_row.id:
            return  # this process was late with a heartbeat, and has claimed its own job again
        if twin is not None:  # it has been given new data, and still runs here on the old
            claim.delay = _RECALL_AFTER
        if twin is not None or claim.outcome is not None:
            self._ended.append(claim)
        elif claim.must_run_alone and not is_alone:
            self._suspects.append(claim)
        else:
            self._scheduled[claim] = self._start(claim), clock.now()


def _is_waiting(claim: Claim, future: Future[Any] | None) -> bool:
    return not (claim.attempts or future is None or future.running() or future.done())


class CallerRunner(_ClusterRunner):
    """The runner of a call of `run_batch`, which brings the jobs and stays until the batch has ended."""

    _is_caller = True

    def __init__(self, url: str, config: BatchConfig, reporter: ProgressReporter, jobs: JobSpool) -> None:
        super().__init__(url, config, reporter)
        self._jobs, self._digest = jobs, batches.digest(jobs)

    async def _on_connected(self) -> None:
        self._db.timeout += self._jobs.count / _JOBS_ENTERED_PER_SECOND
        plan = encode_config(self.config)
        batch = await batches.submit_jobs(self._db, self._process, self._name, plan, self._jobs, self._digest)
        self._reported = batch.progress
        self._note_initial_progress(batch.progress)

    def _config_of(self, batch: BatchRow) -> BatchConfig:
        """A later call's limits replace this one's, so that all processes keep to the same."""
        if batch.digest != self._digest:
            raise StoreError(f"the batch {self._name!r} was given other jobs while it ran")
        return replace(self.config, **decode_config(batch.plan).scheduler_settings(retry=self.config.retry))

    def _on_missing_batch(self) -> None:
        raise StoreError(f"the batch {self._name!r} was deleted while it ran")

    async def _after_commit(self, batch: BatchRow, progress: list[BatchProgress]) -> None:
        if not progress and batch.progress != self._reported:  # other processes have finished jobs
            progress = [batch.progress]
        for each in progress:
            self.reporter.report(each)
        self._reported = batch.progress
        if self._result is None and (not batch.outstanding or (batch.stop_reason and not self._claims())):
            await self._read_result(even_if_unfinished=False)

    async def _on_stopped(self) -> None:
        was_stopped_by_user = self._link.is_closed and not (self._is_closing or self._fault)
        if was_stopped_by_user:
            await self._read_result(even_if_unfinished=True)

    async def _read_result(self, even_if_unfinished: bool) -> None:
        self._db.timeout += self._reported.total / _JOBS_ENTERED_PER_SECOND
        load_results = self.config.load_results
        self._result = await batches.read_result(self._db, self._name, load_results, even_if_unfinished)
        self._is_closing |= self._result is not None


class WorkerRunner(_ClusterRunner):
    """A worker's runner. It reads the batch's settings from the database, and runs until `stop` is set."""

    _is_caller = False

    def __init__(self, url: str, config: BatchConfig, concurrency: int | None, stop: threading.Event) -> None:
        super().__init__(url, config, ProgressReporter(None))
        self._concurrency = concurrency
        self._handler_name = config.handler_name  # None if any handler will do
        self._has_joined = False
        self._stop = stop  # it is only read here, since a signal handler may be setting it

    def _is_stopping(self) -> bool:
        return super()._is_stopping() or self._stop.is_set()

    def _config_of(self, batch: BatchRow) -> BatchConfig:
        config = decode_config(batch.plan)
        if config.is_map:
            raise StoreError(
                f"{self._name!r} is a map, whose items are not in the store: join it by running its script"
            )
        if config.retry.on is not None:
            raise StoreError(
                f"the batch {self._name!r} has Retry(on=...), which is code and so not in the store: "
                "join it by running its script"
            )
        if self._handler_name is not None and config.handler_name not in (None, self._handler_name):
            raise StoreError(
                f"the batch {self._name!r} was submitted with the handler {config.handler_name}, and this "
                f"worker has {self._handler_name}: if that is meant, pass --any-handler, or any_handler=True"
            )
        if not self._has_joined:
            self._has_joined = True
            logger.info("%s has joined the batch %r on %s", worker_name(), self._name, self._address)
        return replace(config, name=self._name, concurrency=self._concurrency or config.concurrency)

    def _on_missing_batch(self) -> None:
        self._ended.clear()
        self._has_joined = False

    async def _on_connected(self) -> None:
        logger.info(
            "%s is connected to %s, and waits for the batch %r", worker_name(), self._address, self._name
        )
