"""How far a scheduler is on its way to shutting down."""

from enum import Enum, auto


class Phase(Enum):
    """A scheduler goes through these in order, and may skip some."""

    OPEN = auto()
    DRAINING = auto()  # it finishes what it has accepted, and only its own tasks and callbacks may add more
    STOPPING = auto()  # it has cancelled the waiting tasks, and accepts and retries nothing
    FINISHED = auto()  # nothing is left to do, so its threads end


class PausedTaskPolicy(Enum):
    """What becomes of the tasks that wait in a pause with no end."""

    KEEP = auto()  # somebody may still call `resume`
    RUN = auto()  # the program has ended normally, so the pause is lifted
    CANCEL = auto()  # the program has failed


class Lifecycle:
    """One scheduler's phase. It changes only under the lock, and only forwards."""

    def __init__(self) -> None:
        self.phase = Phase.OPEN
        self.paused_tasks = PausedTaskPolicy.KEEP
        self.broken_by: BaseException | None = None  # the error of the `initializer`

    def advance(self, phase: Phase) -> None:
        if phase.value > self.phase.value:
            self.phase = phase

    def set_paused_task_policy(self, paused_tasks: PausedTaskPolicy) -> bool:
        """Say that nobody is going to call `resume`. False if that was known already."""
        if paused_tasks.value <= self.paused_tasks.value:
            return False
        self.paused_tasks = paused_tasks
        return True
