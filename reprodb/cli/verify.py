"""reprodb verify"""

from __future__ import annotations

import click

from reprodb import config
from reprodb.cli import options
from reprodb.goldens import verifying
from reprodb.report import text


@click.command("verify")
@click.option("--repair", is_flag=True, help="Restore missing and damaged files from git.")
@options.golden
@options.as_json
def command(repair: bool, golden: str | None, as_json: bool) -> None:
    """Check every stored file against its checksum, without running any case.

    The exit code is 2 if anything is damaged, missing or in conflict.

    \b
    Example:
      reprodb verify
    """
    project = config.load(golden)
    result = verifying.repair(project) if repair else verifying.verify(project)
    repaired = [path.relative_to(project.golden).as_posix() for path in result.repaired]
    if as_json:
        options.echo_json(
            {"records": result.records, "problems": result.problems, "repaired": repaired}
        )
    else:
        found = text.plural(len(result.problems), "problem") if result.problems else "all sound"
        summary = f"{text.plural(result.records, 'record')}: {found}"
        lines = [*(f"Restored {name}" for name in repaired), *result.problems]
        if repair and result.lost:
            lines.append("Git has no sound copy here. In a shallow clone: git fetch --unshallow")
        options.echo_lines([*map(text.safe, lines), summary])
    raise SystemExit(2 if result.problems else 0)
