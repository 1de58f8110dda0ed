"""reprodb forget"""

from __future__ import annotations

import click

from reprodb import config
from reprodb.cli import options
from reprodb.goldens.forgetting import forget
from reprodb.report import text


@click.command("forget")
@click.argument("case")
@click.option("--renamed-to", metavar="NEW", help="Move its records to this name or target.")
@options.golden
@options.as_json
def command(case: str, renamed_to: str | None, golden: str | None, as_json: bool) -> None:
    """Retire a case that is gone, or follow one that was renamed.

    A retired case is no longer checked, and its records stay as history.

    \b
    Example:
      reprodb forget classifier --renamed-to digit_classifier
    """
    cases = forget(config.load(golden), case, renamed_to)
    if as_json:
        options.echo_json({"cases": cases, "renamed_to": renamed_to})
    elif renamed_to:
        click.echo(text.safe(f"Renamed {', '.join(cases)} to {renamed_to}."))
    else:
        click.echo(text.safe(f"Retired {', '.join(cases)}. Remove it from your targets too."))
