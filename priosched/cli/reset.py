"""`priosched reset`: forgets the outcomes of jobs, so that they run again."""

import re

import click

from ..batch import batch_status, open_batch
from ..batch.values import JobId
from ..errors import StoreError


@click.command()
@click.argument("store")
@click.argument("ids", metavar="[ID]...", nargs=-1)
@click.option("--name", required=True, help="The batch's name.")
@click.option("--failed", is_flag=True, help="Reset every job that has failed.")
def reset(store: str, ids: tuple[str, ...], name: str, failed: bool) -> None:
    """Forget the outcomes of jobs in STORE, a file or a URL, so that the next call runs them again.

    An ID of digits means the job whose id is that text, or if there is none, that number.
    """
    if not ids and not failed:
        raise click.UsageError("give the ids of the jobs to reset, or --failed")
    try:
        batch = open_batch(store, name)
        chosen: dict[JobId, None] = dict.fromkeys(ids)
        if failed:
            chosen |= {id: None for each in batch_status(store) if each.name == name for id in each.errors}
        while True:
            try:
                batch.reset(chosen)
                break
            except KeyError as error:
                (unknown,) = error.args
                if not (isinstance(unknown, str) and re.fullmatch(r"-?[0-9]+", unknown)):
                    raise click.ClickException(
                        f"the batch has no job {unknown!r}; nothing was reset"
                    ) from None
                del chosen[unknown]
                chosen[int(unknown)] = None
    except (StoreError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"Reset {len(chosen):,} job{'s' * (len(chosen) != 1)}.")
