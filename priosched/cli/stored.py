"""The commands that read or change one batch in a store: `results`, `failures`, `reset` and `delete`."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

import click

from ..batch import StoredBatch, open_batch
from ..errors import StoreError
from ..fetch.folder import store_of
from ..jobs import JobId
from .text import printable

store_argument = click.argument("store", envvar="PRIOSCHED_STORE")
_name_option = click.option("--name", required=True, help="The batch's name.")


@contextmanager
def located(store: str) -> Iterator[str]:
    """Give the store that an argument stands for, and turn the store's errors into messages."""
    try:
        yield store_of(store) if os.path.isfile(store_of(store)) else store
    except (StoreError, ValueError) as error:
        raise click.ClickException(str(error)) from None


@contextmanager
def _opened(store: str, name: str) -> Iterator[StoredBatch]:
    with located(store) as location:
        yield open_batch(location, name)


@click.command()
@store_argument
@_name_option
def results(store: str, name: str) -> None:
    """Print a line of JSON, with "id" and "result", for each completed job in STORE, a file or a URL."""
    with _opened(store, name) as batch:
        for id, result in batch.results():
            print(json.dumps({"id": id, "result": result}))


@click.command()
@store_argument
@_name_option
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each job.")
def failures(store: str, name: str, as_json: bool) -> None:
    """Show each failed job in STORE, a file or a URL, with its traceback."""
    with _opened(store, name) as batch:
        for job in batch.failures():
            if as_json:
                print(json.dumps(asdict(job)))
                continue
            attempts = f" after {job.attempts} attempt{'s' * (job.attempts != 1)}" if job.attempts else ""
            click.echo(printable(f"{job.id} failed{attempts}: {job.error}"))
            for line in (job.traceback or "").splitlines():
                click.echo(f"    {printable(line)}")


@click.command()
@click.argument("store")
@click.argument("ids", metavar="[ID]...", nargs=-1)
@_name_option
@click.option("--failed", is_flag=True, help="Reset every job that has failed.")
def reset(store: str, ids: tuple[str, ...], name: str, failed: bool) -> None:
    """Forget the outcomes of jobs in STORE, a file or a URL, so that the next call runs them again.

    An ID of digits means the job whose id is that text, or if there is none, that number.
    """
    if not ids and not failed:
        raise click.UsageError("give the ids of the jobs to reset, or --failed")
    with _opened(store, name) as batch:
        chosen: dict[JobId, None] = dict.fromkeys(ids)
        if failed:
            chosen |= {job.id: None for job in batch.failures()}
        while (unknown := _try_to_reset(batch, list(chosen))) is not None:
            if not (isinstance(unknown, str) and re.fullmatch(r"-?[0-9]+", unknown)):
                raise click.ClickException(f"the batch has no job {unknown!r}; nothing was reset")
            del chosen[unknown]
            chosen[int(unknown)] = None
    click.echo(f"Reset {len(chosen):,} job{'s' * (len(chosen) != 1)}.")


def _try_to_reset(batch: StoredBatch, ids: list[JobId]) -> JobId | None:
    """Returns an id that the batch does not have, if there is one."""
    try:
        batch.reset(ids)
    except KeyError as error:
        unknown: JobId = error.args[0]
        return unknown
    return None


@click.command()
@click.argument("store")
@_name_option
def delete(store: str, name: str) -> None:
    """Remove a batch from STORE, a file or a URL, with all its jobs and results."""
    with _opened(store, name) as batch:
        batch.delete()
    click.echo(f"Deleted the batch {name!r}.")
