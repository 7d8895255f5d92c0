"""Jobs that are calls of the user's handler: running one attempt, and what its result or error leads to."""

import logging
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from types import CoroutineType
from typing import Any

from ..errors import Provisional, Requeue, RetryAfter, well_formed
from ..events import task_name
from ..keys import check_storable
from ..policy import Retry
from ..pool.current import CurrentTask, current_task
from ..rules.final import LatestRequest, is_final_failure
from ..rules.http_errors import answer_in
from ..rules.retry import ServiceCall, decide, has_listed_status
from ..rules.verdict import Kind, Verdict, judge, judge_error, without_effect
from ..storage.format import DONE, UNSTORABLE, decode, decode_key, encode
from .conversion import encode_result
from .rows import error_text
from .runner import BatchRunner
from .store import Claim, Outcome
from .values import Job

Handler = Callable[[Job], object]

_RETRIED_CLIENT_ERRORS = (408, 409, 425)

logger = logging.getLogger("priosched")


class HandlerExecutor:
    """The `JobExecutor` of `run_batch` and `run_worker`."""

    def __init__(self, runner: BatchRunner, handler: Handler, reset_command: str) -> None:
        self.runner = runner
        self.handler = handler
        self._reset_command = reset_command
        self.started = 0  # how many different jobs have started in this process
        self._counting = threading.Lock()
        # The numbers of the jobs that have started here and may run again.
        self._counted_as_started: set[int] = set()

    def schedule(self, claim: Claim) -> Future[Any]:
        call = _HandlerCall(self, claim)
        key, cost = decode_key(claim.key), decode(claim.row.cost)
        return self.runner.sched.schedule(call, -claim.row.rank, id=claim.id, key=key, cost=cost)

    def finish(self, claim: Claim, future: Future[Any]) -> None:
        """An attempt records its own result. Whether a failure is the job's last is known only here."""
        error = future.exception()
        if claim.outcome is not None or (self.runner.store.is_shared and claim.was_started):
            return
        if isinstance(error, RuntimeError) and not claim.was_started:
            # No worker thread could be started, which is not the job's failure and stops the batch.
            raise error
        if outcome := claim.if_given_up if error is None else Outcome.of_error(error):
            self.record(claim, outcome)

    def note_start(self, claim: Claim) -> None:
        if claim.number not in self._counted_as_started:
            self._counted_as_started.add(claim.number)
            with self._counting:
                self.started += 1

    def record(self, claim: Claim, outcome: Outcome) -> None:
        self._counted_as_started.discard(claim.number)
        self.runner.record(claim, outcome)

    def outcome_of(self, result: object) -> Outcome:
        try:
            return Outcome(DONE, encode_result(result))
        except Exception as error:  # which may also come from the user's own `model_dump`
            advice = f"Its work was done, so it runs again only after: {self._reset_command}"
            return Outcome(UNSTORABLE, encode(f"its result is not JSON ({error_text(error)}). {advice}"))


class _HandlerCall(ServiceCall):
    """One claim as a task. It records its own result, so that this is on disk before the slot is free."""

    is_resumable = True

    def __init__(self, executor: HandlerExecutor, claim: Claim) -> None:
        self._executor = executor
        self._claim = claim
        self._latest_request = LatestRequest()
        self._policy: Retry | None = None  # the one that applies to the latest error
        self.earlier_attempts = claim.earlier_attempts

    @property
    def __name__(self) -> str:
        return task_name(self._executor.handler)

    def __call__(self) -> object:
        self._claim.if_given_up = None
        row, task = self._executor.runner.begin(self._claim), current_task()
        assert task is not None
        if row is None:
            return None
        self._executor.note_start(self._claim)
        self._latest_request.watch()
        try:
            result = self._executor.handler(row.job())
        except BaseException as error:
            self._finish_attempt(task, None, error)
        else:
            if isinstance(result, CoroutineType):
                return self._await(task, result)
            self._finish_attempt(task, result, None)
        return None

    async def _await(self, task: CurrentTask, coroutine: Coroutine[Any, Any, object]) -> None:
        try:
            result = await coroutine
        except BaseException as error:
            self._finish_attempt(task, None, error)
        else:
            self._finish_attempt(task, result, None)

    def _finish_attempt(self, task: CurrentTask, result: object, error: BaseException | None) -> None:
        self._claim.final_cost = task.cost
        # After the signal to stop, a result may be partial, and an error may be a mere effect of the signal.
        if task.saw_cancel or (error is not None and task.cancelled):
            self._executor.runner.note_interrupted(self._claim)
        elif error is None:
            self._executor.record(self._claim, self._executor.outcome_of(result))
        else:
            self._handle_error(task, well_formed(error))

    def _handle_error(self, task: CurrentTask, error: BaseException) -> None:
        executor, claim = self._executor, self._claim
        try:
            if isinstance(error, (Requeue, RetryAfter)):
                check_storable(error.key)
        except TypeError as fault:
            return executor.record(claim, Outcome.of_error(fault))
        self._policy = None if isinstance(error, Requeue) else self._policy_for(error)
        claim.if_given_up = (
            executor.outcome_of(error.result) if isinstance(error, Provisional) else Outcome.of_error(error)
        )
        if not executor.runner.store.is_shared:
            raise error  # the scheduler decides what follows
        verdict, max_pause = self.verdict_on(error, self._policy), executor.runner.config.patience.max_pause
        claim.decision = decide(error, verdict, self._policy, claim.retry_counts, task.key, max_pause)

    def verdict_on(self, error: BaseException, policy: Retry | None) -> Verdict | None:
        """A request that its own scheduler has given up is not retried, but still shows that a host is down."""
        retry = self._executor.runner.config.retry
        verdict = judge_error(error, retry.statuses, time.time())
        is_down = verdict is not None and verdict.kind is Kind.UNAVAILABLE and retry.on is None
        has_effect = (isinstance(error, RetryAfter) and policy) or (retry.retries and (policy or is_down))
        return verdict if has_effect else without_effect(verdict)

    def retry_policy(self, retry: Retry | None, error: BaseException) -> Retry | None:
        return self._policy

    def _policy_for(self, error: BaseException) -> Retry | None:
        policy = self._executor.runner.config.retry
        try:
            if policy.on is None:
                return policy if self._is_retried_by_default(error) else None
            return (
                policy
                if isinstance(error, RetryAfter) or has_listed_status(error, policy) or policy.selects(error)
                else None
            )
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
            statuses = self._executor.runner.config.retry.statuses
            return answer.status in _RETRIED_CLIENT_ERRORS or judge(answer, statuses, time.time()) is not None
        return isinstance(error, Exception)
