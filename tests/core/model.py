"""The rules of scheduling, written naively: lists that are scanned, and tokens that are counted."""

import math
from dataclasses import dataclass, field

from priosched import Requeue, RetryAfter


@dataclass(eq=False)
class Key:
    tokens: float | None = None  # None until one is spent
    rate: float = 1
    burst: int = 1
    has_rate: bool = False
    held: bool = False
    paused_until: float = -1
    refused_until: float = -1


@dataclass(eq=False)
class Person:
    """A caller of `schedule`."""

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
    scheduled_at: float
    due: float
    attempt_timeout: float
    people: list = field(default_factory=list)
    has_slot: bool = False  # it is assigned or on a thread
    on_thread: bool = False
    started: float = 0
    signalled_at: float | None = None
    timed_out: bool = False
    retry_at: float = math.inf
    retry_afters: int = 0
    borrows_from: "Wait | None" = None
    evicted: bool = False


@dataclass(eq=False)
class Wait:
    waiter: Job | None  # None for a callback
    person: Person


class Model:
    def __init__(self, settings):
        self.settings = settings  # shared with the core, which applies the changes
        self.now = 0.0
        self.jobs, self.waits = [], []
        self.assigned = []  # in the order in which threads take them
        self.in_callbacks = 0
        self.keys, self.cache = {}, {}
        self.everything = Key()

    def limit(self, name):
        return self.settings.limits.get(name, self.settings.default_limit)

    def key(self, name):
        if name not in self.keys:
            self.keys[name] = Key()
            self.follow_limit(name)
        return self.keys[name]

    def follow_limit(self, name):
        key, limit = self.keys[name], self.limit(name)
        if limit and limit.rate:
            if key.tokens is None and key.has_rate and self.reserved(name):
                key.tokens = key.burst
            key.rate, key.burst = limit.rate / limit.per, limit.burst
            if key.tokens is not None:
                key.tokens = min(max(key.tokens, 0), key.burst)
        key.has_rate = bool(limit and limit.rate)

    def in_cap(self, name):
        return [job for job in self.jobs if job.has_slot and not job.evicted and job.key == name]

    def reserved(self, name):
        return sum(job.key == name for job in self.assigned)

    def waiting(self):
        return [job for job in self.jobs if not job.has_slot]

    def slots_in_use(self):
        own = [job for job in self.jobs if job.has_slot and not (job.borrows_from or job.evicted)]
        return len(own) + self.in_callbacks

    def pending(self):
        from_callbacks = [job for job in self.jobs if job.borrows_from and not job.borrows_from.waiter]
        return self.slots_in_use() - self.in_callbacks + len(from_callbacks)

    def cap(self, name):
        return (self.limit(name) and self.limit(name).concurrency) or math.inf

    def may_start(self, job):
        key = self.key(job.key)
        tokens = key.burst if key.tokens is None else key.tokens
        return (
            not job.has_slot
            and job.due <= self.now
            and not any(each.held or each.paused_until > self.now for each in (key, self.everything))
            and len(self.in_cap(job.key)) < self.cap(job.key)
            and (not key.has_rate or tokens - self.reserved(job.key) >= 1)
        )

    def settle(self, people, outcome):
        for person in list(people):
            job, person.job, person.outcome = person.job, None, outcome
            job.people.remove(person)
            if not job.people and not job.on_thread:
                self.vacate(job)
                self.jobs.remove(job)
            elif not job.people and job.signalled_at is None:
                job.signalled_at = self.now

    def vacate(self, job):
        job.has_slot = job.on_thread = job.evicted = False
        job.borrows_from = job.signalled_at = None
        if job in self.assigned:
            self.assigned.remove(job)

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
            self.key(job.key)
        job.people.append(person)
        person.job = job

    def take(self):
        job = self.assigned.pop(0)
        job.on_thread, job.started, job.timed_out = True, self.now, False
        key = self.key(job.key)
        if key.has_rate:
            key.tokens = (key.burst if key.tokens is None else key.tokens) - 1
        return job

    def finish(self, job, error, backoff):
        self.vacate(job)
        if isinstance(error, RetryAfter) and job.key is not None:
            name = "refused_until" if error.seconds > 600 else "paused_until"
            setattr(self.key(job.key), name, max(getattr(self.key(job.key), name), self.now + error.seconds))
            for other in [other for other in self.assigned if other.key == job.key]:
                self.vacate(other)
        if not job.people:
            self.jobs.remove(job)
        elif job.timed_out:
            job.due = max(job.retry_at, self.now)
        elif error is None:
            if job.dedupe_key is not None:
                self.cache[job.dedupe_key] = self.now
            self.settle(job.people, "done")
        elif isinstance(error, Requeue):
            job.key, job.due = error.key, self.now
            self.key(job.key)
        elif isinstance(error, RetryAfter):
            job.retry_afters += 1
            job.due = self.now + (error.seconds if job.key is None else 0)
            if job.retry_afters > 10 or error.seconds > 600:
                self.settle(job.people, "error")
        elif backoff is None:
            self.settle(job.people, "error")
        else:
            job.due = self.now + backoff

    def resolve_timeout(self, job, backoff):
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
            if job.on_thread and job.people and job.timed_out:
                if self.now >= max(job.retry_at, job.signalled_at + 1):
                    self.settle(job.people, "error")
            elif job.on_thread and job.people and job.started + job.attempt_timeout <= self.now:
                job.timed_out, job.signalled_at, job.retry_at = True, self.now, math.inf
                late.append(job)
        return late

    def unresponsive(self):
        """The jobs that have ignored their signal for a second, and still have their slots."""
        signalled = [job for job in self.jobs if job.signalled_at is not None and not job.evicted]
        return [job for job in signalled if job.signalled_at + 1 <= self.now]

    def offers_a_slot(self, wait):
        has_slot = not (wait.waiter and wait.waiter.evicted)
        return bool(wait.person.job) and has_slot and not any(job.borrows_from is wait for job in self.jobs)

    def dispatch(self):
        for job in self.waiting():
            if self.key(job.key).refused_until > max(self.now, job.due):
                self.settle(job.people, "error")
        for wait in reversed(self.waits):
            job = wait.person.job
            at_work = self.slots_in_use() - sum(map(self.offers_a_slot, self.waits))
            if self.offers_a_slot(wait) and at_work < self.settings.concurrency and self.may_start(job):
                job.has_slot, job.borrows_from = True, wait
                self.assigned.insert(0, job)
        aging = self.settings.aging
        while self.slots_in_use() < self.settings.concurrency and (
            ready := list(filter(self.may_start, self.jobs))
        ):
            best = max(
                ready, key=lambda job: (job.priority + aging * (self.now - job.scheduled_at), -job.number)
            )
            best.has_slot = True
            self.assigned.append(best)
        self.cache = {key: at for key, at in self.cache.items() if at + self.settings.dedupe_ttl > self.now}
        for name, key in list(self.keys.items()):
            in_use = name is None or key.held or any(job.key == name for job in self.jobs)
            is_paused = max(key.paused_until, key.refused_until) > self.now
            if not in_use and not is_paused and key.tokens in (None, key.burst):
                del self.keys[name]

    def end_wait(self, wait):
        self.waits.remove(wait)
        for job in self.jobs:
            if job.borrows_from is wait:
                job.borrows_from = None

    def stuck(self):
        """The waits that can never end."""
        awaited = {wait.waiter: wait.person.job for wait in self.waits if wait.waiter}
        free = {None}
        for _ in self.jobs:
            for job in self.jobs:
                if job in awaited:
                    can_end = awaited[job] in free
                else:
                    blockers = sum(each not in free for each in self.in_cap(job.key))
                    can_end = job.has_slot or blockers < self.cap(job.key)
                if can_end:
                    free.add(job)
        return [wait for wait in self.waits if wait.waiter not in free]
