"""python -m benchmarks [--rounds N] [--row TEXT] [--chart FILE] [SUITE ...]"""

import argparse
import importlib
import os
import platform
import sys
from pathlib import Path

from . import chart
from .harness import Report

SUITES = (
    "executor",
    "scaling",
    "policies",
    "quotas",
    "urgent",
    "throttling",
    "simulation",
    "transfers",
    "mixed",
    "batches",
    "maps",
    "fetching",
    "cluster",
    "soak",
)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Exits with 1 if a bound is missed."
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; default: all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--row",
        action="append",
        default=[],
        metavar="TEXT",
        help="run only the throttling rows with this in their names; may be repeated",
    )
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the throttling suite as SVG")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()!r}")
    gil = "" if getattr(sys, "_is_gil_enabled", lambda: True)() else " free-threaded"
    print(f"Python {platform.python_version()}{gil}, {platform.machine()}, {os.cpu_count()} cores")
    report = Report(options.rounds, options.row)
    for suite in options.suites or SUITES:
        print(f"\n== {suite}")
        importlib.import_module(f"benchmarks.{suite}").run(report)
        if options.chart and suite == "throttling" and report.outcomes:
            chart.draw(report.outcomes, options.chart)
    sys.exit(report.has_missed_a_bound)


if __name__ == "__main__":
    main()
