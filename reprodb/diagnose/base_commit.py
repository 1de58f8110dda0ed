"""`compare --base`: each case against itself at another commit, in a temporary worktree."""

from __future__ import annotations

import dataclasses
import shutil
from collections.abc import Sequence
from pathlib import Path

from reprodb.diagnose.comparing import Pairing, Side, compare
from reprodb.engine import checkout
from reprodb.engine.case_run import CaseRun
from reprodb.engine.context import Context, Job
from reprodb.engine.jobs import Plan
from reprodb.engine.outcome import NEW, Outcome, Report
from reprodb.errors import CaseError, ReprodbError
from reprodb.runner import Worker
from reprodb.schema.case_names import split_target


def resolve(root: Path, revision: str) -> str:
    repository = checkout.repository(root)
    if repository.toplevel() is None:
        raise ReprodbError(
            f"{root} is in no git repository, so it has no {revision} to compare with."
        )
    commit = repository.ask("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    if not commit:
        raise ReprodbError(
            f"There is no commit {revision!r} here. Check its name, or fetch it: on GitHub, give "
            "actions/checkout `fetch-depth: 0`."
        )
    return commit


def against(context: Context, plan: Plan, revision: str, pairing: Pairing) -> Report:
    project, python = context.project, getattr(context.runner, "python", None)
    commit, outcomes = resolve(project.root, revision), []
    with checkout.at_commit(project.root, commit, python) as setup:
        lent = _lend_case_files(project.root, setup.root, plan.jobs)
        with Worker(setup.root, setup.python, project.timeout, setup.settings) as worker:
            base = dataclasses.replace(context, runner=worker)
            for job in sorted(plan.jobs, key=lambda job: bool(job.script)):
                if job.script:  # last, since no guard keeps the others from what it is lent
                    checkout.lend_untracked(project.root, setup.root)
                if outcome := _one(Side(base, job), Side(context, job), pairing, lent):
                    outcomes.append(outcome)
                    if outcome.reference:
                        outcome.reference.provenance.commit = commit
                else:
                    plan.left[job.label] = NEW
    if not outcomes and not plan.failures and not plan.shard:
        plan.problem = f"No case can run at {revision}, so nothing was compared."
    return plan.report(outcomes)


def _files(where: str) -> list[str]:
    module = where.replace(".", "/")
    return [where] if where.lower().endswith(".py") else [f"{module}.py", f"src/{module}.py"]


def _lend_case_files(root: Path, base: Path, jobs: Sequence[Job]) -> set[str]:
    """A project's first pull request brings its cases, for a model that the base has already."""
    files = {file for job in jobs for file in _files(job.file) if (root / file).is_file()}
    inside = {file for file in files if (base / file).resolve().is_relative_to(base)}
    lent = {file for file in inside if not (base / file).exists()}
    for file in lent:
        (base / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(root / file, base / file)
    return lent


def _one(base: Side, here: Side, pairing: Pairing, lent: set[str]) -> Outcome | None:
    """None for a case that is new."""
    if here.job.script:
        new = here.job.file in lent
        return None if new else compare(here.job.label, base, here, pairing)
    if here.job.ranks:
        raise ReprodbError(f"{here.job.label} runs on several ranks, which compare cannot follow.")
    own = lent.intersection(_files(base.job.file))
    if _is_new(base, own):
        return None
    outcome = compare(here.job.label, base, here, pairing)
    outcome.remarks += [f"The base has no {file}, so yours ran on its code." for file in own]
    return outcome


def _is_new(base: Side, lent: set[str]) -> bool:
    """A lent file that holds the whole model would only be compared with itself."""
    where, function = split_target(base.job.target)
    with base.context.runner.case():
        try:
            if lent:
                return CaseRun(*base).record.sources.keys() <= lent
            base.context.runner.call.discover(base.job.target)
        except CaseError:
            return bool(lent) or _lacks(base, where, function)
    return False


def _lacks(base: Side, where: str, function: str | None) -> bool:
    try:
        return function not in [each["name"] for each in base.context.runner.call.discover(where)]
    except CaseError:  # broken there, which the comparison will report
        return False
