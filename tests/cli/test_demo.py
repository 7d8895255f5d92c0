import re
import subprocess
import sys

from ..support import ROOT, Child


def test_the_demo_shows_urgent_requests_waiting_less():
    shown = subprocess.run(
        [sys.executable, "-m", "priosched", "demo"], cwd=ROOT, capture_output=True, check=True
    )
    row = next(line for line in shown.stdout.decode().splitlines() if "urgent" in line)
    fifo, ours = map(float, re.findall(r"([\d.]+) s", row))
    assert ours < fifo


def test_without_the_extra_the_command_says_what_to_install():
    child = Child("sys.modules['rich'] = None; from priosched.cli import main; main()")
    child.finish()
    assert child.returncode == 1 and '".[cli]"' in child.errors and "Traceback" not in child.errors
