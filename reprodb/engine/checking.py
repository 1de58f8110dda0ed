"""`check`: run a case and compare it with its golden."""

from __future__ import annotations

import dataclasses

from reprodb.engine import lineage
from reprodb.engine.case_run import CaseRun, Context, Job, light
from reprodb.engine.outcome import Outcome, failure
from reprodb.errors import ReprodbError
from reprodb.goldens.cautions import unused_tolerances
from reprodb.schema.records import Record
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
            outcome.warnings = unused_tolerances(context.project, case_run.record)
            outcome.actual, outcome.bitwise = light(case_run.record), bitwise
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
    comparison = case_run.against(golden)
    comparison.notes += replay_notes(case_run.record)
    if not comparison.passed and any(
        g.role == "exception" and g is not golden for g in known.goldens
    ):
        comparison.notes.append(
            "A difference accepted with --here holds for that environment only."
        )
    return Outcome(job.label, comparison, job.target, golden, why)


def replay_notes(record: Record) -> list[str]:
    if not record.replayed:
        return []
    return [f"Ran on the recorded values of {some(list(record.replayed))}, which differ here."]


def _save(context: Context, case_run: CaseRun, outcome: Outcome, store: Store) -> Record:
    golden = outcome.golden
    run = case_run.complete(like=None if context.full else golden)
    if store.path != context.store.path:
        run = context.store.load(run)
    baseline = golden.acceptance if golden else ""
    run = dataclasses.replace(run, kind="run", verdict=outcome.verdict, baseline=baseline)
    return light(store.save(run))
