"""reprodb verify"""

from __future__ import annotations

import click

from reprodb.cli import options
from reprodb.cli.options import Output
from reprodb.config import Project
from reprodb.goldens import verify
from reprodb.report import text


@click.command("verify")
@click.option("--repair", is_flag=True, help="Restore missing and damaged files from git.")
@options.golden
@options.as_json
def command(repair: bool, project: Project) -> Output:
    """Check every stored file against its checksum, without running any case.

    The exit code is 2 if anything is damaged, missing or in conflict.

    \b
    Example:
      reprodb verify
    """
    result = verify.repair(project) if repair else verify.verify(project)
    repaired = [path.relative_to(project.golden).as_posix() for path in result.repaired]
    lines = [*(f"Restored {name}" for name in repaired), *result.problems]
    if repair and result.lost:
        lines.append("Git has no sound copy here. In a shallow clone: git fetch --unshallow")
    found = text.plural(len(result.problems), "problem") if result.problems else "all sound"
    lines.append(f"{text.plural(result.records, 'record')}: {found}")
    document = {"records": result.records, "problems": result.problems, "repaired": repaired}
    return Output(document, map(text.safe, lines), 2 if result.problems else 0)
