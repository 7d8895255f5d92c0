"""The command and its subcommands."""

import click

from .demo import demo
from .fetch import fetch
from .stored import delete, failures, reset, results, status
from .worker import worker


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="priosched")
def priosched() -> None:
    """A priority scheduler for blocking Python code."""


for command in (delete, demo, failures, fetch, reset, results, status, worker):
    priosched.add_command(command)
