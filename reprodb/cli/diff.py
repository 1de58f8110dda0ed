"""reprodb diff"""

from __future__ import annotations

import click

from reprodb.cli import options
from reprodb.cli.options import Output
from reprodb.config import Project
from reprodb.engine.outcome import Outcome, Report
from reprodb.errors import ReprodbError
from reprodb.goldens.finding import find_record
from reprodb.report import terminal
from reprodb.schema.case_names import split_variant
from reprodb.store.folder import Store
from reprodb.verdict.rule import compare


@click.command("diff")
@click.argument("old")
@click.argument("new")
@options.bitwise
@options.golden
@options.verbose
@options.as_json
def command(old: str, new: str, bitwise: bool, project: Project, verbose: bool) -> Output:
    """Compare two stored records, as `check` would. Needs no torch.

    OLD and NEW are ids from `list` or `show`, or a case's name for its baseline.

    \b
    Example:
      reprodb diff classifier 3f9c21
    """
    store = Store(project.golden)
    before, after = (store.load(find_record(project, word)) for word in (old, new))
    if split_variant(before.case)[1] != split_variant(after.case)[1]:
        raise ReprodbError(
            f"{before.case} and {after.case} are different dtype variants, which are never "
            "compared. Choose two records of one."
        )
    comparison = compare(before, after, project.tolerances(after.case))
    why = f"against {after.kind} {after.id}"
    outcome = Outcome(after.case, comparison, after.target, before, why, after, bitwise=bitwise)
    return Output(Report([outcome]).to_json, terminal.case(outcome, verbose), outcome.exit_code)
