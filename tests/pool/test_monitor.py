"""Signal handlers and finalizers that break into a transaction, at each point where they can."""

import pytest

from ..support import ROOT, Child

SCENARIOS = [
    "schedule_from_a_handler",
    "refused_schedule_from_a_handler",
    "ctrl_c_twice",
    "ctrl_c_in_callbacks",
    "ctrl_c_while_admitting",
    "ctrl_c_around_a_slot",
    "shutdown_inside_wait",
    "finalizer_on_a_worker_that_goes_to_sleep",
]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_scheduler_survives(scenario):
    child = Child(
        "import runpy; runpy.run_module('tests.pool.interruptions', run_name='__main__')", scenario, cwd=ROOT
    )
    assert (child.finish(), child.errors) == (["ok"], "")
