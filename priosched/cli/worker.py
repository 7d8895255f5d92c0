"""`priosched worker`: runs the jobs of a batch that is stored in PostgreSQL."""

import logging
import os
import pkgutil
import signal
import sys
import threading

import click
from click import option

from ..batch import run_worker
from ..errors import StoreError


@click.command()
@click.argument("handler", metavar="PACKAGE.MODULE:HANDLER")
@option("--store", required=True, envvar="PRIOSCHED_STORE", show_envvar=True, help="A postgresql:// URL.")
@option("--name", required=True, help="The batch's name.")
@option("-j", "--jobs", type=click.IntRange(1), help="Jobs at once.  [default: the batch's concurrency]")
@option(
    "--any-handler",
    is_flag=True,
    help="Join even if the batch was submitted with a function of another name.",
)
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
    except StoreError as error:
        raise click.ClickException(str(error)) from None
    except KeyboardInterrupt:
        sys.exit(130)
