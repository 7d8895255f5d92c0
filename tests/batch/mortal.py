"""The child process of `test_crashes.py`.

For each line of its input, a fork does one thing and is killed in it.

A line has the name of that thing, the store, and the number of the point at which to die. There is a point
just before and just after each statement that can commit. The answer is a line with the fork's exit status.
"""

import itertools
import os
import signal
import sqlite3
import sys
import time
from contextlib import suppress

from priosched import BatchError, Job, add_jobs, open_batch, run_batch
from priosched.stores.postgres.connection import Connection

PAGES = 3
V1_JOBS = [
    Job("done", {"n": [1]}, priority="critical", key="k"),
    Job(7),
    Job("failed"),
    Job("left", priority=-10),
]


def page(job):
    if job.data + 1 < PAGES:
        add_jobs([Job(f"page-{job.data + 1}", job.data + 1)])
    return job.data


def export(store):
    return run_batch(page, [Job("page-0", 0)], store=store, name="export")


class TooLargeToConvert:
    def tolist(self):
        os.kill(os.getpid(), signal.SIGKILL)


def deadly(store):
    def handler(job):
        time.sleep(0.1 if job.id == "deadly" else 0.3)
        return job.id == "deadly" and TooLargeToConvert()

    with suppress(BatchError):
        run_batch(handler, map(Job, ("a", "deadly", "b")), store=store, name="test")


ACTIONS = {
    "export": export,
    "reset": lambda store: open_batch(store, "export").reset(["page-0", "page-2"]),
    "delete": lambda store: open_batch(store, "export").delete(),
    "migrate": lambda store: open_batch(store, "v1").reset(["failed"]),
    "deadly": deadly,
}


def die_at(nth):
    points, connect, execute = itertools.count(), sqlite3.connect, Connection.execute

    def point():
        if next(points) == nth:
            os.kill(os.getpid(), signal.SIGKILL)

    class Mortal(sqlite3.Connection):
        def execute(self, sql, *args):
            can_commit = not sql.lstrip().startswith("SELECT")
            return (can_commit and point(), super().execute(sql, *args), can_commit and point())[1]

    async def mortal_execute(self, sql, *args):
        return (sql == "COMMIT" and point(), await execute(self, sql, *args), sql == "COMMIT" and point())[1]

    sqlite3.connect = lambda *args, **options: connect(*args, **options, factory=Mortal)
    Connection.execute = mortal_execute


def main():
    import priosched.batch.cluster  # noqa: F401 (so that each fork need not)

    for line in sys.stdin:
        action, store, nth = line.split("|")
        if not os.fork():
            die_at(int(nth))
            ACTIONS[action](store)
            os._exit(0)
        print(os.wait()[1], flush=True)
