"""`priosched fetch`: downloads a list of URLs to files."""

import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, BinaryIO

import click

from .. import fetch as library
from ..batch import BatchProgress
from ..errors import StoreError
from ..fetch.names import LAYOUTS
from ..http.domains import normalize
from ..observe import Progress, trace
from ..policy import MAX_OUTAGE, MAX_PAUSE, Limit
from ..scheduler import Scheduler
from ..sizes import parse_size

_UNITS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
_LIMIT = re.compile(rf"(.+)=\s*(\d*\.?\d+)(?:\s*/\s*(\d*\.?\d+)?\s*({'|'.join(_UNITS)})s?)?")
_COUNT, _SECONDS = click.IntRange(1), click.FloatRange(0, min_open=True)


def _limits(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> dict[str, list[Limit]]:
    """Parse the `--limit HOST=RATE` options into the limits of each host."""
    limits: dict[str, list[Limit]] = {}
    for value in values:
        match = _LIMIT.fullmatch(value.strip().lower())
        if not match or not float(match[2]) or not float(match[3] or 1):
            raise click.BadParameter("write HOST=RATE, such as api.example.com=10/s or example.com=100/min")
        limit = Limit(rate=float(match[2]), per=float(match[3] or 1) * _UNITS[match[4] or "s"])
        try:
            limits.setdefault(str(normalize(match[1])), []).append(limit)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None
    return {host: _with_bursts(its) for host, its in limits.items()}


def _with_bursts(limits: list[Limit]) -> list[Limit]:
    """The limit with the shortest period spaces the requests evenly. The others only bound their number."""
    shortest = min(limit.per for limit in limits)
    return [
        each if each.per == shortest else replace(each, burst=max(1, int(each.rate or 0))) for each in limits
    ]


def _headers(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    """Parse "Name: value" options into a mapping from header names to values."""
    if not all(":" in value for value in values):
        raise click.BadParameter('write "Name: value"')
    pairs = [(name.strip(), text.strip()) for name, _, text in (value.partition(":") for value in values)]
    if len({name.lower() for name, _ in pairs}) < len(pairs):
        raise click.BadParameter("one name is given twice: join its values")
    return dict(pairs)


def _headers_for(
    context: click.Context, option: click.Parameter, values: tuple[tuple[str, str], ...]
) -> dict[str, dict[str, str]]:
    """Parse the `--header-for` options into the headers for each host."""
    return {
        host: _headers(context, option, tuple(header for other, header in values if other == host))
        for host, _ in values
    }


def _size(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
    try:
        return None if text is None else parse_size(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _check_trace_path(context: click.Context, option: click.Parameter, path: str | None) -> str | None:
    """Refuse a `--trace` path that would overwrite a file other than an earlier trace."""
    if path is not None and os.path.isfile(path):
        with open(path, "rb") as file:
            if not b'{"traceEvents"'.startswith(file.read(14)):
                raise click.BadParameter("that file exists, and is not a trace")
    return path


@click.command()
@click.argument("source", metavar="LIST", type=click.File("rb"))
@click.option("-o", "--out", default=".", type=click.Path(file_okay=False), help="The output folder.")
@click.option(
    "-j", "--jobs", "concurrency", default=16, type=_COUNT, show_default=True, help="Transfers at once."
)
@click.option(
    "--per-host", default=6, type=_COUNT, show_default=True, help="Transfers at once from one host."
)
@click.option(
    "--limit",
    "limits",
    multiple=True,
    callback=_limits,
    metavar="HOST=10/s",
    help="A host's rate. It may have several.",
)
@click.option(
    "--retries", "retry", default=3, type=click.IntRange(0), show_default=True, help="More attempts."
)
@click.option(
    "--timeout", type=_SECONDS, metavar="SECONDS", help="Silence that ends an attempt.  [default: 60]"
)
@click.option("--max-time", type=_SECONDS, metavar="SECONDS", help="The longest that one attempt may take.")
@click.option(
    "--layout",
    default="hash",
    type=click.Choice(list(LAYOUTS)),
    show_default=True,
    help="How rows with no path are named.",
)
@click.option(
    "--update", is_flag=True, help="Ask again for finished files, and replace those that have changed."
)
@click.option("--allow-html", is_flag=True, help="Save a web page even under a name such as data.zip.")
@click.option("--max-size", callback=_size, metavar="SIZE", help="Fail a larger file, such as 100MB.")
@click.option("--url-column", metavar="NAME", help="The column of the list that has the URLs.")
@click.option("--path-column", metavar="NAME", help="The column of the list that names the files.")
@click.option("--encoding", metavar="NAME", help="The list's code page, such as cp1251.")
@click.option(
    "--max-pause",
    default=MAX_PAUSE,
    type=click.FloatRange(0),
    metavar="SECONDS",
    show_default=True,
    help="The longest wait for a host that throttles.",
)
@click.option(
    "--max-outage",
    default=MAX_OUTAGE,
    type=click.FloatRange(0),
    metavar="SECONDS",
    show_default=True,
    help="The longest wait for a host that is down.",
)
@click.option(
    "-H", "--header", "headers", multiple=True, callback=_headers, help='"Name: value", for every URL.'
)
@click.option(
    "--header-for",
    "headers_for",
    nargs=2,
    multiple=True,
    callback=_headers_for,
    metavar='HOST "Name: value"',
    help="A header for one host, or with * for all. A list with several hosts needs it for credentials.",
)
@click.option(
    "--trace",
    "timeline",
    type=click.Path(dir_okay=False),
    callback=_check_trace_path,
    help="Write a timeline for Perfetto.",
)
def fetch(
    source: BinaryIO,
    out: str,
    timeline: str | None,
    url_column: str | None,
    path_column: str | None,
    encoding: str | None,
    **options: Any,
) -> None:
    """Fetch the URLs in LIST (plain text, CSV, TSV, JSON or JSON Lines; - for standard input).

    Run it again to resume. It exits with 0 if every file is there, 1 if not, and 2 for a bad list or option.
    """
    began = time.monotonic()
    latest, display = BatchProgress(0, 0, 0), None

    def on_progress(progress: BatchProgress) -> None:
        nonlocal latest
        latest = progress
        if display is not None:
            display(progress)

    @contextmanager
    def observe(sched: Scheduler) -> Iterator[None]:
        nonlocal display
        with ExitStack() as stack:
            if timeline is not None:
                stack.enter_context(trace(sched, timeline))
            display = Progress(sched)
            display(latest)
            stack.enter_context(display)
            yield

    try:
        result = library.fetch(
            library.read_list(source, url_column=url_column, path_column=path_column, encoding=encoding),
            out,
            on_progress=on_progress,
            observe=observe,
            **options,
        )
    except library.ListError as error:
        click.echo(f"Nothing was fetched, as the list cannot be used:\n{error}", err=True)
        sys.exit(2)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    except (StoreError, OSError) as error:
        raise click.ClickException(str(error)) from None
    except KeyboardInterrupt:
        click.echo(
            f"Interrupted with {latest.completed:,} of {latest.total:,} files there: run it again to resume"
        )
        sys.exit(130)
    summary = f"{len(result.files):,} of {result.total:,} files in {out}, {result.fetched:,} fetched"
    failures = (
        f"; {len(result.errors):,} failed, see {click.format_filename(result.report)}"
        if result.report
        else ""
    )
    if not result.total:
        click.echo("The list has no URLs.", err=True)
    click.echo(f"{summary} in {time.monotonic() - began:.1f} s{failures}")
    sys.exit(1 if result.errors else 0)
