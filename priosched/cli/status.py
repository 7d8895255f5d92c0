"""`priosched status`: shows the job counts, the running jobs and the errors of each batch in a store."""

import json
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from datetime import timedelta

import click
from rich.console import Console, Group, OverflowMethod, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from ..batch import BatchStatus, batch_status
from ..priorities import TIER_NAMES
from ..redaction import redact
from .stored import located, store_argument
from .text import printable

_MOST_LINES, _MOST_LINES_LIVE = 20, 6  # of running jobs, and of errors, for each batch


def _as_json(batch: BatchStatus) -> dict[str, object]:
    tiers = [
        asdict(tier) | ({} if math.isfinite(tier.priority) else {"priority": str(tier.priority)})
        for tier in batch.tiers
    ]
    totals = {
        name: sum(getattr(tier, name) for tier in batch.tiers) for name in ("done", "failed", "remaining")
    }
    errors = [{"id": id, "error": error} for id, error in batch.errors.items()]
    return {
        "name": batch.name,
        **totals,
        "tiers": tiers,
        "errors": errors,
        "running": [*map(asdict, batch.running)],
    }


def _lines(texts: list[str], most: int, style: str, is_cut: bool) -> list[RenderableType]:
    """With `is_cut`, each text gets one line of the screen."""
    more = [f"and {len(texts) - most:,} more: --json has them all"] * (len(texts) > most)
    overflow: OverflowMethod = "ellipsis" if is_cut else "ignore"
    return [Text(printable(text), style, no_wrap=True, overflow=overflow) for text in (*texts[:most], *more)]


def _render(batches: list[BatchStatus], is_live: bool) -> RenderableType:
    parts: list[RenderableType] = []
    most = _MOST_LINES_LIVE if is_live else _MOST_LINES
    # A live display is cut off at the foot of the screen, so the batches that are running come first.
    for batch in sorted(batches, key=lambda batch: is_live and not batch.running):
        table = Table("tier", *(Column(name, justify="right") for name in ("done", "failed", "remaining")))
        for tier in batch.tiers:
            name = TIER_NAMES.get(tier.priority, str(tier.priority))
            table.add_row(name, f"{tier.done:,}", f"{tier.failed:,}", f"{tier.remaining:,}")
        running = [
            f"running for {timedelta(seconds=int(job.seconds))} on {job.worker}: {redact(str(job.id))}"
            for job in batch.running
        ]
        errors = [f"{redact(str(id))}: {text}" for id, text in batch.errors.items()]
        parts += [
            Text(printable(batch.name), "bold"),
            table,
            *_lines(running, most, "", is_live),
            *_lines(errors, most, "red", is_live),
        ]
    return Group(*parts) if parts else "No batches."


def _watch(location: str, show: Callable[[list[BatchStatus]], object]) -> None:
    with suppress(KeyboardInterrupt):
        while True:
            began = time.monotonic()
            show(batch_status(location))
            time.sleep(max(1.0, 4 * (time.monotonic() - began)))  # a large store takes a while to count


@click.command()
@store_argument
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every error.")
@click.option("--watch", is_flag=True, help="Keep it up to date, until Ctrl-C.")
def status(store: str, as_json: bool, watch: bool) -> None:
    """Show each batch in STORE: a file, a URL or a fetch folder, by default $PRIOSCHED_STORE.

    It never writes.
    """
    console = Console()

    def show(batches: list[BatchStatus]) -> None:
        if as_json:
            click.echo(json.dumps([_as_json(batch) for batch in batches], indent=None if watch else 2))
        else:
            console.print(_render(batches, is_live=False), crop=False)

    with located(store) as location:
        if not watch:
            show(batch_status(location))
        elif as_json or not console.is_terminal:
            _watch(location, show)
        else:
            with Live(console=console, auto_refresh=False) as live:
                _watch(location, lambda batches: live.update(_render(batches, is_live=True), refresh=True))
