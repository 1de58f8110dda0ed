"""reprodb forget"""

from __future__ import annotations

import click

from reprodb.cli import options
from reprodb.cli.options import Output
from reprodb.config import Project
from reprodb.goldens.forget import forget
from reprodb.report import text


@click.command("forget")
@click.argument("case")
@click.option("--renamed-to", metavar="NEW", help="Move its records to this name or target.")
@options.golden
@options.as_json
def command(case: str, renamed_to: str | None, project: Project) -> Output:
    """Retire a case that is gone, or follow one that was renamed.

    A retired case is no longer checked, and its records stay as history.

    \b
    Example:
      reprodb forget classifier --renamed-to digit_classifier
    """
    cases = forget(project, case, renamed_to)
    names = ", ".join(cases)
    line = f"Retired {names}. Remove it from your targets too."
    line = f"Renamed {names} to {renamed_to}." if renamed_to else line
    return Output({"cases": cases, "renamed_to": renamed_to}, [text.safe(line)])
