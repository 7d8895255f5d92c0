"""Simulated services whose limits the scheduler is not told: the real core, on a virtual clock."""

from collections.abc import Callable

from tests.simulation import Simulation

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
