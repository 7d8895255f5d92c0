"""Which of a job's errors are retried, and what they say about its service."""

import time

from ..errors import Provisional, Requeue, RetryAfter
from ..policy import Retry
from ..rules.error_log import log_error
from ..rules.final import LatestRequest, is_final_failure
from ..rules.retry import has_listed_status, is_worth_retrying
from ..rules.verdict import Kind, Verdict, judge_error, without_effect


def policy_for(error: BaseException, retry: Retry, latest_request: LatestRequest) -> Retry | None:
    """The batch's `retry` if it applies to this error, and otherwise None."""
    try:
        if isinstance(error, Requeue):
            return None
        if retry.on is None:
            return retry if _is_retried_by_default(error, retry, latest_request) else None
        return (
            retry
            if isinstance(error, RetryAfter) or has_listed_status(error, retry) or retry.selects(error)
            else None
        )
    except BaseException as fault:
        log_error("a retry predicate raised", fault)
        return None


def _is_retried_by_default(error: BaseException, retry: Retry, latest_request: LatestRequest) -> bool:
    if isinstance(error, (RetryAfter, Provisional)):  # the handler itself asks for another attempt
        return not is_final_failure(error)
    return not latest_request.has_failed() and is_worth_retrying(error, retry)


def verdict_on(error: BaseException, retry: Retry, policy: Retry | None) -> Verdict | None:
    """A request that its own scheduler has given up is not retried, but still shows that a host is down."""
    verdict = judge_error(error, retry.statuses, time.time())
    is_down = verdict is not None and verdict.kind is Kind.UNAVAILABLE and retry.on is None
    has_effect = (isinstance(error, RetryAfter) and policy) or (retry.retries and (policy or is_down))
    return verdict if has_effect else without_effect(verdict)
