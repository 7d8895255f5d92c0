"""A connection to a store, and the thread on which it is used.

The connection notices when it goes silent, and keeps no state on the server between transactions.
A pooler such as PgBouncer gives each transaction whichever server connection is free. So every statement
runs inside a transaction, and every setting, lock and temporary table ends with that transaction.
"""

import asyncio
import hashlib
import math
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from typing import Any, Generic, TypeVar

import asyncpg

from .address import Address
from .queue import Queue

T = TypeVar("T")

_SLICE = 0.1  # seconds; a thread waits no longer in one go, so that Ctrl-C works on every platform
_LONGEST_SCAN = 120  # the seconds that a statement may take if it reads every job in the store
# The planner's settings are there because the queue's statistics are always out of date, and because planning
# a claim costs more than running it. `jit` itself is left alone, as asyncpg would copy it into the session.
_SETTINGS = """SET LOCAL search_path = priosched; SET LOCAL synchronous_commit = on;
SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off;
SET LOCAL plan_cache_mode = force_generic_plan; SET LOCAL jit_above_cost = -1;"""
_BEGIN = f"BEGIN ISOLATION LEVEL READ COMMITTED; {_SETTINGS}"
_BEGIN_READING = f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {_SETTINGS}"
# The SQLSTATEs of a lost connection, a shutdown, a rollback, the end of a session in which we had frozen, a
# failover, and a server with no free connection.
_TRANSIENT = ("08", "57", "40", "25P03", "25006", "53300")
_END_FROZEN_HOLDER = """
SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
WHERE locktype = 'advisory' AND granted AND (classid::bigint << 32) + objid::bigint = $1
    AND datname = current_database() AND usename = current_user
    AND wait_event_type = 'Client' AND state_change < clock_timestamp() - $2::int * interval '1 ms'
"""


class StatementTimeout(TimeoutError):
    """The server has not answered a statement in time, so the connection is taken for lost."""


def is_transient(error: Exception) -> bool:
    """Whether one of the driver's errors may pass if we connect again."""
    return not isinstance(error, asyncpg.PostgresError) or (error.sqlstate or "").startswith(_TRANSIENT)


def is_cancelled(error: Exception) -> bool:
    return isinstance(error, asyncpg.QueryCanceledError)


def answer_timeout(takeover: float) -> float:
    """The seconds for which an ordinary statement may go unanswered."""
    return max(1.5 * takeover, 2.0)


def lock_number(*words: object) -> int:
    """The number of the advisory lock that these words name."""
    return int.from_bytes(hashlib.sha256(ascii(("priosched", *words)).encode()).digest()[:7])


