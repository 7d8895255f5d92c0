"""Batches on a throwaway PostgreSQL."""

import asyncio
import multiprocessing
import time
from datetime import timedelta
from functools import partial

import asyncpg
from pgqueuer import Queries, QueueManager
from pgqueuer.types import QueueExecutionMode

from priosched import Job, Limit, run_batch, run_worker
from tests.postgres import Postgres, new_database, query

from .batches import noop
from .harness import Report

JOBS, KEYS, CAP, SLOTS = 5000, 4, 4, 8


def ours(server: str) -> float:
    with new_database(server) as url:
        run_batch(noop, [], store=url, name="install")
        began, jobs = time.perf_counter(), (Job(n, key=n % KEYS) for n in range(JOBS))
        run_batch(
            noop, jobs, store=url, name="bench", concurrency=KEYS * CAP, default_limit=Limit(concurrency=CAP)
        )
        return JOBS / (time.perf_counter() - began)


def bare(server: str) -> float:
    async def job(_: object) -> None:
        pass

    async def main(url: str) -> float:
        connection = await asyncpg.connect(url)
        queries = Queries.from_asyncpg_connection(connection)
        await queries.install()
        manager = QueueManager(queries)
        for key in range(KEYS):
            manager.entrypoint(str(key), concurrency_limit=CAP)(job)
        began = time.perf_counter()
        await queries.enqueue([str(n % KEYS) for n in range(JOBS)], [None] * JOBS, [0] * JOBS)
        await connection.execute("ANALYZE")
        await manager.run(timedelta(seconds=0.25), mode=QueueExecutionMode.drain)
        took = time.perf_counter() - began
        await connection.close()
        return JOBS / took

    with new_database(server) as url:
        return asyncio.run(main(url))


def tenth(job: Job) -> None:
    time.sleep(0.1)


def spread(server: str, processes: int, count: int = 1600) -> float:
    context = multiprocessing.get_context("spawn")
    stop = context.Event()
    with new_database(server) as url:
        options = {"store": url, "name": "bench", "concurrency": SLOTS}
        run_batch(tenth, [], **options)
        workers = [
            context.Process(target=run_worker, args=(tenth,), kwargs=options | {"stop": stop})
            for _ in range(processes - 1)
        ]
        for worker in workers:
            worker.start()
        while len(query(url, "SELECT FROM pg_stat_activity WHERE application_name LIKE 'priosched%'")) < len(
            workers
        ):
            time.sleep(0.1)
        began = time.perf_counter()
        run_batch(tenth, map(Job, range(count)), **options)
        took = time.perf_counter() - began
        stop.set()
        for worker in workers:
            worker.join()
        return count / took


def run(report: Report) -> None:
    with Postgres() as server:
        url = server.url
        peer = {"bare PgQueuer": partial(bare, url)}
        report.compare("no-op jobs, 4 keys capped at 4", "a second", partial(ours, url), peer, at_least=0.8)
        one = {"one process": partial(spread, url, 1)}
        report.compare("100 ms jobs on 4 processes", "a second", partial(spread, url, 4), one, at_least=3.5)
