"""reprodb probe"""

from __future__ import annotations

import click

from reprodb.cli import options
from reprodb.cli.options import Output
from reprodb.config import Project

_USUAL = ("repeat", "batch", "backend", "accumulate", "train")
_PROBES = (*_USUAL, "gradient")


def _share(ctx: click.Context, parameter: click.Parameter, value: str) -> float:
    try:
        share = float(value[:-1]) / 100 if value.endswith("%") else float(value)
    except ValueError:
        share = -1
    if not 0 <= share <= 1:
        raise click.BadParameter("give a share from 0 to 1, or a percentage such as 99.5%.")
    return share


@click.command("probe")
@click.argument("target")
@click.option("--only", type=click.Choice(_PROBES), multiple=True, help="Run just this probe.")
@click.option("--all", "everything", is_flag=True, help="Run every probe, not only the usual five.")
@click.option(
    "--runs",
    type=click.IntRange(2, 10_000),
    default=10,
    metavar="N",
    help="How often repeat and train run the case.  [default: 10]",
)
@click.option(
    "--min-agreement",
    default="99%",
    callback=_share,
    metavar="SHARE",
    help="Fail batch and backend if fewer predictions agree.  [default: 99%]",
)
@click.option("--compile", "compiled", is_flag=True, help="Have backend try torch.compile too.")
@options.golden
@options.python
@options.running
@options.as_json
def command(
    target: str,
    only: tuple[str, ...],
    everything: bool,
    runs: int,
    min_agreement: float,
    compiled: bool,
    project: Project,
    python: str | None,
    device: str | None,
    dtype: str | None,
) -> Output:
    """Test a case for run-to-run, batch, back-end and accumulation effects. It needs no golden.

    TARGET is a function, a file of them, or a case's name. The exit code is 1 for a fault that is
    not rounding or for too few agreeing predictions, and 2 when a probe could not run.

    \b
    Example:
      reprodb probe cases.py:classifier --only batch
    """
    if only and everything:
        raise click.UsageError("Give either --only or --all.")
    names = only or (_PROBES if everything else _USUAL)
    with options.started(project, python, device) as context:
        from reprodb.diagnose import choosing, probes
        from reprodb.report import findings

        chosen, found = probes.Options(runs, min_agreement, compiled), list[probes.Finding]()
        for finding in probes.each(context, choosing.every(context, target, dtype), names, chosen):
            if not click.get_current_context().params["as_json"]:  # each as it ends
                click.echo("\n" * bool(found) + findings.render(finding))
            found.append(finding)
    code = max(finding.exit_code for finding in found)
    return Output({"exit_code": code, "probes": [finding.to_json() for finding in found]}, [], code)
