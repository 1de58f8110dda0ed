"""`check`: run a case and compare it with its golden."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from reprodb.config import Project
from reprodb.engine import lineage, proving
from reprodb.engine.case_run import CaseRun
from reprodb.engine.context import Context, Job
from reprodb.engine.outcome import Outcome, device_advice, failure
from reprodb.errors import ReprodbError, suggest
from reprodb.schema.homes import holds_home
from reprodb.schema.records import Record
from reprodb.schema.terms import Terms
from reprodb.store.folder import Store
from reprodb.verdict.results import some


def check_case(
    context: Context, job: Job, *, bitwise: bool = False, save_to: Store | None = None
) -> Outcome:
    """Writes nothing, except a run into `save_to`. A fault of the case is its `error` verdict."""
    problem = None
    try:
        known = lineage.read(context.project, job.label)
        known.require_sound()
        if not known.baselines:
            raise _no_golden(job)
    except ReprodbError as error:
        if save_to is None or (not job.target and job.case is None):
            return failure(job.label, error, job.target)
        problem = error  # the run is still worth saving: it can be accepted later
    with context.runner.case(job.ranks):
        try:
            case_run = CaseRun(context, job, traced=save_to is not None)
            if problem is None:
                outcome = _compare(case_run, job, known)
            else:
                outcome = failure(job.label, problem, job.target)
            outcome.actual, outcome.bitwise = (
                outcome.actual or case_run.record.without_arrays(),
                bitwise,
            )
            outcome.warnings = unused_tolerances(context.project, outcome.actual)
            if problem is None and (device := _unused_device(context, case_run, known)):
                outcome.unused_device = device
                outcome.warnings.append(device_advice(device))
            if save_to is not None:
                outcome.saved = _save(context, case_run, outcome, save_to)
        except ReprodbError as error:
            return failure(job.label, error, job.target)
    return outcome


def _no_golden(job: Job) -> ReprodbError:
    command = f"reprodb record {job.target}" + (f" --dtype {job.dtype}" if job.dtype else "")
    how = f"Run `{command}`" if job.origin == "target" else "Record it"
    return ReprodbError(
        f"{job.label} has no golden. {how}, then commit the golden folder.", remedy="record"
    )


def _compare(case_run: CaseRun, job: Job, known: lineage.Lineage) -> Outcome:
    golden, why = known.choose(case_run.record.environment)
    case_run.align(golden, known.goldens)
    require_tensors(case_run.context.terms, golden, case_run.record)
    by_name, actual = case_run.against(golden), case_run.record.without_arrays()
    comparison = proving.judged(case_run, golden, by_name)
    outcome = Outcome(job.label, comparison, job.target, golden, why, actual)
    outcome.remarks = replay_notes(actual)
    elsewhere = any(other.role == "exception" and other is not golden for other in known.goldens)
    if elsewhere and not outcome.comparison.passed:
        outcome.remarks.append("A difference accepted with --here holds for that environment only.")
    return outcome


def require_tensors(terms: Terms, *records: Record) -> None:
    """A pattern that matches nothing would pass on no evidence."""
    names = [name for record in records for name in record.tensors]
    if not any(map(terms.covers, names)):
        pattern = terms.patterns[0]
        raise ReprodbError(f"The case has no tensor {pattern!r}. {suggest(pattern, names)}")


def require_public_target(job: Job, stored: Iterable[Record]) -> None:
    """A file outside the project is stored by its path, which has to stay as it is to be run."""
    known = any(record.target == job.target for record in stored)
    if job.origin == "target" and holds_home(job.target) and not known:
        raise ReprodbError(
            "The path of this case's file would be stored, and leads through a home folder. Move "
            "the file into the project, or name it as package.module:function."
        )


def _unused_device(context: Context, case_run: CaseRun, known: lineage.Lineage) -> str:
    """An accelerator that is here and has a golden, if no one chose the device."""
    if context.device or case_run.record.environment["device"] != "cpu":
        return ""
    recorded = sorted({str(golden.environment.get("device")) for golden in known.goldens} - {"cpu"})
    return next(filter(case_run.call.has_device, recorded), "")


def unused_tolerances(project: Project, record: Record) -> list[str]:
    """A project-wide pattern may be meant for other cases, but a case's own is a slip."""
    own = [t for t in project.tolerances(record.case) if t not in project.general]
    return [
        f"The tolerance for {tolerance.pattern!r} matches no tensor. "
        + suggest(tolerance.pattern, record.tensors)
        for tolerance in (*record.rules.tolerances, *own)
        if not any(map(tolerance.matches, record.tensors))
    ]


def replay_notes(record: Record) -> list[str]:
    if not record.replayed:
        return []
    return [f"Ran on the recorded values of {some(list(record.replayed))}, which differ here."]


def _save(context: Context, case_run: CaseRun, outcome: Outcome, store: Store) -> Record:
    golden = outcome.golden
    require_public_target(case_run.job, [golden] if golden else [])
    case_run.restore()
    run = case_run.complete(like=None if context.full else golden)
    if store.path != context.store.path:
        run = context.store.load(run)
    baseline = golden.acceptance if golden else ""
    run = dataclasses.replace(run, kind="run", verdict=outcome.verdict, baseline=baseline)
    return store.save(run).without_arrays()
