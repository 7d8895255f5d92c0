"""One key's waiting tasks, token bucket, cap and pauses."""

import math
from collections.abc import Hashable

from ..policy import Limit
from .heap import Heap, Node
from .queue import Queue

NEVER = -math.inf
_PROMPT = 0.001  # seconds


class Lane(Node):
    __slots__ = (
        "burst", "cap", "full_at", "held", "interval", "key", "listed_in", "paused_until",
        "picked_at", "queue", "rated", "refused_until", "running", "size", "unbegun",
    )  # fmt: skip

    def __init__(self, key: Hashable, limit: Limit | None) -> None:
        self.key = key
        self.queue = Queue()
        self.size = 0  # queued and sleeping
        self.running = 0
        self.unbegun = 0  # picked, with a token set aside; it is spent only when a thread begins
        self.picked_at = NEVER
        self.listed_in: Heap | None = None
        self.entry = None
        self.held = False  # paused with no end
        self.paused_until = NEVER
        self.refused_until = NEVER  # its tasks fail at once until then
        self.full_at = NEVER  # the whole bucket: it is short of one token for each `interval` until then
        self.rated = False
        self.interval = 1.0
        self.burst = 1
        self.set_limit(limit, 0.0)

    def set_limit(self, limit: Limit | None, now: float) -> None:
        """Change the limit, and keep the tokens as they are."""
        self.cap = limit.concurrency if limit and limit.concurrency else math.inf
        used = self.full_at > NEVER or (self.unbegun and self.rated)
        self.rated = False
        if limit and limit.rate:
            missing = max(0.0, limit.burst - self.tokens(now))
            self.rated, self.interval, self.burst = True, limit.per / limit.rate, limit.burst
            if used:
                self.full_at = now + missing * self.interval

    def tokens(self, now: float) -> float:
        return max(0.0, self.burst - max(0.0, self.full_at - now) / self.interval)

    def spend(self, now: float) -> None:
        """As of the pick if a thread came promptly, or waking it would come off the rate."""
        self.full_at = max(self.full_at, self.picked_at, now - _PROMPT) + self.interval

    def opens_at(self) -> float:
        """When a task may next start; infinity if the clock alone will not bring that."""
        if self.held or self.running >= self.cap:
            return math.inf
        if not self.rated:
            return self.paused_until
        spare = self.burst - 1 - self.unbegun
        return math.inf if spare < 0 else max(self.paused_until, self.full_at - spare * self.interval)

    def forgettable_at(self) -> float:
        """When a new lane would do just as this one does."""
        if self.held or self.size or self.running:
            return math.inf
        return max(self.full_at, self.paused_until, self.refused_until)
