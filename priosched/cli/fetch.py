"""`priosched fetch`: downloads a list of URLs to files."""

import gc
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO

import click
from click import option

from .. import fetch as library
from ..fetch.names import LAYOUTS
from ..http.domains import normalize
from ..jobs import BatchProgress
from ..observe import Progress, trace
from ..policy import MAX_PAUSE, Limit
from ..scheduler import Scheduler
from ..sizes import parse_size

_UNITS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
_LIMIT = re.compile(rf"(.+)=\s*(\d*\.?\d+)(?:\s*/\s*(\d*\.?\d+)?\s*({'|'.join(_UNITS)})s?)?")
_COUNT = click.IntRange(1)
_time_limit_option = partial(option, type=click.FloatRange(0, min_open=True), metavar="SECONDS")
_wait_option = partial(option, type=click.FloatRange(0), metavar="SECONDS")


def _parsed_option(parse: Callable[[Any], object], *names: str, **settings: Any) -> Callable[[Any], Any]:
    """An option whose value, if it has one, goes through `parse`. That raises ValueError to refuse it."""

    def callback(context: click.Context, parameter: click.Parameter, value: object) -> object:
        try:
            return None if value is None else parse(value)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return option(*names, callback=callback, **settings)


_repeated_option = partial(_parsed_option, multiple=True)


def _limits(values: tuple[str, ...]) -> dict[str, list[Limit]]:
    """Parse the `--limit HOST=RATE` options into the limits of each host."""
    limits: dict[str, list[Limit]] = {}
    for value in values:
        match = _LIMIT.fullmatch(value.strip().lower())
        if not match or not float(match[2]) or not float(match[3] or 1):
            raise ValueError("write HOST=RATE, such as api.example.com=10/s or example.com=100/min")
        limit = Limit(rate=float(match[2]), per=float(match[3] or 1) * _UNITS[match[4] or "s"])
        limits.setdefault(str(normalize(match[1])), []).append(limit)
    return {host: _with_bursts(its) for host, its in limits.items()}


def _with_bursts(limits: list[Limit]) -> list[Limit]:
    """The limit with the shortest period spaces the requests evenly. The others only bound their number."""
    shortest = min(limit.per for limit in limits)
    return [
        each if each.per == shortest else replace(each, burst=max(1, int(each.rate or 0))) for each in limits
    ]


def _headers(values: tuple[str, ...]) -> dict[str, str]:
    """Parse "Name: value" options into a mapping from header names to values."""
    if not all(":" in value for value in values):
        raise ValueError('write "Name: value"')
    pairs = [(name.strip(), text.strip()) for name, _, text in (value.partition(":") for value in values)]
    if len({name.lower() for name, _ in pairs}) < len(pairs):
        raise ValueError("one name is given twice: join its values")
    return dict(pairs)


def _headers_for(values: tuple[tuple[str, str], ...]) -> dict[str, dict[str, str]]:
    """Parse the `--header-for` options into the headers for each host."""
    return {host: _headers(tuple(header for other, header in values if other == host)) for host, _ in values}


def _trace_path(path: str) -> str:
    """Refuse a `--trace` path that would overwrite a file other than an earlier trace."""
    if os.path.isfile(path):
        with open(path, "rb") as file:
            if not b'{"traceEvents"'.startswith(file.read(14)):
                raise ValueError("that file exists, and is not a trace")
    return path


@click.command(context_settings={"show_default": True})
@click.argument("source", metavar="LIST", type=click.File("rb"))
@option("-o", "--out", default=".", type=click.Path(file_okay=False), help="The output folder.")
@option("-j", "--jobs", "concurrency", default=16, type=_COUNT, help="Transfers at once.")
@option("--per-host", default=6, type=_COUNT, help="Transfers at once from one host.")
@_repeated_option(
    _limits, "--limit", "limits", metavar="HOST=10/s", help="A host's rate. It may have several."
)
@option("--retries", "retry", default=3, type=click.IntRange(0), help="More attempts.")
@_time_limit_option("--timeout", help="Silence that ends an attempt.  [default: 60]")
@_time_limit_option("--max-time", help="The longest that one attempt may take.")
@option("--layout", default="hash", type=click.Choice(list(LAYOUTS)), help="How rows with no path are named.")
@option("--update", is_flag=True, help="Ask again for finished files, and replace those that have changed.")
@option("--allow-html", is_flag=True, help="Save a web page even under a name such as data.zip.")
@_parsed_option(parse_size, "--max-size", metavar="SIZE", help="Fail a larger file, such as 100MB.")
@option("--url-column", metavar="NAME", help="The column of the list that has the URLs.")
@option("--path-column", metavar="NAME", help="The column of the list that names the files.")
@option("--encoding", metavar="NAME", help="The list's code page, such as cp1251.")
@_wait_option("--max-pause", default=MAX_PAUSE, help="The longest wait for a host that throttles.")
@_wait_option(
    "--max-outage", help="The longest wait for a host that is down. By default, more files wait for longer."
)
@_repeated_option(_headers, "-H", "--header", "headers", help='"Name: value", for every URL.')
@_repeated_option(
    _headers_for,
    "--header-for",
    "headers_for",
    nargs=2,
    metavar='HOST "Name: value"',
    help="A header for one host, or with * for all. A list with several hosts needs it for credentials.",
)
@_parsed_option(
    _trace_path, "--trace", "timeline", type=click.Path(dir_okay=False), help="Write a timeline for Perfetto."
)
def fetch(source: BinaryIO, out: str, timeline: str | None, **options: Any) -> None:
    """Fetch the URLs in LIST (plain text, CSV, TSV, JSON or JSON Lines; - for standard input).

    Run it again to resume. It exits with 0 if every file is there, 1 if not, and 2 for a bad list or option.
    """
    began = time.monotonic()
    gc.set_threshold(20_000)  # by default, Python would go through a long list's rows again and again
    of_list = {name: options.pop(name) for name in ("url_column", "path_column", "encoding")}
    latest, display = BatchProgress(0, 0, 0), None

    def on_progress(progress: BatchProgress) -> None:
        nonlocal latest
        latest = progress
        if display is not None:
            display(progress)

    @contextmanager
    def observe(sched: Scheduler) -> Iterator[None]:
        nonlocal display
        display = Progress(sched)
        display(latest)
        with nullcontext() if timeline is None else trace(sched, timeline), display:
            yield

    try:
        items = library.read_list(source, **of_list)
        result = library.fetch(items, out, on_progress=on_progress, observe=observe, **options)
    except library.ListError as error:
        click.echo(f"Nothing was fetched, as the list cannot be used:\n{error}", err=True)
        sys.exit(2)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    except OSError as error:
        raise click.ClickException(str(error)) from None
    except KeyboardInterrupt:
        click.echo(
            f"Interrupted with {latest.completed:,} of {latest.total:,} files there: run it again to resume"
        )
        sys.exit(130)
    summary = f"{len(result.files):,} of {result.total:,} files in {out}, {result.fetched:,} fetched"
    summary += f" in {time.monotonic() - began:.1f} s"
    if result.report:
        summary += f"; {len(result.errors):,} failed, see {click.format_filename(result.report)}"
    if not result.total:
        click.echo("The list has no URLs.", err=True)
    click.echo(summary)
    sys.exit(1 if result.errors else 0)
