"""A connection that keeps no state on the server between transactions, and notices when it goes silent.

A pooler such as PgBouncer gives each transaction whichever server connection is free. So every statement
runs inside a transaction, and every setting, lock and temporary table ends with that transaction.
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from typing import Any

import asyncpg

from ...errors import StoreError
from .address import Address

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


class Connection:
    """A connection whose query methods raise `StatementTimeout` after `timeout` seconds."""

    def __init__(self, raw: Any, server_pid: int | None, timeout: float) -> None:
        self._raw = raw
        self.server_pid = server_pid  # None behind a pooler
        self.timeout = timeout

    @classmethod
    async def open(cls, address: Address) -> "Connection":
        connection = await cls._connect(address)
        try:
            # A pooler makes up the process id that it announces. This query prepares no statement.
            status = await connection.execute(f"SELECT WHERE pg_backend_pid() = {connection.server_pid}")
            if status == "SELECT 1":
                return connection
        except BaseException:
            connection.close()
            raise
        connection.close()
        connection = await cls._connect(address, statement_cache_size=0)  # a prepared statement is state too
        connection.server_pid = None
        return connection

    @classmethod
    async def _connect(cls, address: Address, **settings: Any) -> "Connection":
        timeout = address.options.connect_timeout
        try:
            raw = await asyncpg.connect(address.dsn, timeout=timeout, **settings)
        except (ValueError, OverflowError) as error:
            if isinstance(error, (OSError, asyncpg.ClientConfigurationError)):  # these name their cause
                raise
            raise StoreError("the store's URL is not a valid PostgreSQL URL") from None
        except TimeoutError:
            raise TimeoutError(f"no connection within the connect_timeout of {timeout} s") from None
        sock = raw._transport.get_extra_info("socket")
        if sock.family in (socket.AF_INET, socket.AF_INET6):
            for option in address.options.socket_options:
                sock.setsockopt(*option)
        return cls(raw, raw.get_server_pid(), answer_timeout(address.takeover))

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

    async def lock(self, lock: int, takeover: float) -> None:
        """Wait for a lock, which then lasts until the end of the present transaction."""
        while not await self._try_to_lock(lock, max(takeover, 10)):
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
