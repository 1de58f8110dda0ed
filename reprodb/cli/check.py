"""reprodb check"""

from __future__ import annotations

import click

from reprodb import config
from reprodb.cli import options
from reprodb.runner import Worker


@click.command("check")
@click.argument("cases", nargs=-1, metavar="[CASE]...")
@options.bitwise
@click.option("--save", is_flag=True, help="Store the results as a run, whatever the verdict.")
@options.full
@options.golden
@options.python
@options.device
@options.dtype
@options.timeout
@options.verbose
@options.as_json
def command(
    cases: tuple[str, ...],
    bitwise: bool,
    save: bool,
    full: bool,
    golden: str | None,
    python: str | None,
    device: str | None,
    dtype: str | None,
    timeout: float | None,
    verbose: bool,
    as_json: bool,
) -> None:
    """Run cases and compare them with their goldens.

    A CASE is a name, a pattern or a target; with none, all are checked. The exit code is 0 for
    identical or rounding, 1 for changed or stale, and 2 when a case could not be compared.

    \b
    Example:
      reprodb check classifier --python ../torch-nightly/bin/python
    """
    project = config.load(golden)
    with Worker(
        project.root, python, timeout=project.timeout if timeout is None else timeout
    ) as worker:
        from reprodb.report import terminal
        from reprodb.workflows import jobs
        from reprodb.workflows.checking import check_case
        from reprodb.workflows.outcome import Report
        from reprodb.workflows.trial import Context

        context = Context(project, worker, device, full)
        plan = jobs.plan(context, cases, dtype, recording=False)
        outcomes = [
            check_case(context, job, bitwise=bitwise, save_to=context.store if save else None)
            for job in options.progress(plan.jobs, "Checking")
        ]
    report = Report([*outcomes, *plan.failures], plan.left)
    if as_json:
        options.echo_json(report.to_json())
    else:
        flags = options.repeated(golden=golden, python=python, device=device, dtype=dtype)
        click.echo(terminal.render(report, flags, verbose))
    raise SystemExit(report.exit_code)
