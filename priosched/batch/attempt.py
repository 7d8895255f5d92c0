"""One job as a task: calling the handler, and what its result, its error or its time limit leads to."""

import sys
import threading
import traceback
from _thread import LockType
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from types import CoroutineType
from typing import Any, Protocol

from ..errors import Provisional, Requeue, RetryAfter, well_formed
from ..events import task_name
from ..keys import check_storable
from ..policy import Retry
from ..pool.current import CurrentTask, current_task
from ..rules.final import LatestRequest
from ..rules.retry import ServiceCall, decide
from ..rules.verdict import Verdict
from ..storage.format import decode_key
from . import retrying
from .adding import Additions
from .outcome import Frames, Outcome
from .rows import Row
from .runner import BatchRunner
from .store import Claim
from .values import Job

Handler = Callable[[Job], object]

_GRACE = 1.0  # the seconds in which a job that has passed its time limit must return, if it is to be retried


class Owner(Protocol):
    """What a `HandlerCall` needs of its `HandlerExecutor`."""

    runner: BatchRunner
    handler: Handler

    def note_start(self, claim: Claim) -> None: ...

    def record(self, claim: Claim, outcome: Outcome) -> None: ...

    def outcome_of(self, result: object, added: list[Row]) -> Outcome: ...

    def outcome_of_hanging(self, timed_out: Outcome, still_hangs: Callable[[], bool]) -> Outcome: ...


@dataclass(slots=True)
class _Attempt:
    """What the thread that runs an attempt shares with the one that handles its time limit."""

    thread: int
    # Whichever of the two takes this lock decides the attempt's outcome. It is never released.
    deciding: LockType
    running: LockType  # it is held until the attempt has returned
    coroutine: Any = None  # if the handler has returned one

    def frames(self) -> Frames:
        """Where the attempt is at this moment."""
        frames, awaited = [], self.coroutine
        while (frame := getattr(awaited, "cr_frame", None)) is not None:
            frames.append((frame, frame.f_lineno))
            awaited = awaited.cr_await
        innermost = sys._current_frames().get(self.thread)
        return frames or (list(traceback.walk_stack(innermost))[::-1] if innermost else [])


class HandlerCall(ServiceCall):
    """One claim as a task. It records its own result, so that this is on disk before the slot is free."""

    is_resumable = True

    def __init__(self, owner: Owner, claim: Claim) -> None:
        self._owner = owner
        self._claim = claim
        self._latest_request = LatestRequest()
        self._policy: Retry | None = None  # the one that applies to the latest error
        self._attempt: _Attempt | None = None
        self.earlier_attempts = claim.earlier_attempts

    @property
    def __name__(self) -> str:
        return task_name(self._owner.handler)

    def __call__(self) -> object:
        runner, task = self._owner.runner, current_task()
        assert task is not None
        self._claim.if_given_up = None
        attempt = _Attempt(threading.get_ident(), threading.Lock(), threading.Lock())
        attempt.running.acquire()
        self._attempt = attempt
        if (row := runner.begin(self._claim)) is None:
            attempt.running.release()
            return None
        self._owner.note_start(self._claim)
        self._latest_request.watch()
        additions = Additions(runner.config, row)
        try:
            result = self._owner.handler(row.job())
        except BaseException as error:
            self._end(attempt, task, additions, None, error)
        else:
            if isinstance(result, CoroutineType):
                attempt.coroutine = result
                return self._await(attempt, task, additions, result)
            self._end(attempt, task, additions, result, None)
        return None

    async def _await(
        self,
        attempt: _Attempt,
        task: CurrentTask,
        additions: Additions,
        coroutine: Coroutine[Any, Any, object],
    ) -> None:
        try:
            result = await coroutine
        except BaseException as error:
            self._end(attempt, task, additions, None, error)
        else:
            self._end(attempt, task, additions, result, None)

    def _end(
        self,
        attempt: _Attempt,
        task: CurrentTask,
        additions: Additions,
        result: object,
        error: BaseException | None,
    ) -> None:
        owner, claim, added = self._owner, self._claim, additions.close()
        if not attempt.deciding.acquire(False):
            return attempt.running.release()
        try:
            claim.final_cost = task.cost
            # After a signal, a result may be partial, and an error may be a mere effect of the signal.
            if task.saw_cancel or (error is not None and task.cancelled):
                owner.runner.note_interrupted(claim)
            elif error is None:
                owner.record(claim, owner.outcome_of(result, added))
            else:
                self._on_error(well_formed(error), added)
        finally:
            # Only now, since converting a result may kill the process too.
            owner.runner.store.end_attempt(claim)
            attempt.running.release()

    def _on_error(self, error: BaseException, added: list[Row]) -> None:
        owner = self._owner
        try:
            if isinstance(error, (Requeue, RetryAfter)):
                check_storable(error.key)
        except TypeError as fault:
            return owner.record(self._claim, Outcome.of_error(fault))
        outcome = (
            owner.outcome_of(error.result, added)
            if isinstance(error, Provisional)
            else Outcome.of_error(error)
        )
        self._note_failure(
            error, outcome, retrying.policy_for(error, owner.runner.config.retry, self._latest_request)
        )
        if not owner.runner.store.is_shared:
            raise error

    def _note_failure(self, error: BaseException, outcome: Outcome, policy: Retry | None) -> None:
        """Prepare for what follows. A shared store carries that out, and otherwise the scheduler does."""
        claim, runner = self._claim, self._owner.runner
        claim.if_given_up = outcome
        if runner.store.is_shared:
            verdict, max_pause = self.verdict_on(error, policy), runner.config.patience.max_pause
            claim.decision = decide(
                error, verdict, policy, claim.retry_counts, decode_key(claim.key), max_pause
            )
        else:
            self._policy = policy

    def verdict_on(self, error: BaseException, policy: Retry | None) -> Verdict | None:
        return retrying.verdict_on(error, self._owner.runner.config.retry, policy)

    def retry_policy(self, retry: Retry | None, error: BaseException) -> Retry | None:
        if error.__traceback__ is None:  # nothing has raised it, so it is the scheduler's `TaskTimeout`
            self._policy = None
            self._on_timeout(error)
        return self._policy

    def _on_timeout(self, error: BaseException) -> None:
        """This runs on a thread of its own, and so may wait for the attempt to return."""
        owner, claim, attempt = self._owner, self._claim, self._attempt
        outcome, has_returned = (
            Outcome.of_error(error, attempt.frames() if attempt else None),
            True,
        )
        if attempt is not None:
            is_ours = attempt.deciding.acquire(False)
            if has_returned := attempt.running.acquire(timeout=_GRACE if is_ours else -1):
                attempt.running.release()
        owner.runner.store.end_attempt(claim)
        owner.runner.note_timed_out(claim)
        if claim.outcome is not None:
            return  # it has finished in the same instant
        if has_returned or attempt is None:
            self._note_failure(
                error, outcome, retrying.policy_for(error, owner.runner.config.retry, LatestRequest())
            )
        else:
            self._note_failure(error, owner.outcome_of_hanging(outcome, attempt.running.locked), None)
