"""`record`: make a golden, unless it disagrees with the baseline and no one has accepted that."""

from __future__ import annotations

import dataclasses

from reprodb.compare import Comparison, identical, ranks
from reprodb.compare.noise import NoiseModel
from reprodb.compare.results import some
from reprodb.config import Project
from reprodb.errors import ReprodbError, StoreError, Unreadable
from reprodb.records import CHANGED, IDENTICAL, Record
from reprodb.store import lineage
from reprodb.store.lineage import Lineage
from reprodb.workflows.checking import replay_notes, unused_tolerances
from reprodb.workflows.outcome import Outcome, failure
from reprodb.workflows.trial import Context, Job, Trial, light

_GITHUB_WARNS = 50 * 2**20


def record_case(context: Context, job: Job, *, accept: bool = False, here: bool = False) -> Outcome:
    with context.runner.case(job.ranks):
        try:
            known = sound_lineage(context.project, job.label, accept and not here)
            return _record(context, job, known, accept, here)
        except ReprodbError as error:
            return failure(job.label, error, job.target)


def sound_lineage(project: Project, case: str, replacing: bool) -> Lineage:
    """A case's goldens with their data checked. Only a new baseline gets past damage."""
    known = lineage.read(project, case)
    for golden in (*known.baselines, *known.goldens):
        try:
            known.store.check_data(golden)
        except StoreError as error:
            known.damaged[golden.id] = error
    for problem in known.damaged.values():
        if isinstance(problem, Unreadable):
            raise problem
    if not replacing:
        known.require_sound()
    return known


def usable_baseline(known: Lineage) -> Record | None:
    return next((record for record in known.baselines if record.id not in known.damaged), None)


def _record(context: Context, job: Job, known: Lineage, accept: bool, here: bool) -> Outcome:
    trial, baseline = Trial(context, job), usable_baseline(known)
    comparison = Comparison(CHANGED if known.damaged else IDENTICAL)
    if baseline is not None:
        trial.align(baseline, known.goldens)
        comparison = trial.against(baseline)
        comparison.notes += replay_notes(trial.record)
    outcome = Outcome(
        job.label, comparison, job.target, baseline, "the baseline", light(trial.record)
    )
    current = known.exact(trial.record.environment)
    if current is not None and current.id in known.damaged:
        current = None
    # Accepting a whole suite must not promote a difference that was admitted for here alone.
    if accept and not job.named and (exception := exception_for(known, trial.record)):
        here = here or trial.against(exception).passed
    role = role_of(known, comparison, trial.record, accept=accept, here=here)
    if role is None:
        outcome.action = "refused"
        return outcome
    lacked_witness = current and current.measurement and current.measurement.witness_problem
    record = trial.complete(like=None if context.full or accept or lacked_witness else current)
    install(context.project, known, record, role, outcome)
    outcome.warnings = _warnings(outcome.saved or record, known)
    outcome.warnings += unused_tolerances(context.project, record)
    return outcome


def role_of(
    known: Lineage, comparison: Comparison, record: Record, *, accept: bool, here: bool
) -> str | None:
    """What `record` would be, given its comparison with the baseline. None if it is refused."""
    if not known.baselines or known.damaged or known.conflict:
        return "baseline"
    if comparison.passed:  # rounding never moves the baseline, or small steps could carry it away
        return "follower"
    if accept and not here:
        return "baseline"
    exception = exception_for(known, record)
    return "exception" if accept or (exception and identical(exception, record)) else None


def exception_for(known: Lineage, record: Record) -> Record | None:
    """The golden that was accepted with --here for this record's environment, if any."""
    golden = known.choose(record.environment)[0] if known.baselines else None
    sound = golden and golden.role == "exception" and golden.id not in known.damaged
    return golden if sound else None


