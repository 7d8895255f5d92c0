"""Recovery from a transition that was cut short.

Ctrl-C can land between any two steps of a call on the main thread. A transition puts a task in its
new place before it takes it from the old one, so no task is lost, and all else can be derived again.
"""

from .machine import Machine
from .task import ABANDONED, GONE, OPEN, RUNNING, Task


def repair(core: Machine, now: float) -> None:
    """Rebuild every heap, table and count. A task that was being added stays if it reached a heap."""
    line, lanes = core.line, core.line.all_lanes()
    heaps = [line.wakeups, *(lane.queue for lane in lanes)]
    tasks = dict.fromkeys(
        node for heap in heaps for node in heap.nodes(blank_too=True) if isinstance(node, Task)
    )
    tasks.update(core.running)
    for heap in (*heaps, line.ready):
        heap.replace([])
    core.deadlines.replace([e for e in core.deadlines.entries if isinstance(e[2].subject, Task)])
    for table in (core.ids, core.shared, core.running, core.starting, line.held_lanes):
        table.clear()
    core.size = core.pending = core.abandoned = 0
    core.scheduled = sum(core.outcomes)
    line.entry = core.cache.entry = None
    for lane in lanes:
        lane.size = lane.running = lane.unbegun = 0
        lane.entry = lane.listed_in = None
    for loan in core.loans.values():
        if loan.borrower is not None and loan.borrower.state < RUNNING:
            loan.borrower = None

    waiting = [task for task in tasks if _recount(core, task, now)]
    for task in waiting:
        line.put(task, now)
    line.apply_limits(None, now)
    line.review_pause(line, now)
    for lane in line.all_lanes():
        line.review_pause(lane, now)
    core.cache.trim(now)


def _recount(core: Machine, task: Task, now: float) -> bool:
    """Enter a task and its callers in the tables again, and say whether it waits."""
    extra = task.more()
    callers = []
    for caller in task.callers():
        if caller._status == OPEN:
            callers.append(caller)
            caller._task = task
            core.scheduled += 1
            core.enrol(caller)
        else:
            caller._task = None
            if caller._watched:
                core.later().settled.append(caller)
    task.caller = callers[0] if callers and extra.callers is None else None
    if extra.callers is not None:
        extra.callers = dict.fromkeys(callers)
        if callers:
            core.shared[extra.dedupe_key] = task

    if task.state >= RUNNING:
        core.running[task] = None
        core.pending += extra.loan is None
        task.lane.running += 1
        if not callers:
            task.state = ABANDONED
            core.abandoned += 1
            core.disarm(extra.alarm)
            core.signal(task, now)
        return False
    task.state, task.entry, extra.loan = GONE, None, None
    if callers:
        core.size += 1
        task.lane.size += 1
    return bool(callers)
