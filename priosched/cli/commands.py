"""The command and its subcommands."""

import click

from .demo import demo
from .fetch import fetch
from .reset import reset
from .status import status
from .worker import worker


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="priosched")
def priosched() -> None:
    """A priority scheduler for blocking Python code."""


for command in (demo, fetch, reset, status, worker):
    priosched.add_command(command)
