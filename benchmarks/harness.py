"""Taking ours and the peer's in turns, and printing the ratio."""

import gc
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

Measure = Callable[[], float]
# For each service of the `throttling` suite, each client and each figure: its value in every round.
Outcomes = dict[str, dict[str, dict[str, list[float]]]]


@dataclass
class Report:
    rounds: int
    rows: list[str] = field(default_factory=list)  # parts of the names of the `throttling` rows to run
    has_missed_a_bound: bool = False
    outcomes: Outcomes = field(default_factory=dict)

    def compare(
        self,
        work: str,
        unit: str,
        ours: Measure,
        peers: dict[str, Measure],
        *,
        at_least: float | None = None,
        at_most: float | None = None,
    ) -> None:
        """Each round measures every side once. A bound is for the ratio to the first peer."""
        sides = [("", ours), *peers.items()]
        taken: dict[str, list[float]] = {name: [] for name, _ in sides}
        for turn in range(self.rounds):
            for name, measure in sides[:: -1 if turn % 2 else 1]:
                gc.collect()
                taken[name].append(measure())
        for peer in peers:
            self.add(work, unit, taken[""], peer, taken[peer], at_least=at_least, at_most=at_most)
            at_least = at_most = None

    def add(
        self,
        work: str,
        unit: str,
        ours: list[float],
        peer: str,
        theirs: list[float],
        *,
        at_least: float | None = None,
        at_most: float | None = None,
    ) -> None:
        ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
        ratio = statistics.median(ratios)
        met = (at_least is None or ratio >= at_least) and (at_most is None or ratio <= at_most)
        bounds = [f"{sign} {bound:.3g}" for sign, bound in ((">=", at_least), ("<=", at_most)) if bound]
        self.has_missed_a_bound |= not met
        print(
            f"{work}: {ratio:.3g}x {peer} ({min(ratios):.3g} to {max(ratios):.3g});",
            f"{_figure(ours)} against {_figure(theirs)} {unit}",
            f"[{', '.join(bounds)}: {'ok' if met else 'MISSED'}]" if bounds else "",
            flush=True,
        )

    def check(self, claim: str, met: bool) -> None:
        self.has_missed_a_bound |= not met
        print(f"{claim} [{'ok' if met else 'MISSED'}]", flush=True)


def _figure(values: list[float]) -> str:
    value = statistics.median(values)
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
