"""What one refusal does to a key that has had no success for `max_pause`."""

import pytest

from priosched import Retry
from priosched.policy import Settings
from priosched.throttle.controller import Controller
from priosched.throttle.feedback import Reaction, Source
from priosched.throttle.records import NO_HISTORY, Outage
from priosched.throttle.retry import FailedAttempt
from priosched.throttle.verdict import Kind, Verdict


def fails_the_waiting_tasks(is_quota_used_up, is_inner):
    controller = Controller()
    start, controller.outage = controller.start(1, 100), Outage(0)
    controller.outage.out_of_quota.add(2)  # another task
    failed = FailedAttempt(Verdict(Kind.THROTTLED, 2, is_quota_used_up), Retry())
    reaction = Reaction(controller, Settings(1, max_pause=60), 100)
    reaction.on_failure(start, failed, Source(1, is_inner, 0, NO_HISTORY), lambda outage: None)
    return reaction.refused_for is not None


def test_its_own_used_up_quota_fails_the_waiting_tasks():
    assert fails_the_waiting_tasks(is_quota_used_up=True, is_inner=False)


@pytest.mark.parametrize(("is_quota_used_up", "is_inner"), [(False, False), (True, True)])
def test_a_refusal_that_may_be_about_one_task_or_one_inner_key_does_not(is_quota_used_up, is_inner):
    assert not fails_the_waiting_tasks(is_quota_used_up, is_inner)
