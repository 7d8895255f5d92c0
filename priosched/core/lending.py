"""Tasks that wait for other tasks, and whether such a wait can end."""

from collections import Counter

from .task import QUEUED, Caller, Task


class Loan:
    """A running task's slot, on offer to the task that it waits for."""

    def __init__(self, lender: Task, caller: Caller) -> None:
        self.lender = lender
        self.caller = caller
        self.borrower: Task | None = None
        self.doomed = False

    def is_timed(self, task: Task) -> bool:
        terms, extra = self.caller._terms, task.extra
        return bool((terms and terms.timeout) or (extra and extra.attempt_timeout))

    def answered(self) -> bool:
        """Whether the lender's thread has something to do."""
        return self.borrower is not None or self.doomed or self.caller._task is None


def doom_deadlocks(loans: dict[Task, Loan]) -> None:
    """Doom the waits that can never end, newest first, until the others can.

    A lender is stuck if its task is a stuck lender, or waits in a lane that stuck lenders fill.
    """
    stuck = {lender: loan for lender, loan in reversed(loans.items()) if not loan.doomed}
    filling = Counter(lender.lane for lender in stuck)

    def is_free(task: Task | None) -> bool:
        if task is None or task.state > QUEUED:
            return task not in stuck
        return filling[task.lane] < task.lane.cap

    while stuck:
        before = len(stuck)
        for lender, loan in list(stuck.items()):
            if is_free(loan.borrower or loan.caller._task):
                filling[stuck.pop(lender).lender.lane] -= 1
        if len(stuck) == before:
            newest = stuck.pop(next(lender for lender, loan in stuck.items() if loan.borrower is None))
            newest.doomed = True
            filling[newest.lender.lane] -= 1
