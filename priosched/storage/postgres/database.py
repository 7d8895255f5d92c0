"""One connection to a store, with the queue on it and the table of the processes that are at work."""

import hashlib
from dataclasses import dataclass
from uuid import UUID

from ..format import encode, worker_name
from .address import Address
from .connection import Connection
from .queue import Queue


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

    async def unregister(self, process: UUID) -> None:
        await self.connection.execute("DELETE FROM members WHERE id = $1", process)

    async def count_processes(self, name: str) -> tuple[int, int]:
        """How many live calls of `run_batch`, and how many live workers, the batch has."""
        await self.connection.execute(
            """DELETE FROM members WHERE name = $1
            AND (expires_at < clock_timestamp() OR pid NOT IN (SELECT pid FROM pg_stat_activity))""",
            encode(name),
        )
        kinds = [
            row[0]
            for row in await self.connection.fetch(
                "SELECT is_caller FROM members WHERE name = $1", encode(name)
            )
        ]
        return kinds.count(True), kinds.count(False)
