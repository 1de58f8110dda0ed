"""`compare --base`: each case against itself at another commit, in a temporary worktree."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from reprodb.comparison.two_cases import Options, compare
from reprodb.engine import checkout, places
from reprodb.engine.context import Context
from reprodb.engine.jobs import Plan
from reprodb.engine.outcome import NEW, Outcome, Report
from reprodb.engine.run import running
from reprodb.engine.side import Job, Place, Side
from reprodb.errors import CaseError
from reprodb.schema.case_names import split_target


def against(context: Context, plan: Plan, revision: str, options: Options) -> Report:
    commit, outcomes = checkout.resolve(context.project.root, revision), []
    for place, jobs in _places(context, plan.jobs, commit):
        with places.opened(context, place):
            for job in jobs:
                if outcome := _one(context, Side(job, place), options):
                    outcomes.append(outcome)
                else:
                    plan.left[job.label] = NEW
    if not outcomes and not plan.failures and not plan.shard:
        plan.problem = f"No case can run at {revision}, so nothing was compared."
    return plan.report(outcomes)


def _places(
    context: Context, jobs: Sequence[Job], commit: str
) -> Iterator[tuple[Place, list[Job]]]:
    """A project's first pull request brings its cases, for a model that the base has already."""
    files = [file for job in jobs for file in _files(job)]
    borrows = checkout.absent(context.project.root, commit, files)
    for links_untracked in (False, True):
        if group := [job for job in jobs if job.reads_own_data == links_untracked]:
            yield Place(commit=commit, borrows=borrows, links_untracked=links_untracked), group


def _files(job: Job) -> list[str]:
    if job.file.lower().endswith(".py"):
        return [job.file]
    module = job.file.replace(".", "/")
    return [f"{module}.py", f"src/{module}.py"]


def _one(context: Context, base: Side, options: Options) -> Outcome | None:
    """None for a case that is new."""
    borrowed = [file for file in _files(base.job) if file in base.place.borrows]
    if _is_new(context, base, borrowed):
        return None
    outcome = compare(context, base, Side(base.job), options)
    outcome.remarks += [f"The base has no {file}, so yours ran on its code." for file in borrowed]
    if outcome.reference:
        outcome.reference.provenance.commit = base.place.commit
    return outcome


def _is_new(context: Context, base: Side, borrowed: Sequence[str]) -> bool:
    """A borrowed file that holds the whole model would only be compared with itself."""
    if base.job.script:
        return bool(borrowed)
    where, function = split_target(base.job.target)
    with running(context, base) as run:
        worker = run.context.runner.call
        try:
            if borrowed:
                return run.record.sources.keys() <= set(borrowed)
            worker.discover(base.job.target)
            return False
        except CaseError:
            if borrowed:
                return True
        try:
            return function not in [each["name"] for each in worker.discover(where)]
        except CaseError:  # broken there, which the comparison will report
            return False
