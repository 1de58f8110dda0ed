"""reprodb record"""

from __future__ import annotations

import functools

import click

from reprodb.cli import options
from reprodb.cli.options import Output
from reprodb.config import Project


@click.command("record")
@click.argument("targets", nargs=-1, metavar="[TARGET]...")
@click.option("--accept", is_flag=True, help="Make the results the new baseline, even if changed.")
@click.option("--here", is_flag=True, help="With --accept: for this environment alone.")
@options.allow
@options.full
@options.golden
@options.python
@options.jobs
@options.running
@options.verbose
@options.as_json
def command(
    targets: tuple[str, ...],
    accept: bool,
    here: bool,
    full: bool,
    project: Project,
    python: str | None,
    at_once: int | None,
    device: str | None,
    dtype: str | None,
    verbose: bool,
) -> Output:
    """Store golden fingerprints of cases for this environment.

    A TARGET is cases.py, cases.py:function, package.module:function or a recorded case's name.
    With none, all configured and recorded cases are recorded. Results that disagree with the
    baseline are refused (exit code 1) until you --accept them.

    \b
    Example:
      reprodb record cases.py:classifier
    """
    if here and not accept:
        raise click.UsageError("--here needs --accept.")
    with options.started(project, python, device, full) as context:
        from reprodb.engine import jobs, parallel
        from reprodb.goldens.recording import record_case
        from reprodb.report import terminal

        plan = jobs.plan(context, targets, dtype, recording=True)
        workflow = functools.partial(record_case, accept=accept, here=here)
        with options.progress(len(plan.jobs), "Recording") as done:
            report = plan.report(parallel.cases(context, plan.jobs, workflow, at_once or 1, done))
    lines = terminal.render(report, options.repeated(python), verbose, targets)
    return Output(report.to_json, lines, report.exit_code)
