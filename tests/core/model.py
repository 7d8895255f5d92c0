"""The rules of scheduling, written naively: lists that are scanned, and permits that are counted."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field

from priosched import Limit, Requeue, RetryAfter


def path(name):
    """A key, and the keys that it is inside."""
    if not isinstance(name, tuple):
        return [name]
    return [name[:length] for length in range(len(name), 1, -1)] + [name[0]]


def most(limit):
    return math.ceil(max(limit.rate, limit.burst))


@dataclass(eq=False)
class Rate:
    limit: Limit
    since: float
    permits: float | None = None  # None until one is spent
    log: list = field(default_factory=list)  # the time and the amount of all spending in the window

    def allows(self, amount, reserved, priority):
        if priority <= 0 and self.limit.reserve:  # one that costs too much for that needs everything free
            amount = max(amount, min(amount + self.limit.reserve, most(self.limit)))
        permits = self.limit.burst if self.permits is None else self.permits
        fits = sum(spent for _, spent in self.log) + reserved + amount <= most(self.limit)
        return fits and permits - reserved >= min(amount, self.limit.burst)

    def spend(self, amount, now):
        if amount:
            self.permits = (self.limit.burst if self.permits is None else self.permits) - amount
            self.log.append([now, amount])

    def refund(self, amount, at, now):
        if self.since <= at > now - self.limit.per and self.permits is not None:
            self.permits = min(self.limit.burst, self.permits + amount)
            for entry in [entry for entry in self.log if entry[0] >= at]:
                part = min(amount, entry[1])
                entry[1], amount = entry[1] - part, amount - part


@dataclass(eq=False)
class Key:
    rates: list = field(default_factory=list)
    held: bool = False
    paused_until: float = -1
    throttled_until: float = -1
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
    cost: dict
    is_queued: bool = False  # it waits, and is due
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


ROOT, OWN = "the root", "its own tasks"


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
        self.firsts = {}  # what `first_in_line` has worked out for the present choice
        self.lines = defaultdict(list)  # for each key and priority: its inner keys and OWN, in turn

    def limits(self, name):
        return self.settings.limits.get(name, self.settings.default_limit)

    def limiting(self, name):
        """The keys whose limits apply to the tasks of this one."""
        covers_all = not self.settings.default_limit
        return [each for each in path(name) if each == name or covers_all or each in self.settings.limits]

    def fits(self, job):
        limits = [limit for name in self.limiting(job.key) for limit in self.limits(name) if limit.rate]
        return all(job.cost.get(limit.unit, math.inf) <= most(limit) for limit in limits)

    def key(self, name):
        for each in reversed(path(name)):
            if each not in self.keys:
                self.keys[each] = Key([Rate(limit, -1) for limit in self.limits(each) if limit.rate])
        return self.keys[name]

    def follow_limit(self, name):
        key = self.keys[name]
        wanted, old, found = [limit for limit in self.limits(name) if limit.rate], list(key.rates), {}
        for fields in (("unit", "per"), ("unit",)):
            for n, limit in enumerate(wanted):
                for rate in list(old):
                    if n not in found and all(
                        getattr(rate.limit, each) == getattr(limit, each) for each in fields
                    ):
                        found[n] = old.pop(old.index(rate))
        for n, limit in enumerate(wanted):
            rate = found.setdefault(n, Rate(limit, self.now))
            if rate not in key.rates:
                rate.since = self.now
            elif rate.permits is None and self.reserving(name):
                rate.permits = rate.limit.burst
            rate.limit = limit
            if rate.permits is not None:
                rate.permits = min(rate.permits, limit.burst)
        key.rates = [found[n] for n in range(len(wanted))]

    def running(self):
        return [job for job in self.jobs if job.has_slot and not job.evicted]

    def in_cap(self, name):
        return [job for job in self.running() if name in self.limiting(job.key)]

    def reserving(self, name):
        return [job for job in self.assigned if name in self.limiting(job.key)]

    def waiting(self):
        return [job for job in self.jobs if not job.has_slot]

    def slots_in_use(self):
        own = [job for job in self.jobs if job.has_slot and not (job.borrows_from or job.evicted)]
        return len(own) + self.in_callbacks

    def pending(self):
        from_callbacks = [job for job in self.jobs if job.borrows_from and not job.borrows_from.waiter]
        return self.slots_in_use() - self.in_callbacks + len(from_callbacks)

    def cap(self, name, job):
        caps = [
            limit.concurrency - limit.reserve * (job.priority <= 0)
            for limit in self.limits(name)
            if limit.concurrency
        ]
        return min(caps, default=math.inf)

    def allows(self, name, job):
        """Whether one key's limits allow a job now."""
        for rate in self.keys[name].rates:
            reserved = sum(other.cost.get(rate.limit.unit, 0) for other in self.reserving(name))
            if not rate.allows(job.cost[rate.limit.unit], reserved, job.priority):
                return False
        return len(self.in_cap(name)) < self.cap(name, job)

    def is_paused(self, key):
        return key.held or max(key.paused_until, key.throttled_until) > self.now

    def order(self, job):
        """This sorts the most urgent job first."""
        urgency = job.priority + self.settings.aging * (self.now - job.scheduled_at)
        turns = [self.lines[line].index(member) for line, member in self.places(job)] * self.settings.fair
        if job.priority > 0 and self.settings.has_reserves():
            urgency += 10**6 * self.settings.aging
        return -urgency, turns, job.number

    def first_in_line(self, name):
        """The most urgent job that nothing inside this key holds back, among those under its limits."""
        if name not in self.firsts:
            jobs = [job for job in self.jobs if job.is_queued and name in self.limiting(job.key)]
            through = [job for job in jobs if self.passes(job, path(job.key).index(name))]
            self.firsts[name] = min(through, key=self.order, default=None)
        return self.firsts[name]

    def passes(self, job, depth):
        """Whether a job gets through so many of its keys, counted from the innermost."""
        for name in path(job.key)[:depth]:
            if self.is_paused(self.keys[name]):
                return False
            if name in self.limiting(job.key) and not (
                self.allows(name, job) and self.first_in_line(name) is job
            ):
                return False
        return True

    def next_job(self):
        self.firsts = {}
        jobs = sorted((job for job in self.jobs if job.is_queued), key=self.order)
        free = self.settings.concurrency - self.slots_in_use()
        jobs = [job for job in jobs if job.priority > 0 or free - 1 >= self.settings.reserve]
        if self.is_paused(self.everything):
            return None
        return next((job for job in jobs if self.passes(job, 9)), None)

    def may_borrow(self, job):
        """An awaited job need not be first in line, but may not take what the first is waiting for."""
        self.firsts = {}
        if not job.is_queued or any(map(self.is_paused, [self.everything, *map(self.key, path(job.key))])):
            return False
        return all(
            self.allows(name, job) and self.allows(name, self.first_in_line(name) or job)
            for name in self.limiting(job.key)
        )

    def is_outranked(self, job):
        firsts = [self.first_in_line(name) for name in self.limiting(job.key) if self.keys[name].rates]
        return any(first and first.priority > job.priority for first in firsts)

    def places(self, job):
        """Each line that a job stands in, the outermost first, with what stands for it there."""
        names = [ROOT, *reversed(path(job.key)), OWN]
        return [((outer, job.priority), inner) for outer, inner in itertools.pairwise(names)]

    def enqueue(self, job, at_front=False):
        """A job that has no slot joins the lines when it is due."""
        if job.due <= self.now:
            job.is_queued = True
            for line, member in self.places(job):
                others = [each for each in self.lines[line] if each != member]
                if at_front or member not in self.lines[line]:
                    self.lines[line] = [member, *others] if at_front else [*others, member]
        refused_until = max(self.key(name).refused_until for name in path(job.key))
        if refused_until > max(self.now, job.due) or not self.fits(job):
            self.settle(job.people, "error")

    def dequeue(self, job, uses_turn=False):
        if job.is_queued:
            job.is_queued = False
            remaining = [place for other in self.jobs if other.is_queued for place in self.places(other)]
            for line, member in self.places(job):
                if uses_turn or (line, member) not in remaining:
                    self.lines[line].remove(member)
                    self.lines[line] += [member] * ((line, member) in remaining)

    def set_priority(self, job, priority):
        was_queued = job.is_queued
        self.dequeue(job)
        job.priority = priority
        if was_queued:
            self.enqueue(job)

    def settle(self, people, outcome):
        for person in list(people):
            job, person.job, person.outcome = person.job, None, outcome
            job.people.remove(person)
            if not job.people and not job.on_thread:
                self.dequeue(job)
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
                if job.priority > other.priority:
                    self.set_priority(other, job.priority)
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
        if len(job.people) == 1:
            self.enqueue(job)
        self.settle_hopeless([person])

    def take(self):
        job = self.assigned.pop(0)
        job.on_thread, job.started, job.timed_out = True, self.now, False
        for rate in self.rates(job):
            rate.spend(job.cost.get(rate.limit.unit, 0), self.now)
        return job

    def rates(self, job):
        return [rate for name in self.limiting(job.key) for rate in self.key(name).rates]

    def set_cost(self, job, cost):
        """This is for an attempt's first call."""
        for rate in self.rates(job):
            change = cost.get(rate.limit.unit, 0) - job.cost.get(rate.limit.unit, 0)
            rate.spend(change, self.now) if change >= 0 else rate.refund(-change, job.started, self.now)

    def pause_for_service(self, name, seconds):
        key, field = self.key(name), "refused_until" if seconds > 600 else "throttled_until"
        setattr(key, field, max(getattr(key, field), self.now + seconds))
        for job in self.waiting():
            if name in path(job.key) and key.refused_until > max(self.now, job.due):
                self.settle(job.people, "error")
        for job in reversed([job for job in self.assigned if name in path(job.key)]):
            self.vacate(job)
            self.enqueue(job, at_front=True)
        for job in self.waiting():
            if name in path(job.key):
                self.settle_hopeless(
                    [person for person in job.people if person.deadline <= key.throttled_until]
                )

    def settle_hopeless(self, people, was_refused=False):
        """Fail the people whose time would run out during the pause."""
        for person in list(people):
            if person.job and not person.job.has_slot:
                until = max(self.key(name).throttled_until for name in path(person.job.key))
                until = max(until, person.job.due) if was_refused else until
                self.settle([person] * (self.now < until >= person.deadline), "error")

    def finish(self, job, error, backoff):
        paused = (job.key if error.key is None else error.key) if isinstance(error, RetryAfter) else None
        if paused is not None:
            self.pause_for_service(paused, error.seconds)
        self.vacate(job)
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
            job.due = self.now + (0 if paused is not None and paused in path(job.key) else error.seconds)
            if job.retry_afters > 10 or error.seconds > 600:
                self.settle(job.people, "error")
        elif backoff is None:
            self.settle(job.people, "error")
        else:
            job.due = self.now + backoff
        if job.people:
            self.enqueue(job)
            self.settle_hopeless([] if job.timed_out else job.people, isinstance(error, RetryAfter))

    def resolve_timeout(self, job, backoff):
        if backoff is None:
            self.settle(job.people, "error")
        job.due = job.retry_at = self.now + (backoff or 0)
        if job.people and not job.has_slot:
            self.enqueue(job)

    def pass_time(self, seconds):
        """Returns the jobs whose attempts have timed out."""
        self.now += seconds
        for rate in [rate for key in self.keys.values() for rate in key.rates]:
            rate.log = [entry for entry in rate.log if entry[0] + rate.limit.per > self.now]
            if rate.permits is not None:
                rate.permits = min(
                    rate.limit.burst, rate.permits + seconds * rate.limit.rate / rate.limit.per
                )
        for job in sorted(self.waiting(), key=lambda job: (job.due, job.number)):
            if not job.is_queued and job.due <= self.now:
                self.enqueue(job)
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

    def assign(self, job):
        self.dequeue(job, uses_turn=True)
        job.has_slot = True

    def lend(self, outranked_too):
        for wait in reversed(self.waits):
            job = wait.person.job
            at_work = self.slots_in_use() - sum(map(self.offers_a_slot, self.waits))
            has_slot = self.offers_a_slot(wait) and at_work < self.settings.concurrency
            if has_slot and self.may_borrow(job) and (outranked_too or not self.is_outranked(job)):
                self.assign(job)
                job.borrows_from = wait
                self.assigned.insert(0, job)

    def dispatch(self):
        self.lend(outranked_too=False)
        while self.slots_in_use() < self.settings.concurrency and (job := self.next_job()):
            self.assign(job)
            self.assigned.append(job)
        self.lend(outranked_too=True)
        self.cache = {key: at for key, at in self.cache.items() if at + self.settings.dedupe_ttl > self.now}
        for name, key in reversed(list(self.keys.items())):
            has_inner = any(name in path(other)[1:] for other in self.keys)
            in_use = name is None or key.held or has_inner or any(job.key == name for job in self.jobs)
            is_paused = max(key.paused_until, key.throttled_until, key.refused_until) > self.now
            is_spent = any(rate.log or rate.permits not in (None, rate.limit.burst) for rate in key.rates)
            if not (in_use or is_paused or is_spent):
                del self.keys[name]

    def end_wait(self, wait):
        self.waits.remove(wait)
        for job in self.jobs:
            if job.borrows_from is wait:
                job.borrows_from = None

    def stuck(self):
        """The waits that can never end."""
        awaited = {wait.waiter: wait.person.job for wait in self.waits if wait.waiter}
        free, in_cap = {None}, {name: self.in_cap(name) for name in self.keys}

        def can_end(job):
            if job in awaited:
                return awaited[job] in free
            blockers = {name: set(in_cap[name]) - free for name in self.limiting(job.key)}
            return job.has_slot or all(len(jobs) < self.cap(name, job) for name, jobs in blockers.items())

        while more := [job for job in self.jobs if job not in free and can_end(job)]:
            free.update(more)
        return [wait for wait in self.waits if wait.waiter not in free]
