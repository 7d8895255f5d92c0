"""`priosched worker`: runs the jobs of a batch that is stored in PostgreSQL."""

import os
import pkgutil
import signal
import sys
import threading

import click

from ..batch import run_worker
from ..errors import StoreError


@click.command()
@click.argument("handler", metavar="PACKAGE.MODULE:HANDLER")
@click.option(
    "--store", required=True, envvar="PRIOSCHED_STORE", show_envvar=True, help="A postgresql:// URL."
)
@click.option("--name", required=True, help="The batch's name.")
@click.option(
    "-j", "--jobs", type=click.IntRange(1), help="Jobs at once.  [default: the batch's concurrency]"
)
def worker(handler: str, store: str, name: str, jobs: int | None) -> None:
    """Work on a batch, now or once it exists. SIGTERM finishes the running jobs, and exits."""
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    sys.path.insert(0, os.getcwd())
    try:
        function = pkgutil.resolve_name(handler)
    except (ImportError, AttributeError, ValueError) as error:
        raise click.UsageError(f"the handler could not be loaded: {error}") from None
    try:
        run_worker(function, store=store, name=name, concurrency=jobs, stop=stop)
    except (TypeError, ValueError) as error:
        raise click.UsageError(str(error)) from None
    except StoreError as error:
        raise click.ClickException(str(error)) from None
    except KeyboardInterrupt:
        sys.exit(130)
