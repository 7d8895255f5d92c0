"""A handler for worker processes. It logs each start and end, and does what the job's data says."""

import json
import os
import signal
import time

from priosched import Job, add_jobs


def note(*words):
    descriptor = os.open(os.environ["JOB_LOG"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.write(descriptor, (json.dumps([time.monotonic(), os.getpid(), *words]) + "\n").encode())
    os.close(descriptor)


def handler(job):
    data = job.data or {}
    note("start", job.id)
    time.sleep(data.get("sleep", 0))
    while data.get("until") and not os.path.exists(data["until"]):
        time.sleep(0.01)
    if data.get("deadly"):
        os.kill(os.getpid(), signal.SIGKILL)
    add_jobs(Job(id, {"sleep": 0.3}) for id in data.get("adds", ()))
    note("end", job.id)
    return os.getpid()
