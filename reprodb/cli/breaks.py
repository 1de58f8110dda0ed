"""reprodb breaks"""

from __future__ import annotations

import click

from reprodb import config
from reprodb.cli import options
from reprodb.history import query, releases
from reprodb.history.database import Database
from reprodb.report import break_list, text


@click.command("breaks")
@click.argument("cases", nargs=-1, metavar="[CASE]...")
@click.option("--torch", "span", metavar="OLD..NEW", help="Only records of these releases.")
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
    golden: str | None,
    verbose: bool,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Say which changes of environment broke the bits, and which were safe.

    This reads the stored goldens and runs, and needs no torch. A CASE is a name or a pattern.
    The exit code is 0 whatever broke, and 2 if a stored file could not be read.

    \b
    Example:
      reprodb breaks --torch 2.5..2.13
      reprodb breaks classifier --by cudnn --tensor 'grad.*'
    """
    if as_json and as_csv:
        raise click.UsageError("Choose one of --json and --csv.")
    wanted = None if span is None else releases.span(span)
    with Database(config.load(golden)) as database:
        document = query.breaks(database, cases, span=wanted, facts=facts, tensors=tensors)
    if as_json:
        options.echo_json(document)
    elif as_csv:
        click.echo(break_list.to_csv(document), nl=False)
    else:
        options.echo_lines(break_list.render(document, verbose))
    for problem in document["problems"]:
        click.echo(f"Error: {text.safe(problem)}", err=True)
    raise SystemExit(2 if document["problems"] else 0)
