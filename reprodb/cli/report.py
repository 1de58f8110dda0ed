"""reprodb report"""

from __future__ import annotations

from pathlib import Path

import click

from reprodb.cli import options
from reprodb.cli.options import Output
from reprodb.config import Project
from reprodb.errors import ReprodbError
from reprodb.history import query, releases
from reprodb.history.database import Database
from reprodb.report import page, text
from reprodb.store import files

_DEFAULT = "reprodb-report.html"


@click.command("report")
@click.argument("cases", nargs=-1, metavar="[CASE]...")
@click.option(
    "-o", "--output", default=_DEFAULT, show_default=True, metavar="FILE", help="Where to write it."
)
@options.span
@click.option("--title", help="The heading.  [default: the project's folder]")
@options.golden
@options.as_json
def command(
    cases: tuple[str, ...], output: str, span: str | None, title: str | None, project: Project
) -> Output:
    """Write the history as one HTML page, which needs no other file and no network.

    \b
    Example:
      reprodb report --torch 2.5..2.13 --output upgrade.html
    """
    path = Path(output).resolve()
    if path.is_dir() or Path(output).suffix.lower() not in (".html", ".htm"):
        raise ReprodbError(f"--output takes the name of an .html file, such as {_DEFAULT}.")
    wanted = None if span is None else releases.span(span)
    with Database(project) as database:
        document = query.breaks(database, cases, span=wanted)
        every = (database.entries(folder) for folder in database.folders(cases))
        entries = {
            own[0].case: own
            for own in every
            if any(wanted is None or entry.facts.get("torch") in wanted for entry in own)
        }
    files.write(path, page.render(title or project.root.name, document, entries, wanted).encode())
    problems = document["problems"]
    found = f"{text.plural(len(entries), 'case')}, {text.plural(len(document['breaks']), 'break')}"
    written = {"path": str(path), "cases": list(entries), "problems": problems}
    return Output(written, [f"Wrote {text.safe(output)}: {found}."], errors=problems)
