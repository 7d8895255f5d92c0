"""Which new tasks are refused, as during a shutdown, and which callers wait for room in a full queue."""

from concurrent.futures.thread import BrokenThreadPool
from enum import IntEnum, auto

from ..core.dispatcher import Dispatcher
from ..core.heap import Heap, HeapItem
from ..core.task import Task
from ..errors import QueueFull, SchedulerClosed
from ..redaction import shown
from . import parking
from .monitor import REENTERED, Monitor
from .slot import Holder
from .thread import acting_thread


class Phase(IntEnum):
    """A scheduler goes through these in order, and may skip some."""

    OPEN = auto()
    DRAINING = auto()  # it finishes what it has accepted, and only its own tasks and callbacks may add more
    STOPPING = auto()  # it has cancelled the waiting tasks, and accepts and retries nothing
    FINISHED = auto()  # nothing is left to do, so its threads end


class PausedTaskPolicy(IntEnum):
    """What becomes of the tasks that wait in a pause with no end. A later member outranks an earlier one."""

    KEEP = auto()  # somebody may still call `resume`
    RUN = auto()  # the program has ended normally, so the pause is lifted
    CANCEL = auto()  # the program has failed


OPEN, KEEP = Phase.OPEN, PausedTaskPolicy.KEEP  # looking a member up on its enum is slow on Python 3.11


class Lifecycle:
    """One scheduler's phase. It changes only under the lock, and only forwards."""

    def __init__(self) -> None:
        self.phase = OPEN
        self.paused_tasks = KEEP
        self.broken_by: BaseException | None = None  # the error of the `initializer`

    def advance(self, phase: Phase) -> None:
        self.phase = max(self.phase, phase)


def broken_pool(cause: BaseException) -> BrokenThreadPool:
    error = BrokenThreadPool("A thread initializer failed, the thread pool is not usable anymore")
    error.__cause__ = cause
    return error


class BlockedProducer(HeapItem):
    """A caller that waits in `schedule` for room."""

    def __init__(self, task: Task) -> None:
        self.task: Task | None = task  # None once it has its answer
        (self.subscriber,) = task.subscribers()
        self.refusal: Exception | None = None
        self.latch = parking.new_latch()


class Admission:
    """Stands between `schedule` and the dispatcher."""

    def __init__(self, monitor: Monitor, lifecycle: Lifecycle, dispatcher: Dispatcher) -> None:
        self._monitor, self._lifecycle, self._dispatcher = monitor, lifecycle, dispatcher
        self._settings = dispatcher.settings
        self.blocked = Heap()  # the most urgent first
        self._arrivals = 0

    def add(self, task: Task, total_timeout: float | None = None) -> None:
        """Add a task, waiting for room if need be, or raise why it is refused. Call this outside the lock."""
        answer = self._monitor.transact(self._try_to_add, task)
        if answer is None:
            return
        if answer is REENTERED:
            self._monitor.transact_or_defer(self._add_deferred, task)
            return
        if isinstance(answer, BlockedProducer):
            answer = self._wait_for_room(answer, total_timeout)
        if answer is not None:
            task.subscriber = None
            raise answer

    def _wait_for_room(self, producer: BlockedProducer, total_timeout: float | None) -> Exception | None:
        try:
            if not parking.wait_on(producer.latch, total_timeout):
                # Add it anyway, so that the dispatcher fails it with `TaskTimeout`.
                self._monitor.transact(self._admit_or_refuse, producer)
        except BaseException:
            self._monitor.transact(self._remove, producer)
            raise
        return producer.refusal

    # The rest is called under the lock.

    def _try_to_add(self, task: Task, now: float) -> Exception | BlockedProducer | None:
        may_be_refused = self._lifecycle.phase is not OPEN or task.options or self._settings.default_limit
        if may_be_refused and (refusal := self._refusal(task, is_blocked=False)):
            return refusal
        if self._settings.max_size is not None and self._is_full() and self._dispatcher.needs_room(task, now):
            if self._settings.on_full == "raise":
                waiting = self._dispatcher.ready.size
                return QueueFull(f"{waiting} tasks wait, and max_size is {self._settings.max_size}")
            # Blocking a worker could leave nobody to make room, and the caller of `slot` is about to wait.
            if acting_thread(self._monitor) is None and not isinstance(task.fn, Holder):
                self._arrivals += 1
                self.blocked.push(-task.priority, self._arrivals, producer := BlockedProducer(task))
                return producer
        self._dispatcher.add(task, now)
        return None

    def _add_deferred(self, task: Task, now: float) -> None:
        """Add a task for a signal handler or finalizer. It has returned, so it cannot wait or be refused."""
        answer = self._try_to_add(task, now)
        if isinstance(answer, BlockedProducer):
            self._admit_or_refuse(answer, now)
        elif answer is not None:
            self._dispatcher.reject(task, answer, now)

    def _is_full(self) -> bool:
        return self._settings.max_size is not None and self._dispatcher.ready.size >= self._settings.max_size

    def _refusal(self, task: Task, is_blocked: bool) -> Exception | None:
        phase, monitor = self._lifecycle.phase, self._monitor
        if self._lifecycle.broken_by is not None:
            return broken_pool(self._lifecycle.broken_by)
        if not (phase is OPEN or (phase is Phase.DRAINING and not is_blocked and acting_thread(monitor))):
            return SchedulerClosed("cannot schedule new futures after shutdown")
        id = task.options and task.options.id
        if id is not None and self._dispatcher.subscriptions.by_id.get(id) is not None:
            return ValueError(f"id {shown(id)} belongs to a task that has not settled")
        return self._dispatcher.objection_to(task)

    def admit_blocked(self, now: float) -> None:
        """Answer the blocked callers, most urgent first, while there is room or the scheduler is closed."""
        while self.blocked.entries and (self._lifecycle.phase is not OPEN or not self._is_full()):
            self._admit_or_refuse(self.blocked.entries[0][2], now)
            self._dispatcher.slots.fill(now)

    def _admit_or_refuse(self, producer: BlockedProducer, now: float) -> None:
        task = producer.task
        # The task has been accepted already if Ctrl-C cut an earlier call of this method short.
        if task is not None and not self._dispatcher.has_accepted(producer.subscriber):
            producer.refusal = self._refusal(task, is_blocked=True)
            if producer.refusal is None:
                self._dispatcher.add(task, now)
        self._remove(producer, now)

    def _remove(self, producer: BlockedProducer, now: float) -> None:
        if producer.task is not None:
            parking.open_latch(producer.latch)
            producer.task = None
            self.blocked.remove(producer)

    def recover(self) -> None:
        self.blocked.rebuild([entry for entry in self.blocked.entries if entry[2].task is not None])
