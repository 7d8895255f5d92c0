"""Plans for the test server, with which it refuses a call as a real service does."""

from .support import until


def error(status, /, **fields):
    return {"status": status, "json": {"error": fields}}


NO_CREDIT = error(429, message="You exceeded your current quota.", code="insufficient_quota")
TOO_LARGE = error(429, message="Request too large for m on tokens per min.", code="rate_limit_exceeded")
GOOGLE_LIMIT = error(403, code=403, message="Rate Limit Exceeded", errors=[{"reason": "rateLimitExceeded"}])
GEMINI = error(
    429,
    message="You exceeded your current quota, please check your plan and billing details.",
    status="RESOURCE_EXHAUSTED",
    details=[{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "7s"}],
)
SECONDARY_LIMIT = {"status": 403, "json": {"message": "You have exceeded a secondary rate limit."}}


def at_first(count, refusal, afterwards=None):
    """A rule for a server that refuses its first `count` calls."""
    plans = iter([refusal] * count)
    return lambda _: next(plans, afterwards or {})


def skip_waits(clock, sched, future):
    """Advance a stopped clock until the future is done."""

    def step():
        sched.schedule(int, delay=0.001)  # this wakes the timer, which sleeps in real seconds
        clock.advance(5)
        return future.done()

    until(step)
