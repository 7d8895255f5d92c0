"""Tasks that wait for other tasks, and whether such a wait can end."""

from collections.abc import Collection, Mapping

from .lane import Lane
from .task import QUEUED, Caller, Task


class Loan:
    """A running task's slot, on offer to the task that it waits for."""

    def __init__(self, lender: Task, caller: Caller) -> None:
        self.lender = lender
        self.caller = caller
        self.borrower: Task | None = None
        self.doomed = False

    def answered(self) -> bool:
        """Whether the lender's thread has something to do."""
        return self.borrower is not None or self.doomed or self.caller._task is None


def can_end(loan: Loan, loans: Mapping[Task, Loan], running: Collection[Task]) -> bool:
    """Whether anything that the loan waits for, however indirectly, is free to move.

    A lender waits for its task, and a task in a full lane for any of those that fill it.
    """
    seen: set[Task | Lane] = {loan.lender}
    frontier = [loan.caller._task]
    while frontier:
        task = frontier.pop()
        if task is None:
            return True
        if task in seen:
            continue
        seen.add(task)
        if task in loans and not loans[task].doomed:
            frontier.append(loans[task].borrower or loans[task].caller._task)
        elif task.state > QUEUED or task.lane.running < task.lane.cap:
            return True
        elif task.lane not in seen:
            seen.add(task.lane)
            holders = [holder for holder in running if holder.lane is task.lane]
            if sum(holder in loans for holder in holders) < task.lane.cap:
                return True
            frontier += [holder for holder in holders if holder in loans]
    return False
