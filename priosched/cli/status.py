"""`priosched status`: shows the job counts and the errors of each batch in a store."""

import json
import math
from dataclasses import asdict

import click
from rich.console import Console
from rich.table import Column, Table

from ..batch import BatchStatus, batch_status
from ..batch.values import TIER_NAMES
from ..errors import StoreError
from .text import printable

_MOST_ERRORS = 20


def _as_json(batch: BatchStatus) -> dict[str, object]:
    tiers = [
        asdict(tier) | ({} if math.isfinite(tier.priority) else {"priority": str(tier.priority)})
        for tier in batch.tiers
    ]
    totals = {
        name: sum(getattr(tier, name) for tier in batch.tiers) for name in ("done", "failed", "remaining")
    }
    errors = [{"id": id, "error": error} for id, error in batch.errors.items()]
    return {"name": batch.name, **totals, "tiers": tiers, "errors": errors}


@click.command()
@click.argument("store", envvar="PRIOSCHED_STORE")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every error.")
def status(store: str, as_json: bool) -> None:
    """Show each batch in STORE: a file or a URL, by default $PRIOSCHED_STORE. It never writes."""
    try:
        batches = batch_status(store)
    except (StoreError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    if as_json:
        return click.echo(json.dumps([_as_json(batch) for batch in batches], indent=2))
    console = Console(markup=False, highlight=False, emoji=False)
    if not batches:
        console.print("No batches.")
    for batch in batches:
        table = Table("tier", *(Column(name, justify="right") for name in ("done", "failed", "remaining")))
        for tier in batch.tiers:
            name = TIER_NAMES.get(tier.priority, str(tier.priority))
            table.add_row(name, f"{tier.done:,}", f"{tier.failed:,}", f"{tier.remaining:,}")
        console.print(printable(batch.name), style="bold")
        console.print(table)
        for id, text in list(batch.errors.items())[:_MOST_ERRORS]:
            console.print(printable(f"{id}: {text}"), soft_wrap=True)
        if len(batch.errors) > _MOST_ERRORS:
            console.print(f"and {len(batch.errors) - _MOST_ERRORS:,} more: --json has them all")
