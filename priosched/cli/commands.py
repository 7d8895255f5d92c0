"""The `priosched` command, with the subcommands that read or change a store, or work on its jobs."""

import json
import logging
import math
import os
import pkgutil
import re
import signal
import sys
import threading
import time
from contextlib import nullcontext, suppress
from dataclasses import asdict
from datetime import timedelta

import click
from click import argument, option
from rich.console import Console, Group, OverflowMethod, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from ..batch import batch_status, open_batch, run_worker
from ..errors import StoreError
from ..fetch.folder import store_of
from ..jobs import BatchStatus, JobId
from ..policy import TIER_NAMES
from ..redaction import redact
from .demo import demo
from .fetch import fetch

_MOST_LINES, _MOST_LINES_LIVE = 20, 6  # of running jobs, and of errors, for each batch
_COUNTS = ("done", "failed", "remaining")
_store_argument = argument("store", envvar="PRIOSCHED_STORE")
_name_option = option("--name", required=True, help="The batch's name.")


def _printable(text: str) -> str:
    """Replace each unprintable character, such as a terminal control code, with its backslash escape."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _located(store: str) -> str:
    """Return the store that an argument stands for, which may be the output folder of `fetch`."""
    return store_of(store) if os.path.isfile(store_of(store)) else store


class _Commands(click.Group):
    """Turns the errors that any subcommand may get from a store into messages."""

    def invoke(self, context: click.Context) -> object:
        try:
            return super().invoke(context)
        except (StoreError, ValueError) as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, commands=[demo, fetch], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="priosched")
def priosched() -> None:
    """A priority scheduler for blocking Python code."""


@priosched.command()
@_store_argument
@_name_option
def results(store: str, name: str) -> None:
    """Print a line of JSON, with "id" and "result", for each completed job in STORE, a file or a URL."""
    for id, result in open_batch(_located(store), name).results():
        print(json.dumps({"id": id, "result": result}))


@priosched.command()
@_store_argument
@_name_option
@option("--json", "as_json", is_flag=True, help="Print a line of JSON for each job.")
def failures(store: str, name: str, as_json: bool) -> None:
    """Show each failed job in STORE, a file or a URL, with its traceback."""
    for job in open_batch(_located(store), name).failures():
        if as_json:
            print(json.dumps(asdict(job)))
            continue
        attempts = f" after {job.attempts} attempt{'s' * (job.attempts != 1)}" if job.attempts else ""
        click.echo(_printable(f"{job.id} failed{attempts}: {job.error}"))
        for line in (job.traceback or "").splitlines():
            click.echo(f"    {_printable(line)}")


@priosched.command()
@argument("store")
@argument("ids", metavar="[ID]...", nargs=-1)
@_name_option
@option("--failed", is_flag=True, help="Reset every job that has failed.")
def reset(store: str, ids: tuple[str, ...], name: str, failed: bool) -> None:
    """Forget the outcomes of jobs in STORE, a file or a URL, so that the next call runs them again.

    An ID of digits means the job whose id is that text, or if there is none, that number.
    """
    if not ids and not failed:
        raise click.UsageError("give the ids of the jobs to reset, or --failed")
    batch = open_batch(_located(store), name)
    chosen: dict[JobId, None] = dict.fromkeys(ids)
    if failed:
        chosen |= {job.id: None for job in batch.failures()}
    while True:
        try:
            batch.reset(list(chosen))
            break
        except KeyError as error:
            unknown = error.args[0]
        if not (isinstance(unknown, str) and re.fullmatch(r"-?[0-9]+", unknown)):
            raise click.ClickException(f"the batch has no job {unknown!r}; nothing was reset")
        del chosen[unknown]
        chosen[int(unknown)] = None
    click.echo(f"Reset {len(chosen):,} job{'s' * (len(chosen) != 1)}.")


@priosched.command()
@argument("store")
@_name_option
def delete(store: str, name: str) -> None:
    """Remove a batch from STORE, a file or a URL, with all its jobs and results."""
    open_batch(_located(store), name).delete()
    click.echo(f"Deleted the batch {name!r}.")


def _as_json(batch: BatchStatus) -> dict[str, object]:
    tiers = [
        asdict(tier) | ({} if math.isfinite(tier.priority) else {"priority": str(tier.priority)})
        for tier in batch.tiers
    ]
    totals = {name: sum(getattr(tier, name) for tier in batch.tiers) for name in _COUNTS}
    errors = [{"id": id, "error": error} for id, error in batch.errors.items()]
    running = [asdict(job) for job in batch.running]
    return {"name": batch.name, **totals, "tiers": tiers, "errors": errors, "running": running}


def _lines(texts: list[str], style: str, is_live: bool) -> list[RenderableType]:
    """In a live display there are fewer texts, and each gets one line of the screen."""
    most = _MOST_LINES_LIVE if is_live else _MOST_LINES
    if len(texts) > most:
        texts = [*texts[:most], f"and {len(texts) - most:,} more: --json has them all"]
    overflow: OverflowMethod = "ellipsis" if is_live else "ignore"
    return [Text(_printable(text), style, no_wrap=True, overflow=overflow) for text in texts]


def _render(batches: list[BatchStatus], is_live: bool) -> RenderableType:
    parts: list[RenderableType] = []
    # A live display is cut off at the foot of the screen, so the batches that are running come first.
    for batch in sorted(batches, key=lambda batch: is_live and not batch.running):
        table = Table("tier", *(Column(name, justify="right") for name in _COUNTS))
        for tier in batch.tiers:
            name = TIER_NAMES.get(tier.priority, str(tier.priority))
            table.add_row(name, f"{tier.done:,}", f"{tier.failed:,}", f"{tier.remaining:,}")
        running = [
            f"running for {timedelta(seconds=int(job.seconds))} on {job.worker}: {redact(str(job.id))}"
            for job in batch.running
        ]
        errors = [f"{redact(str(id))}: {text}" for id, text in batch.errors.items()]
        parts += [Text(_printable(batch.name), "bold"), table]
        parts += _lines(running, "", is_live) + _lines(errors, "red", is_live)
    return Group(*parts) if parts else "No batches."


@priosched.command()
@_store_argument
@option("--json", "as_json", is_flag=True, help="Print JSON, with every error.")
@option("--watch", is_flag=True, help="Keep it up to date, until Ctrl-C.")
def status(store: str, as_json: bool, watch: bool) -> None:
    """Show each batch in STORE: a file, a URL or a fetch folder, by default $PRIOSCHED_STORE.

    It never writes.
    """
    console = Console()
    is_live = watch and not as_json and console.is_terminal
    live = Live(console=console, auto_refresh=False)
    with live if is_live else nullcontext(), suppress(KeyboardInterrupt) if watch else nullcontext():
        while True:
            began, batches = time.monotonic(), batch_status(_located(store))
            if as_json:
                click.echo(json.dumps([_as_json(batch) for batch in batches], indent=None if watch else 2))
            elif is_live:
                live.update(_render(batches, is_live), refresh=True)
            else:
                console.print(_render(batches, is_live), crop=False)
            if not watch:
                break
            time.sleep(max(1.0, 4 * (time.monotonic() - began)))  # a large store takes a while to count


@priosched.command()
@argument("handler", metavar="PACKAGE.MODULE:HANDLER")
@option("--store", required=True, envvar="PRIOSCHED_STORE", show_envvar=True, help="A postgresql:// URL.")
@_name_option
@option("-j", "--jobs", type=click.IntRange(1), help="Jobs at once.  [default: the batch's concurrency]")
@option("--any-handler", is_flag=True, help="Join even if the batch's handler has another name.")
def worker(handler: str, store: str, name: str, jobs: int | None, any_handler: bool) -> None:
    """Work on a batch, now or once it exists. SIGTERM finishes the running jobs, and exits."""
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    sys.path.insert(0, os.getcwd())
    try:
        function = pkgutil.resolve_name(handler)
    except (ImportError, AttributeError, ValueError) as error:
        raise click.UsageError(f"the handler could not be loaded: {error}") from None
    # The handler's module may have set up logging already. Then this only lets our own messages through.
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("priosched").setLevel(logging.INFO)
    try:
        run_worker(function, store=store, name=name, concurrency=jobs, stop=stop, any_handler=any_handler)
    except (TypeError, ValueError) as error:
        raise click.UsageError(str(error)) from None
    except KeyboardInterrupt:
        sys.exit(130)