class Connection:
    """A connection with the queue on it. Its queries raise `StatementTimeout` after `timeout` seconds."""

    def __init__(self, raw: Any, address: Address, is_pooled: bool = False) -> None:
        self._raw, self.address, self.queue = raw, address, Queue(self)
        self.server_pid: int | None = None if is_pooled else raw.get_server_pid()  # unknown behind a pooler
        self.timeout = answer_timeout(address.takeover)

    @classmethod
    async def open(cls, address: Address) -> "Connection":
        with ExitStack() as stack:
            db = stack.enter_context(closing(cls(await address.connect(), address)))
            # A pooler makes up the process id that it announces. This query prepares no statement.
            if await db.execute(f"SELECT WHERE pg_backend_pid() = {db.server_pid}") == "SELECT 1":
                stack.pop_all()
                return db
        # A prepared statement is state too.
        return cls(await address.connect(statement_cache_size=0), address, is_pooled=True)

    def close(self) -> None:
        self._raw.terminate()

    async def _answer(self, statement: Awaitable[Any]) -> Any:
        try:
            async with asyncio.timeout(self.timeout):
                return await statement
        except TimeoutError:
            self.close()
            raise StatementTimeout(f"no answer for {self.timeout:g} s") from None

    async def execute(self, sql: str, *args: object) -> Any:
        return await self._answer(self._raw.execute(sql, *args))

    async def executemany(self, sql: str, rows: object) -> None:
        await self._answer(self._raw.executemany(sql, rows))

    async def fetch(self, sql: str, *args: object) -> Any:
        return await self._answer(self._raw.fetch(sql, *args))

    async def fetchrow(self, sql: str, *args: object) -> Any:
        return await self._answer(self._raw.fetchrow(sql, *args))

    async def fetchval(self, sql: str, *args: object) -> Any:
        return await self._answer(self._raw.fetchval(sql, *args))

    async def copy(self, table: str, records: object) -> None:
        await self._answer(self._raw.copy_records_to_table(table, records=records))

    @asynccontextmanager
    async def transaction(self, read_only: bool = False) -> AsyncIterator[None]:
        """Commit at the end. After an exception, the connection is of no more use."""
        await self.execute(_BEGIN_READING if read_only else _BEGIN)
        yield
        await self.execute("COMMIT")

    async def try_to_begin(self, lock: int, takeover: float) -> bool:
        """Begin a transaction that holds a lock, or give up soon, so that heartbeats can go on."""
        if await self._try_to_lock(lock, takeover, before=_BEGIN):
            return True
        await self.execute("COMMIT")
        return False

    async def lock(self, lock: int) -> None:
        """Wait for a lock, which then lasts until the end of the present transaction."""
        while not await self._try_to_lock(lock, max(self.address.takeover, 10)):
            pass

    async def _try_to_lock(self, lock: int, takeover: float, before: str = "") -> bool:
        """Try for the lock, and end the session of a holder that has been frozen for half of `takeover`.

        The server ends a holder that is between statements. This call ends one that is stuck in the middle of
        one.
        """
        frozen_ms, wait_ms = min(round(takeover * 500), 10**9) + 1, min(round(takeover * 100), 1000) + 1
        try:
            await self.execute(
                f"""{before} SAVEPOINT locking; SET LOCAL idle_in_transaction_session_timeout = {frozen_ms};
                SET LOCAL lock_timeout = {wait_ms}; SELECT pg_advisory_xact_lock({lock});
                SET LOCAL lock_timeout = 0; RELEASE locking"""
            )
        except asyncpg.LockNotAvailableError:
            await self.execute("ROLLBACK TO locking; RELEASE locking; SELECT pg_stat_clear_snapshot()")
            await self.execute(_END_FROZEN_HOLDER, lock, frozen_ms)
            return False
        return True


class LoopThread(Generic[T]):
    """Runs one coroutine on a thread of its own, since the caller's thread may have an event loop."""

    def __init__(self, main: Callable[[], Awaitable[T]]) -> None:
        self._main = main
        self._outcome: Future[T] = Future()
        self._loop = asyncio.new_event_loop()
        self._task: asyncio.Task[Any] | None = None
        self._is_started = False

    def run(self) -> T:
        """Start the coroutine, and wait for it. After an exception such as Ctrl-C's, it goes on."""
        threading.Thread(target=self._serve, name="batch-store", daemon=True).start()
        self._is_started = True
        self.wait()
        return self._outcome.result()

    def _serve(self) -> None:
        async def main() -> T:
            self._task = asyncio.current_task()
            return await self._main()

        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                result = runner.run(main())
        except BaseException as error:
            self._outcome.set_exception(error)
        else:
            self._outcome.set_result(result)

    def wait(self, seconds: float = math.inf) -> None:
        """Wait for the coroutine to end, for up to about so long."""
        while seconds > 0 and wait([self._outcome], _SLICE).not_done:
            seconds -= _SLICE

    def call(self, function: Callable[..., object], *args: object) -> None:
        """Have the loop call a function, unless the coroutine has ended."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(function, *args)

    def close(self) -> None:
        """Cancel the coroutine, and wait for it to end."""
        if not self._is_started:
            return self._loop.close()
        self.call(self._loop.call_soon, lambda: self._task and self._task.cancel())
        self.wait()


def run_connected(address: Address, action: Callable[[Connection], Awaitable[T]]) -> T:
    """Run an action on a connection of its own, and wait for it."""

    async def connect_and_act() -> T:
        db = await Connection.open(address)
        db.timeout = max(db.timeout, _LONGEST_SCAN)
        with closing(db):
            return await action(db)

    with address.as_store_error(), closing(LoopThread(connect_and_act)) as thread:
        return thread.run()
