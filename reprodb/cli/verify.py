"""reprodb verify"""

from __future__ import annotations

import dataclasses

import click

from reprodb import config
from reprodb.cli import options
from reprodb.report import text
from reprodb.workflows.upkeep import verify


@click.command("verify")
@options.golden
@options.as_json
def command(golden: str | None, as_json: bool) -> None:
    """Check every stored file against its checksum, without running any case.

    The exit code is 2 if anything is damaged, missing or in conflict.

    \b
    Example:
      reprodb verify
    """
    result = verify(config.load(golden))
    if as_json:
        options.echo_json(dataclasses.asdict(result))
    else:
        found = text.plural(len(result.problems), "problem") if result.problems else "all sound"
        summary = f"{text.plural(result.records, 'record')}: {found}"
        options.echo_lines([*map(text.safe, result.problems), summary])
    raise SystemExit(2 if result.problems else 0)