def install(project: Project, known: Lineage, record: Record, role: str, outcome: Outcome) -> None:
    """Store `record` as the golden of its environment, and note in `outcome` what that did."""
    store, current = known.store, known.exact(record.environment)
    if role != "baseline" and current is not None and _says_the_same(current, record):
        outcome.action, outcome.saved = "unchanged", current
        return
    record = dataclasses.replace(
        record, kind="golden", role=role, verdict="", baseline="", keeps=[]
    )
    # Earlier names are carried along, so that pruning an old golden revives none before it.
    supersedes = {name for old in known.records for name in old.supersedes}
    past = {name for old in known.records for name in old.past_baselines}
    same_place = [r for r in known.records if r.environment == record.environment]
    supersedes.update(old.id for old in (*same_place, current) if old)
    if role == "baseline":
        record.keeps = sorted(
            golden.id
            for golden in known.goldens
            if golden.id not in supersedes | known.damaged.keys()
            and lineage.agree(project, store, record, golden)
        )
        supersedes.update({old.id for old in known.records} - set(record.keeps), known.damaged)
        for old in known.records:
            if old.role == "baseline":
                past.update((old.id, old.acceptance))
        past.update(known.damaged)
        outcome.retired = [g.id for g in known.goldens if g.id in supersedes and g is not current]
        outcome.action = "accepted" if known.baselines or known.damaged else "created"
    elif current is not None and current is known.baselines[0] and identical(current, record):
        # The same results from edited code: the baseline is refreshed, and nothing is accepted.
        record.role, record.baseline, record.keeps = "baseline", current.acceptance, current.keeps
        outcome.action = "updated"
    else:
        record.baseline = known.baselines[0].acceptance
        outcome.action = "accepted" if role == "exception" else "updated" if current else "added"
    record.supersedes, record.past_baselines = sorted(supersedes), sorted(past)
    outcome.saved = light(store.save(record))


def _says_the_same(golden: Record, record: Record) -> bool:
    def kept(r: Record) -> set[str]:
        return set(r.arrays or (r.data.arrays if r.data else ()))

    fields = ("sources", "rules", "target", "origin", "replayed")
    return (
        identical(golden, record)
        and all(getattr(golden, name) == getattr(record, name) for name in fields)
        and kept(record) <= kept(golden)
    )


def _warnings(record: Record, known: Lineage) -> list[str]:
    noise = NoiseModel(record)
    facts, warnings = noise.facts, ranks.disagreement(record)
    if facts.dropout:
        warnings.append(
            "Dropout is on, and its masks differ between devices and releases. Call .eval() on "
            "the model unless you mean to test training mode."
        )
    if facts.unstable:
        warnings.append(
            f"Each build gives other values for {some(facts.unstable)}, so checks will not be "
            "identical. Seed the generator that makes them, and avoid torch.empty."
        )
    if facts.repeats is False:
        warnings.append(
            "The case does not repeat: a second run gave other bits, so --bitwise will fail. Try "
            "torch.use_deterministic_algorithms(True), or one thread."
        )
    if facts.witness_problem:
        instead = (
            "The witness ran on the CPU" if facts.witness else "Per-dtype tolerances will apply"
        )
        warnings.append(f"{instead}, since {facts.witness_problem}.")
    if far := noise.far_tensors():
        warnings.append(
            f"Far from the float64 witness: {some(far)}. This golden may hold a kernel bug, or the "
            "model does something that float64 cannot follow. Per-dtype tolerances will apply, "
            "which miss small bugs. Look for code that branches on dtype, or try another release."
        )
    counted = (
        {key.partition("/")[0].rstrip("s") for key in record.data.arrays} if record.data else ()
    )
    for kind in record.rules.fail_on:
        if kind not in counted:
            warnings.append(f"The case fails on {kind} flips, but has no tensor to count them in.")
    if nonfinite := [name for name, fingerprint in record.tensors.items() if fingerprint.nan]:
        warnings.append(f"There are NaNs in {some(nonfinite)}.")
    if (
        record.data
        and known.store.data_path(record.case, record.data).stat().st_size > _GITHUB_WARNS
    ):
        warnings.append("The data file is over 50 MB, and GitHub refuses 100 MB. Use Git LFS.")
    return warnings
