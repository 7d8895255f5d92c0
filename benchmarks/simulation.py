"""Simulated services whose limits the scheduler is not told: the real core, on a virtual clock."""

import statistics
from collections.abc import Callable

from tests.services import KINDS, Score, random_case, score
from tests.simulation import Simulation

from .harness import Report

SEEDS = 40  # for each kind of service
Service = Callable[[float, int], tuple[float, BaseException | None]]


def simulate(
    service: Service,
    calls: int,
    workers: int,
    *,
    outstanding: int | None = None,
    clients: int = 1,
    seed: int = 0,
) -> tuple[float, set[int]]:
    """Run calls under one key with a batch's default settings. Returns the seconds and the lost calls.

    `service(now, number)` is called when an attempt arrives. It returns the seconds until the client hears
    back, and the error to raise or None. At most `outstanding` calls are unfinished at a time. Several
    `clients` are separate schedulers, each with `workers` workers and an equal share of the calls.
    """
    run = Simulation(service, workers, clients, seed).add(calls, outstanding=outstanding).run()
    return run.now, run.lost


def summarize(name: str, scores: list[Score]) -> tuple[int, float, float]:
    """Print one line. Returns the calls lost, the geometric mean of the times, and the share within 1.5."""
    lost = sum(each.lost for each in scores)
    mean = statistics.geometric_mean(each.time for each in scores)
    within = statistics.fmean(each.time <= 1.5 for each in scores)
    refused = statistics.fmean(each.refused for each in scores)
    print(
        f"{name}: lost {lost}; {mean:.3f}x the least time; {within:.1%} within 1.5x; refused {refused:.1%}",
        flush=True,
    )
    return lost, mean, within


def run(report: Report) -> None:
    """Score random services of every kind. The sweep is seeded, so one round is enough."""
    every: list[Score] = []
    for kind in KINDS:
        scores = [score(random_case(kind, seed), seed) for seed in range(SEEDS)]
        summarize(kind, scores)
        every += scores
    lost, mean, within = summarize(f"all {len(every)} services", every)
    report.check("  no call is lost", lost == 0)
    report.check("  at least 95% take at most 1.5 times the least time", within >= 0.95)
    report.check("  the geometric mean is at most 1.12 times the least time", mean <= 1.12)
