"""reprodb record"""

from __future__ import annotations

import functools

import click

from reprodb import config
from reprodb.cli import options
from reprodb.runner import Worker


@click.command("record")
@click.argument("targets", nargs=-1, metavar="[TARGET]...")
@click.option("--accept", is_flag=True, help="Make the results the new baseline, even if changed.")
@click.option("--here", is_flag=True, help="With --accept: for this environment alone.")
@options.full
@options.golden
@options.python
@options.jobs
@options.device
@options.dtype
@options.timeout
@options.verbose
@options.as_json
def command(
    targets: tuple[str, ...],
    accept: bool,
    here: bool,
    full: bool,
    golden: str | None,
    python: str | None,
    at_once: int | None,
    device: str | None,
    dtype: str | None,
    timeout: float | None,
    verbose: bool,
    as_json: bool,
) -> None:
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
    project = config.load(golden, timeout=timeout)
    with Worker(project.root, python, timeout=project.timeout) as worker:
        from reprodb.engine import jobs, parallel
        from reprodb.engine.case_run import Context
        from reprodb.engine.outcome import Report
        from reprodb.goldens.recording import record_case
        from reprodb.report import terminal

        context = Context(project, worker, device, full)
        plan = jobs.plan(context, targets, dtype, recording=True)
        workflow = functools.partial(record_case, accept=accept, here=here)
        with options.progress(len(plan.jobs), "Recording") as done:
            outcomes = parallel.cases(context, plan.jobs, workflow, at_once or 1, done)
    report = Report([*outcomes, *plan.failures], plan.left)
    if as_json:
        options.echo_json(report.to_json())
    else:
        flags = options.repeated(golden=golden, python=python, device=device, dtype=dtype)
        click.echo(terminal.render(report, flags, verbose, targets))
    raise SystemExit(report.exit_code)
