"""The rules of scheduling, written naively: lists that are scanned, and tokens that are counted."""

import math
from dataclasses import dataclass, field

from priosched import Requeue, RetryAfter


@dataclass(eq=False)
class Key:
    tokens: float | None = None  # None until one is spent
    rate: float = 1
    burst: int = 1
    held: bool = False
    paused_until: float = -1
    refused_until: float = -1


@dataclass(eq=False)
class Person:
    id: int
    priority: float
    deadline: float
    job: "Job | None" = None
    outcome: str | None = None


@dataclass(eq=False)
class Job:
    number: int
    key: object
    dedupe_key: object
    priority: float
    born: float
    due: float
    attempt_timeout: float
    people: list = field(default_factory=list)
    running: bool = False
    started: float = 0
    timed_out: bool = False
    retry_at: float = math.inf
    retry_afters: int = 0
    lender: "Job | None" = None
    waits_for: Person | None = None


class Model:
    def __init__(self, settings):
        self.settings = settings  # shared with the core, which applies the changes
        self.now = 0.0
        self.jobs, self.lenders = [], []
        self.keys, self.cache = {}, {}
        self.everything = Key()

    def limit(self, name):
        return self.settings.limits.get(name, self.settings.default_limit)

    def key(self, name):
        return self.keys.setdefault(name, Key())

    def running(self, name):
        return [job for job in self.jobs if job.running and job.key == name]

    def waiting(self):
        return [job for job in self.jobs if not job.running]

    def pending(self):
        return sum(job.running and not job.lender for job in self.jobs)

    def cap(self, name):
        return (self.limit(name) and self.limit(name).concurrency) or math.inf

    def may_start(self, job):
        key, limit = self.key(job.key), self.limit(job.key)
        return (
            not job.running
            and job.due <= self.now
            and not any(each.held or each.paused_until > self.now for each in (key, self.everything))
            and len(self.running(job.key)) < self.cap(job.key)
            and (not limit or not limit.rate or key.tokens is None or key.tokens >= 1)
        )

    def settle(self, people, outcome):
        for person in list(people):
            job, person.job, person.outcome = person.job, None, outcome
            job.people.remove(person)
            if not job.people and not job.running:
                self.jobs.remove(job)

    def add(self, job, person):
        for other in self.jobs:
            if job.dedupe_key is not None and other.dedupe_key == job.dedupe_key and other.people:
                other.priority = max(other.priority, job.priority)
                job = other
                break
        else:
            if job.dedupe_key in self.cache:
                person.outcome = "done"
                return
            self.jobs.append(job)
        job.people.append(person)
        person.job = job

    def finish(self, job, error, backoff):
        job.running = False
        if job.lender:
            self.lenders.remove(job.lender)
            job.lender.waits_for = job.lender = None
        if isinstance(error, RetryAfter) and job.key is not None:
            name = "refused_until" if error.seconds > 600 else "paused_until"
            setattr(self.key(job.key), name, max(getattr(self.key(job.key), name), self.now + error.seconds))
        if not job.people:
            self.jobs.remove(job)
        elif job.timed_out:
            job.due = job.retry_at
        elif error is None:
            if job.dedupe_key is not None:
                self.cache[job.dedupe_key] = self.now
            self.settle(job.people, "done")
        elif isinstance(error, Requeue):
            job.key, job.due = error.key, self.now
        elif isinstance(error, RetryAfter):
            job.retry_afters += 1
            job.due = self.now + (error.seconds if job.key is None else 0)
            if job.retry_afters > 10 or error.seconds > 600:
                self.settle(job.people, "error")
        elif backoff is None:
            self.settle(job.people, "error")
        else:
            job.due = self.now + backoff

    def rule(self, job, backoff):
        if backoff is None:
            self.settle(job.people, "error")
        job.due = job.retry_at = self.now + (backoff or 0)

    def pass_time(self, seconds):
        """Returns the jobs whose attempts have timed out."""
        self.now += seconds
        for key in self.keys.values():
            if key.tokens is not None:
                key.tokens = min(key.burst, key.tokens + seconds * key.rate)
        late = []
        for job in list(self.jobs):
            self.settle([person for person in job.people if person.deadline <= self.now], "error")
            if job.running and job.people and job.timed_out:
                if self.now >= max(job.retry_at, job.timed_out + 1):
                    self.settle(job.people, "error")
            elif job.running and job.people and job.started + job.attempt_timeout <= self.now:
                job.timed_out, job.retry_at = self.now, math.inf
                late.append(job)
        return late

    def follow_limits(self):
        for name, key in self.keys.items():
            limit = self.limit(name)
            if limit and limit.rate:
                key.rate, key.burst = limit.rate / limit.per, limit.burst
                if key.tokens is not None:
                    key.tokens = min(key.tokens, key.burst)

    def start(self, job):
        job.running, job.started, job.timed_out = True, self.now, False
        key, limit = self.key(job.key), self.limit(job.key)
        if limit and limit.rate:
            self.follow_limits()
            key.tokens = (key.burst if key.tokens is None else key.tokens) - 1
        return job

    def dispatch(self):
        """Returns the jobs that start: first in lent slots, then in free ones."""
        for job in self.waiting():
            if self.key(job.key).refused_until > max(self.now, job.due):
                self.settle(job.people, "error")
        started = self.lend(timed_too=False)
        aging = self.settings.aging
        while self.pending() < self.settings.concurrency and (
            ready := list(filter(self.may_start, self.jobs))
        ):
            best = max(ready, key=lambda job: (job.priority + aging * (self.now - job.born), -job.number))
            started.append(self.start(best))
        started += self.lend(timed_too=True)
        self.cache = {key: at for key, at in self.cache.items() if at + self.settings.dedupe_ttl > self.now}
        for name, key in list(self.keys.items()):
            used = name is None or key.held or any(job.key == name for job in self.jobs)
            if (
                not used
                and key.tokens in (None, key.burst)
                and max(key.paused_until, key.refused_until) <= self.now
            ):
                del self.keys[name]
        return started

    def lend(self, timed_too):
        started = []
        for lender in reversed(self.lenders):
            job = lender.waits_for.job
            untimed = job and lender.waits_for.deadline == job.attempt_timeout == math.inf
            if job and not self.borrower(lender) and self.may_start(job) and (untimed or timed_too):
                job.lender = lender
                started.append(self.start(job))
        return started

    def borrower(self, lender):
        return next((job for job in self.jobs if job.lender is lender), None)

    def stuck(self):
        """The lenders whose wait can never end."""
        free = {None}
        for _ in self.jobs:
            for job in self.jobs:
                if job.waits_for:
                    moves = (self.borrower(job) or job.waits_for.job) in free
                else:
                    moves = job.running or sum(each not in free for each in self.running(job.key)) < self.cap(
                        job.key
                    )
                if moves:
                    free.add(job)
        return [lender for lender in self.lenders if lender not in free]
