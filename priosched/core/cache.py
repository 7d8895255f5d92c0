"""The results that `dedupe_ttl` keeps."""

from collections import OrderedDict
from collections.abc import Callable, Hashable

from ..policy import Settings
from .heap import Heap, Node

CAPACITY = 1024


class Cache(Node):
    def __init__(self, settings: Settings, wakeups: Heap, release: Callable[[object], None]) -> None:
        self.settings = settings
        self.wakeups = wakeups
        self.release = release
        self.results: OrderedDict[Hashable, tuple[float, object]] = OrderedDict()  # oldest first
        self.entry = None  # in `wakeups` for when the oldest expires

    def add(self, key: Hashable, result: object, now: float) -> None:
        self.results[key] = (now, result)
        self.trim(now)

    def holds(self, key: Hashable, now: float) -> bool:
        if self.entry is not None and self.entry[0] <= now:
            self.trim(now)
        return key in self.results

    def trim(self, now: float) -> None:
        """Drop what is too old or too many."""
        if self.entry is not None:
            self.wakeups.remove(self)
        while self.results:
            expiry = next(iter(self.results.values()))[0] + self.settings.dedupe_ttl
            if expiry > now and len(self.results) <= CAPACITY:
                self.wakeups.push(expiry, 0, self)
                return
            self.release(self.results.popitem(last=False))
        self.results.clear()
