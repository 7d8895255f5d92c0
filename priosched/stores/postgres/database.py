"""One connection to a store, with the queue on it and the table of the processes that are at work."""

import asyncio
import hashlib
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from uuid import UUID

from ..format import encode, worker_name
from .address import DRIVER_ERRORS, Address
from .connection import Connection
from .queue import Queue

T = TypeVar("T")

_SLICE = 0.1  # seconds; a thread waits no longer in one go, so that Ctrl-C works on every platform
_LONGEST_SCAN = 120  # the seconds that a statement may take if it reads every job in the store


def lock_number(*words: object) -> int:
    """The number of the advisory lock that these words name."""
    return int.from_bytes(hashlib.sha256(ascii(("priosched", *words)).encode()).digest()[:7])


@dataclass
class Database:
    """What the other files of this package are given to work with. Its methods need an open transaction."""

    address: Address
    connection: Connection
    queue: Queue

    @classmethod
    async def connect(cls, address: Address) -> "Database":
        connection = await Connection.open(address)
        return cls(address, connection, Queue(connection))

    async def lock_batch(self, name: str) -> None:
        await self.connection.lock(lock_number("batch", name), self.address.takeover)

    async def register(self, process: UUID, name: str, is_caller: bool, seconds: float) -> None:
        """Show for the next `seconds` that a process works on the batch."""
        await self.connection.execute(
            """INSERT INTO members VALUES ($1, $2, $3, clock_timestamp() + $4 * interval '1 s', $5, $6)
            ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at, pid = excluded.pid""",
            process, encode(name), is_caller, min(seconds, 1e9), self.connection.server_pid, worker_name(),
        )  # fmt: skip

    async def leave(self, process: UUID) -> None:
        """End the registration and close the connection. It needs no open transaction."""
        sql = self.connection
        with suppress(*DRIVER_ERRORS):  # if this fails, the registration expires
            sql.timeout = 1
            await sql.execute("ROLLBACK")
            async with sql.transaction():
                await sql.execute("DELETE FROM members WHERE id = $1", process)
        sql.close()

    async def count_processes(self, name: str) -> tuple[int, int]:
        """How many live calls of `run_batch`, and how many live workers, the batch has."""
        await self.connection.execute(
            """DELETE FROM members WHERE name = $1
            AND (expires_at < clock_timestamp() OR pid NOT IN (SELECT pid FROM pg_stat_activity))""",
            encode(name),
        )
        rows = await self.connection.fetch("SELECT is_caller FROM members WHERE name = $1", encode(name))
        return (callers := sum(is_caller for (is_caller,) in rows)), len(rows) - callers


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
        while not self.wait(_SLICE):
            pass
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

    def wait(self, seconds: float) -> bool:
        return not wait([self._outcome], seconds).not_done

    def call(self, function: Callable[..., object], *args: object) -> None:
        """Have the loop call a function, unless the coroutine has ended."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(function, *args)

    def close(self) -> None:
        """Cancel the coroutine, and wait for it to end."""
        if not self._is_started:
            return self._loop.close()
        self.call(self._loop.call_soon, lambda: self._task and self._task.cancel())
        while not self.wait(_SLICE):
            pass


def run_connected(address: Address, action: Callable[[Database], Awaitable[T]]) -> T:
    """Run an action on a connection of its own, and wait for it."""

    async def connect_and_act() -> T:
        db = await Database.connect(address)
        db.connection.timeout = max(db.connection.timeout, _LONGEST_SCAN)
        with closing(db.connection):
            return await action(db)

    with address.as_store_error(), closing(LoopThread(connect_and_act)) as thread:
        return thread.run()
