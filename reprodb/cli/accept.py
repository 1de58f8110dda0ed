"""reprodb accept"""

from __future__ import annotations

import dataclasses
import re
import tempfile
from pathlib import Path

import click

from reprodb.ci import artifacts
from reprodb.cli import options
from reprodb.cli.options import Output
from reprodb.config import Project
from reprodb.engine.outcome import Outcome, Report
from reprodb.errors import ReprodbError
from reprodb.goldens import accept
from reprodb.report import terminal


@click.command("accept")
@click.argument("source")
@click.argument("cases", nargs=-1, metavar="[CASE]...")
@click.option("--dry-run", is_flag=True, help="Show what would change, and write nothing.")
@click.option("--here", is_flag=True, help="Admit differences for their own environments alone.")
@click.option("--repo", metavar="OWNER/NAME", help="Whose run it is.  [default: origin's]")
@click.option("--artifact", metavar="PATTERN", help="Which of the run's.  [default: reprodb*]")
@options.golden
@options.verbose
@options.as_json
def command(
    source: str,
    cases: tuple[str, ...],
    dry_run: bool,
    here: bool,
    repo: str | None,
    artifact: str | None,
    project: Project,
    verbose: bool,
) -> Output:
    """Make the records of a CI run golden. Needs no torch and no GPU.

    SOURCE is the id of a workflow run, or its artifact as a zip or a folder. Results beyond
    tolerance become the new baseline; others become the goldens of their environments.

    \b
    Example:
      reprodb accept 9876543210 --dry-run
    """
    path = Path(source)
    with tempfile.TemporaryDirectory(prefix="reprodb-artifact-") as temporary:
        if not path.exists() and re.fullmatch(r"[0-9]{1,20}", source):
            artifacts.fetch(source, project.root, repo, artifact or "reprodb*", Path(temporary))
        elif repo or artifact:
            raise click.UsageError("--repo and --artifact go with a run's id.")
        elif path.is_file():
            artifacts.unpack(path, Path(temporary))
        elif not (source and path.is_dir()):
            raise ReprodbError(f"There is no {source!r}. Give a run's id, a zip or a folder.")
        runs = artifacts.read(path if path.is_dir() else Path(temporary))
        if not runs:
            raise ReprodbError(
                f"{source} holds no runs. Give the folder that the Action's `records` output "
                "names; a case that raised an error leaves no run."
            )
        report = Report(accept.accept(project, runs, cases, here=here, dry_run=dry_run))
    lines = [line for outcome in report.outcomes for line in _described(outcome, verbose)]
    lines += ["", "Nothing was written."] if dry_run else terminal.next_steps(report, ())
    return Output({**report.to_json(), "dry_run": dry_run}, lines, report.exit_code)


def _described(outcome: Outcome, verbose: bool) -> list[str]:
    """What `record` would say and, where the baseline is overruled, what `check` would."""
    lines = terminal.case(outcome, verbose)
    if outcome.action == "accepted" and outcome.golden and not outcome.comparison.passed:
        found = dataclasses.replace(outcome, action=None, saved=None, retired=[], warnings=[])
        return [*terminal.case(found, verbose), *lines]
    return lines
