"""reprodb pull"""

from __future__ import annotations

import click

from reprodb.ci import branch
from reprodb.cli import options
from reprodb.cli.options import Output
from reprodb.config import Project
from reprodb.report.text import plural, safe


@click.command("pull")
@click.option("--remote", default="origin", show_default=True, help="A git remote or its URL.")
@options.golden
@options.as_json
def command(remote: str, project: Project) -> Output:
    """Copy the runs that the Action saved on reprodb-history into the golden folder.

    Goldens, your branches and the index stay as they are. The exit code is 2 when a damaged run
    had to be skipped.

    \b
    Example:
      reprodb pull && reprodb breaks
    """
    pulled = branch.pull(project.golden, project.root, remote)
    count, cases = sum(pulled.new.values()), plural(len(pulled.new), "case")
    news = f"Pulled {plural(count, 'run')} of {cases}" if count else "No new runs"
    news += f"; {pulled.present:,} already here"
    news += f", and {pulled.pruned:,} that you pruned." if pulled.pruned else "."
    skipped = {"present": pulled.present, "pruned": pulled.pruned}
    document = {"pulled": pulled.new, **skipped, "problems": pulled.problems}
    return Output(document, [*map(safe, pulled.problems), news], 2 if pulled.problems else 0)
