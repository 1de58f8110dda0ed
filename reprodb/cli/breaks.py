"""reprodb breaks"""

from __future__ import annotations

import click

from reprodb.cli import options
from reprodb.cli.options import Output
from reprodb.config import Project
from reprodb.history import query, releases
from reprodb.history.database import Database
from reprodb.report import break_list


@click.command("breaks")
@click.argument("cases", nargs=-1, metavar="[CASE]...")
@options.span
@click.option("--by", "facts", multiple=True, metavar="FACT", help="Only steps in this fact.")
@click.option("--tensor", "tensors", multiple=True, metavar="PATTERN", help="Only these tensors.")
@options.golden
@options.verbose
@options.as_json
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
def command(
    cases: tuple[str, ...],
    span: str | None,
    facts: tuple[str, ...],
    tensors: tuple[str, ...],
    project: Project,
    verbose: bool,
    as_csv: bool,
) -> Output:
    """Say which changes of environment broke the bits, and which were safe.

    This reads the stored goldens and runs, and needs no torch. A CASE is a name or a pattern.
    The exit code is 0 whatever broke, and 2 if a stored file could not be read.

    \b
    Example:
      reprodb breaks --torch 2.5..2.13
      reprodb breaks classifier --by cudnn --tensor 'grad.*'
    """
    if as_csv and click.get_current_context().params["as_json"]:
        raise click.UsageError("Choose one of --json and --csv.")
    wanted = None if span is None else releases.span(span)
    with Database(project) as database:
        document = query.breaks(database, cases, span=wanted, facts=facts, tensors=tensors)
    lines = break_list.csv_lines(document) if as_csv else break_list.render(document, verbose)
    return Output(document, lines, errors=document["problems"])
