"""A handler for worker processes. It logs each start and end, and does what the job's data says."""

import json
import os
import signal
import time

from priosched import Job, add_jobs, open_batch


def note(*words, at=None):
    descriptor = os.open(os.environ["JOB_LOG"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.write(descriptor, (json.dumps([at or time.monotonic(), os.getpid(), *words]) + "\n").encode())
    os.close(descriptor)


def claimed_at(job):
    """A time that is no later than the job's claim, however late this thread is."""
    now, running = time.monotonic(), open_batch(os.environ["PRIOSCHED_STORE"], "test").running()
    return now - next(each.seconds for each in running if each.id == job.id)


def handler(job):
    data = job.data or {}
    note("start", job.id)
    if data.get("notes_claim"):
        note("claim", job.id, at=claimed_at(job))
    time.sleep(data.get("sleep", 0))
    while data.get("until") and not os.path.exists(data["until"]):
        time.sleep(0.01)
    if data.get("deadly"):
        os.kill(os.getpid(), signal.SIGKILL)
    add_jobs(Job(id, its_data) for id, its_data in data.get("adds", {}).items())
    note("end", job.id)
    return os.getpid()
