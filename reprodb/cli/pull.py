"""reprodb pull"""

from __future__ import annotations

import click

from reprodb import config
from reprodb.ci import branch
from reprodb.cli import options
from reprodb.report.text import plural, safe


@click.command("pull")
@click.option("--remote", default="origin", show_default=True, help="A git remote or its URL.")
@options.golden
@options.as_json
def command(remote: str, golden: str | None, as_json: bool) -> None:
    """Copy the runs that the Action saved on reprodb-history into the golden folder.

    Goldens, your branches and the index stay as they are. The exit code is 2 when a damaged run
    had to be skipped.

    \b
    Example:
      reprodb pull && reprodb breaks
    """
    project = config.load(golden)
    pulled = branch.pull(project.golden, project.root, remote)
    if as_json:
        skipped = {"present": pulled.present, "pruned": pulled.pruned}
        options.echo_json({"pulled": pulled.new, **skipped, "problems": pulled.problems})
    else:
        count, cases = sum(pulled.new.values()), plural(len(pulled.new), "case")
        news = f"Pulled {plural(count, 'run')} of {cases}" if count else "No new runs"
        rest = f"{pulled.present:,} already here"
        if pulled.pruned:
            rest += f", and {pulled.pruned:,} that you pruned"
        options.echo_lines([*map(safe, pulled.problems), f"{news}; {rest}."])
    raise SystemExit(2 if pulled.problems else 0)
