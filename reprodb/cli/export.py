"""reprodb export"""

from __future__ import annotations

from pathlib import Path

import click

from reprodb import export
from reprodb.cli import options
from reprodb.cli.options import Output
from reprodb.config import Project
from reprodb.history.database import Database
from reprodb.report import text


@click.command("export")
@click.argument("cases", nargs=-1, metavar="[CASE]...")
@click.option("-o", "--output", metavar="FILE", help="Where to write.  [default: reprodb.sqlite]")
@options.golden
@options.as_json
def command(cases: tuple[str, ...], output: str | None, project: Project) -> Output:
    """Write the records and their breaks as one SQLite file, for SQL, pandas or Datasette.

    It replaces an earlier export, and no other file. The exit code is 2 if a stored file could
    not be read, and was left out.

    \b
    Example:
      reprodb export --output history.sqlite
    """
    output = output or "reprodb.sqlite"
    path = Path(output).resolve()
    with Database(project) as database:
        rows = export.export(database, cases, path)
    problems = list(dict.fromkeys(database.problems))
    found = f"{text.plural(rows['records'], 'record')}, {text.plural(rows['breaks'], 'break')}"
    document = {"path": str(path), "rows": rows, "problems": problems}
    return Output(document, [f"Wrote {text.safe(output)}: {found}."], errors=problems)
