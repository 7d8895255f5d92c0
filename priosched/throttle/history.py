"""What a task keeps of its failed attempts."""

import math
from typing import NamedTuple


class History(NamedTuple):
    """How a task's earlier attempts have failed."""

    failures: int = 0  # those that have spent a retry
    refusals: int = 0  # those that were throttled
    excused: int = 0  # the others, which a key's load or an outage has explained
    blamed_at: float = math.inf  # when it first failed in a way that may have been its own fault
    is_on_last_retry: bool = False

    @property
    def total(self) -> int:
        return self.failures + self.refusals + self.excused


NO_HISTORY = History()
