"""reprodb merge"""

from __future__ import annotations

from pathlib import Path

import click

from reprodb.cli import options
from reprodb.engine import merging
from reprodb.report import text


@click.command("merge")
@click.argument("reports", nargs=-1, required=True, metavar="REPORT...")
@options.as_json
def command(reports: tuple[str, ...], as_json: bool) -> None:
    """Join the JSON reports of a check that ran in shards.

    The exit code is that of the whole check, and 2 if a shard is missing.

    \b
    Example:
      reprodb check --shard 1/2 --json > 1.json    and so on, each on its own machine
      reprodb merge 1.json 2.json
    """
    merged = merging.merge([Path(report) for report in reports])
    if as_json:
        options.echo_json(merged)
    else:
        for case in merged["cases"]:
            if not case["passed"]:
                word = text.verdict(case["verdict"].ljust(9), case["verdict"])
                line = f"{word}  {text.safe(case['name'])}  {text.safe(case['cause'] or '')}"
                options.echo_lines([line.rstrip(), *text.wrap(case["message"])])
        counts = ", ".join(f"{count} {word}" for word, count in merged["counts"].items() if count)
        click.echo(f"{text.plural(len(merged['cases']), 'case')}: {counts or 'nothing ran'}")
    raise SystemExit(merged["exit_code"])
