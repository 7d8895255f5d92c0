import re
import subprocess
import sys

from ..support import ROOT, Child


def test_the_demo_shows_urgent_requests_waiting_less_and_a_whole_backlog_delivered():
    shown = subprocess.run(
        [sys.executable, "-m", "priosched", "demo"], cwd=ROOT, capture_output=True, check=True
    )

    def our_wait(kind):
        row = next(line for line in shown.stdout.decode().splitlines() if kind in line)
        _fifo, ours = map(float, re.findall(r"([\d.]+) s", row))
        return ours

    # They were queued last. Both waits are from the same run, so a stall of the machine adds to both.
    assert our_wait("urgent") < our_wait("background")
    assert re.search(r"of 120 throttled .* 120 in [\d.]+ s +.$", shown.stdout.decode(), re.M)


def test_without_the_extra_the_command_says_what_to_install():
    child = Child("sys.modules['rich'] = None; from priosched.cli import main; main()")
    child.finish()
    assert child.returncode == 1 and '".[cli]"' in child.errors and "Traceback" not in child.errors
