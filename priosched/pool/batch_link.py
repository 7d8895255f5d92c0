"""What a batch needs of its scheduler, beyond the public methods."""

from collections.abc import Hashable
from functools import partial

from ..core.dispatcher import Dispatcher
from ..core.key_tree import Hold
from ..limits.cost import Demand
from ..throttle.records import Outage
from .admission import OPEN, Lifecycle
from .monitor import Monitor


class BatchLink:
    """With this, a batch reads only the jobs that can start, and tells the keys what its store knows."""

    def __init__(self, monitor: Monitor, lifecycle: Lifecycle, dispatcher: Dispatcher) -> None:
        self._monitor, self._lifecycle, self._dispatcher = monitor, lifecycle, dispatcher

    @property
    def is_closed(self) -> bool:
        """Whether the scheduler has been shut down. The user may do that through `observe`."""
        return self._lifecycle.phase is not OPEN

    def has_idle_slot(self) -> bool:
        """Whether a slot is free, which means that no waiting task may start."""
        return self._monitor.read_locked(self._dispatcher.slots.has_idle_slot)

    def forecast(self, tasks: list[Demand], horizon: float = 0) -> list[Hold | None]:
        """For each task: what would keep it from starting within `horizon` seconds, if anything."""
        return list(self._monitor.transact(partial(self._dispatcher.keys.forecast, tasks), horizon))

    def samples_wanted(self, key: Hashable) -> int:
        """How many of a key's next jobs are to be picked at random."""
        return self._monitor.read_locked(partial(self._dispatcher.keys.samples_wanted, key))

    def outages_to_count(self) -> dict[Outage, Hashable]:
        """The outages that wait to be told how many jobs the store has at stake. Call this regularly."""
        reactions = self._dispatcher.reactions
        return self._monitor.transact(reactions.take_uncounted) if reactions.uncounted else {}

    def pause_for_service(self, key: Hashable, seconds: float, reason: str) -> None:
        """Obey a wait that a service has stated to another process."""
        self._monitor.transact(partial(self._dispatcher.pause_for_service, key, seconds), reason)
