"""Options and output that several commands share."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import click

from reprodb import config


def _parsed(parse: Callable[[str], str]) -> Callable[..., str | None]:
    def callback(ctx: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
        try:
            return None if value is None else parse(value)
        except ValueError as error:
            raise click.BadParameter(f"it {error}") from None

    return callback


_device, _dtype = _parsed(config.device_name), _parsed(config.dtype_name)
golden = click.option("--golden", metavar="DIR", help="The folder of records.  [default: golden]")
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
verbose = click.option("-v", "--verbose", is_flag=True, help="Show every case and tensor.")
python = click.option("--python", metavar="PATH", help="Run cases in this interpreter.")
device = click.option("--device", callback=_device, help="Move cases to cpu, cuda, mps or xpu.")
dtype = click.option("--dtype", callback=_dtype, help="Cast cases, as a variant: NAME@bfloat16.")
full = click.option("--full", is_flag=True, help="Store every value, whatever the size budget.")
bitwise = click.option("--bitwise", is_flag=True, help="Fail on any different bit.")
timeout = click.option(
    "--timeout",
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help="The limit for one case; 0 for none.  [default: 900]",
)
jobs = click.option(
    "--jobs",
    "at_once",
    type=click.IntRange(1, 256),
    metavar="N",
    help="Worker processes to run at once.",
)


def echo_json(document: Any) -> None:
    click.echo(json.dumps(document, indent=1, allow_nan=False))


def echo_lines(lines: Iterable[str]) -> None:
    click.echo("\n".join(lines))


def repeated(**options: str | None) -> list[str]:
    """The options that were given, to repeat in a suggested command."""
    return [f"--{name}={value}" for name, value in options.items() if value]


@contextlib.contextmanager
def progress(count: int, label: str) -> Iterator[Callable[[Any], None]]:
    """Gives a function to call as each item is done. A terminal shows a bar until the end."""
    if not sys.stderr.isatty():
        yield lambda item: None
        return
    with click.progressbar(
        length=count, label=label, file=sys.stderr, show_pos=True, width=20
    ) as bar:
        yield lambda item: bar.update(1)
    click.echo("\x1b[A\x1b[2K", err=True, nl=False)
