"""Jobs that are calls of the user's handler: running one attempt, and what its result or error leads to."""

import logging
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from types import CoroutineType
from typing import Any

from ..errors import Provisional, Requeue, RetryAfter, well_formed
from ..events import task_name
from ..policy import Operation, Retry
from ..pool.current import CurrentTask, current_task
from ..rules.final import LatestRequest, is_final_failure
from ..rules.http_errors import answer_in
from ..rules.retry import Action, decide
from .conversion import encode, encode_result
from .rows import DONE, UNSTORABLE, decode_key, error_text
from .runner import BatchRunner
from .store import Claim, Outcome
from .values import Job, check_key

Handler = Callable[[Job], object]

_RETRIED_CLIENT_ERRORS = (408, 409, 425)
_CONCLUDED = object()  # the task's result when the attempt has itself done all that is needed

logger = logging.getLogger("priosched")


class HandlerExecutor:
    """The `JobExecutor` of `run_batch` and `run_worker`."""

    def __init__(self, runner: BatchRunner, handler: Handler, reset_command: str) -> None:
        self.runner = runner
        self.handler = handler
        self._reset_command = reset_command
        self.started = 0  # how many different jobs have started in this process
        self._counting = threading.Lock()
        self._unfinished: set[int] = set()  # the numbers of the jobs that have started here and may run again

    def schedule(self, claim: Claim) -> Future[Any]:
        call = _HandlerCall(self, claim)
        return self.runner.sched.schedule(call, -claim.row.rank, id=claim.id, key=decode_key(claim.key))

    def finish(self, claim: Claim, future: Future[Any]) -> None:
        error = future.exception()
        if isinstance(error, RuntimeError) and not claim.was_started:
            raise error  # the system has no thread for a worker
        if error is not None:
            self.record(claim, Outcome.of_error(error))
        # Its last `Provisional` result.
        elif future.result() is not _CONCLUDED and not self.runner.is_stopped:
            self.record_result(claim, future.result())

    def note_start(self, claim: Claim) -> None:
        if claim.number not in self._unfinished:
            self._unfinished.add(claim.number)
            with self._counting:
                self.started += 1

    def record(self, claim: Claim, outcome: Outcome) -> None:
        self._unfinished.discard(claim.number)
        self.runner.record(claim, outcome)

    def record_result(self, claim: Claim, result: object) -> None:
        try:
            outcome = Outcome(DONE, encode_result(result))
        except Exception as error:  # which may also come from the user's own `model_dump`
            advice = f"Its work was done, so it runs again only after: {self._reset_command}"
            outcome = Outcome(UNSTORABLE, encode(f"its result is not JSON ({error_text(error)}). {advice}"))
        self.record(claim, outcome)


class _HandlerCall(Operation):
    """One claim as a task. A result is recorded inside the task, so that it is on disk before the slot is free."""

    def __init__(self, executor: HandlerExecutor, claim: Claim) -> None:
        self._executor = executor
        self._claim = claim
        self._latest_request = LatestRequest()
        self.earlier_attempts = claim.earlier_attempts

    @property
    def __name__(self) -> str:
        return task_name(self._executor.handler)

    def __call__(self) -> object:
        row, task = self._executor.runner.begin(self._claim), current_task()
        if row is None or task is None:
            return _CONCLUDED
        self._executor.note_start(self._claim)
        self._latest_request.watch()
        try:
            result = self._executor.handler(row.job())
        except BaseException as error:
            return self._conclude(task, None, error)
        return (
            self._await(task, result)
            if isinstance(result, CoroutineType)
            else self._conclude(task, result, None)
        )

    async def _await(self, task: CurrentTask, coroutine: Coroutine[Any, Any, object]) -> object:
        try:
            result = await coroutine
        except BaseException as error:
            return self._conclude(task, None, error)
        return self._conclude(task, result, None)

    def _conclude(self, task: CurrentTask, result: object, error: BaseException | None) -> object:
        # After the signal to stop, a result may be partial, and an error may be a mere effect of the signal.
        if task.saw_cancel or (error is not None and task.cancelled):
            self._executor.runner.note_cut_short(self._claim)
        elif error is None:
            self._executor.record_result(self._claim, result)
        else:
            self._handle_error(well_formed(error))
        return _CONCLUDED

    def _handle_error(self, error: BaseException) -> None:
        executor, claim = self._executor, self._claim
        try:
            if isinstance(error, Requeue):
                check_key(error.key)
        except TypeError as fault:
            return executor.record(claim, Outcome.of_error(fault))
        if not executor.runner.store.is_shared:
            raise error  # the scheduler calls `retry_policy` and `decide`, and makes the retry itself
        policy = None if isinstance(error, Requeue) else self.retry_policy(None, error)
        claim.decision = decide(error, policy, claim.retry_counts, has_key=claim.key != "null")
        if claim.decision.action is not Action.GIVE_UP:
            return
        if isinstance(error, Provisional):
            executor.record_result(claim, error.result)
        else:
            executor.record(claim, Outcome.of_error(error))

    def retry_policy(self, retry: Retry | None, error: BaseException) -> Retry | None:
        policy = self._executor.runner.config.retry
        try:
            if policy.on is None:
                return policy if self._is_retried_by_default(error) else None
            return policy if isinstance(error, RetryAfter) or policy.selects(error) else None
        except BaseException:
            logger.exception("a retry predicate raised")
            return None

    def _is_retried_by_default(self, error: BaseException) -> bool:
        if is_final_failure(error):
            return False
        if isinstance(error, (RetryAfter, Provisional)):  # the handler itself asks for another attempt
            return True
        if self._latest_request.has_failed():
            return False
        answer = answer_in(error)
        if answer is not None and 400 <= answer.status < 500:
            return answer.status in _RETRIED_CLIENT_ERRORS or answer.is_throttling
        return isinstance(error, Exception)
