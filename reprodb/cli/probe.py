"""reprodb probe"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from reprodb.cli import options
from reprodb.cli.explain import require_free
from reprodb.cli.options import Output
from reprodb.config import Project
from reprodb.errors import ReprodbError
from reprodb.probes import PROBES

if TYPE_CHECKING:
    from reprodb.verdict.probes.finding import Finding

_USUAL = tuple(name for name, probe in PROBES.items() if probe.usual)


def _listing() -> str:
    lines = ["\b", "Probes, of which the usual ones have a star:"]
    for name, probe in PROBES.items():
        star = "*" if probe.usual else " "
        lines.append(f"  {star} {name:<12}{probe.question}")
    return "\n".join(lines)


def _share(ctx: click.Context, parameter: click.Parameter, value: str) -> float:
    try:
        share = float(value[:-1]) / 100 if value.endswith("%") else float(value)
    except ValueError:
        share = -1
    if not 0 <= share <= 1:
        raise click.BadParameter("give a share from 0 to 1, or a percentage such as 99.5%.")
    return share


def _write(finding: Finding, file: str) -> None:
    finding.facts["repro"] = file if finding.repro else None
    if finding.repro:
        Path(file).write_text(finding.repro, encoding="utf-8")
    else:
        why = finding.repro_problem or "no call was audited"
        finding.message += f" {file} was not written, since {why}."


@click.command("probe", epilog=_listing())
@click.argument("target", required=False)
@click.option("--script", metavar="COMMAND", help="A training script, in place of TARGET.")
@options.steps
@click.option("--resume", metavar="COMMAND", help="For resume: how the script is resumed.")
@click.option("--only", type=click.Choice(list(PROBES)), multiple=True, help="Run just this probe.")
@click.option("--all", "everything", is_flag=True, help="Run every probe, not only the usual ones.")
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
@click.option(
    "--repro",
    type=click.Path(dir_okay=False),
    metavar="FILE",
    help="Have operators write its least accurate call as a script that needs only torch.",
)
@options.golden
@options.python
@options.running
@options.as_json
def command(
    target: str | None,
    script: str | None,
    steps: int | None,
    resume: str | None,
    only: tuple[str, ...],
    everything: bool,
    runs: int,
    min_agreement: float,
    compiled: bool,
    repro: str | None,
    project: Project,
    python: str | None,
    device: str | None,
    dtype: str | None,
) -> Output:
    """Test a case's repeats, batches, back ends, gradient and more. It needs no golden.

    TARGET is a function, a file of them, or a case's name. The exit code is 1 for a fault that is
    not rounding or for too few agreeing predictions, and 2 when a probe could not run.

    \b
    Example:
      reprodb probe cases.py:classifier --only batch
      reprodb probe train --resume "train.py --resume out/last.pt"
    """
    if only and everything:
        raise click.UsageError("Give either --only or --all.")
    if (target is None) == (script is None) or (steps and script is None):
        raise click.UsageError("Give either a TARGET, or --script with any --steps.")
    if script is not None:
        options.require_own_choices(device=device, dtype=dtype)
    if only:
        names = only
    elif everything:
        names = tuple(PROBES)
    elif resume is not None:
        names = ("resume",)
    else:
        names = _USUAL
    if resume is not None and "resume" not in names:
        raise click.UsageError("--resume is for the resume probe. Add --only resume.")
    if repro is not None:
        if "operators" not in names:
            raise click.UsageError("--repro needs the operator audit. Add --only operators.")
        require_free(Path(repro))
    with options.started(project, python, device) as context:
        from reprodb.engine import named_case, script_jobs
        from reprodb.probes import prober
        from reprodb.report import findings

        found: list[Finding] = []
        if script is None:
            jobs = named_case.every(context, str(target), dtype)
        else:
            jobs = named_case.in_one_process([script_jobs.job(project, script, steps)])
        if repro is not None and len(jobs) > 1:
            raise ReprodbError(f"--repro writes one call. Name one case, such as {jobs[0].target}.")
        chosen = prober.Options(runs, min_agreement, compiled, repro=repro is not None)
        if resume is not None:
            if not all(job.script for job in jobs):
                raise ReprodbError('--resume is for a script. Give a case "save" and "load".')
            chosen.resume = named_case.in_one_process([script_jobs.job(project, resume)])[0].script
        for finding in prober.each(context, jobs, names, chosen):
            if repro is not None and finding.name == "operators":
                _write(finding, repro)
            if not click.get_current_context().params["as_json"]:  # each as it ends
                if found:
                    click.echo()
                click.echo(findings.render(finding))
            found.append(finding)
    code = max(finding.exit_code for finding in found)
    if repro is not None and not any(finding.repro for finding in found):
        code = code or 2
    return Output({"exit_code": code, "probes": [finding.to_json() for finding in found]}, [], code)
