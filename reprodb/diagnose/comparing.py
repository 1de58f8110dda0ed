"""`compare`: two implementations, or one case at two commits. No golden is read or written."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from reprodb.engine.case_run import CaseRun
from reprodb.engine.checking import require_tensors
from reprodb.engine.context import Context, Job
from reprodb.engine.outcome import Outcome, failure
from reprodb.engine.proving import Prover
from reprodb.errors import CaseError, ReprodbError
from reprodb.schema import dtypes
from reprodb.schema.links import Link
from reprodb.schema.records import CHANGED, Record
from reprodb.schema.tensor_ids import LOSS, Kind, TensorId
from reprodb.verdict.divergence import Location, locate
from reprodb.verdict.results import some
from reprodb.verdict.start_state import differing


class Side(NamedTuple):
    context: Context
    job: Job


@dataclass
class Pairing:
    """What the user says about how the two belong together."""

    implementations: bool = True  # or one model at two commits, whose initialisers count too
    by_hand: Mapping[str, str] = field(default_factory=dict)
    own_weights: bool = False


class _Concession(NamedTuple):
    """What the reference has to give up, so that the two can be compared."""

    outputs: Sequence[Link] = ()  # those that the candidate lacks
    source: Record | None = None
    rounded: Sequence[TensorId] = ()  # state that the candidate holds in a narrower dtype


def compare(name: str, reference: Side, candidate: Side, pairing: Pairing) -> Outcome:
    """The two never run at once, so they may share a process, a GPU and even a model."""
    if reference.job.script or candidate.job.script:
        return _scripts(name, reference, candidate, pairing)
    lone: list[TensorId] = []
    try:
        golden = _reference(reference, _Concession())
        found = _candidate(name, candidate, golden, pairing, may_ask=pairing.implementations)
        if isinstance(found, _Concession):
            lone = [output for link in found.outputs for output in link.new]
            golden = _reference(reference, found)
            by_hand = {old: new for old, new in pairing.by_hand.items() if new.strip()}
            pairing = dataclasses.replace(pairing, by_hand=by_hand)  # the rest is gone now
            found = _candidate(name, candidate, golden, pairing, may_ask=False)
    except ReprodbError as error:
        return failure(name, error, candidate.job.target)
    assert isinstance(found, Outcome)
    if lone:
        found.remarks.append(f"Not compared, since only the reference has them: {some(lone)}.")
    return found


def _scripts(name: str, reference: Side, candidate: Side, pairing: Pairing) -> Outcome:
    """Weights pair by name. Each reads its own batches, which it may split in its own way."""
    context, job = candidate
    try:
        old, new = reference.job.script, job.script
        if not (old and new and old.steps == new.steps) or pairing.by_hand:
            raise ReprodbError(
                "A script compares only with another of as many steps, and takes no --map. Give "
                "both as --script."
            )
        golden = _reference(reference, _Concession())
        with context.runner.case(job.ranks):
            try:
                run = CaseRun(context, job)
                return _against_script(name, run, golden, pairing)
            except CaseError as error:
                raise _blamed("candidate", error) from None
    except ReprodbError as error:
        return failure(name, error, job.target)


def _against_script(name: str, run: CaseRun, golden: Record, pairing: Pairing) -> Outcome:
    terms, actual = run.context.terms, run.record.without_arrays()
    require_tensors(terms, golden)
    if pairing.implementations:
        weights = [n for n in differing(golden, run.record) if n.kind is not Kind.INPUT]
        shared = [n for n in weights if n.kind is Kind.PARAM and not pairing.own_weights]
        run.start_from([], golden, shared)
        # A sum of losses is no other training than their mean, if the gradients are scaled to suit.
        left_out, own = frozenset([LOSS]), frozenset(weights) - {*shared}
        terms = dataclasses.replace(
            terms, left_out=left_out, own_state=own, paired=True, implementations=True
        )
    else:
        run.align(golden)
    outcome = Outcome(name, run.against(golden, terms=terms), run.job.target, actual=actual)
    outcome.reference = golden.without_arrays()
    if outcome.comparison.first_step == 1 and not pairing.implementations:
        outcome.first_difference = _first_difference(golden, run, outcome)
    return outcome


def _blamed(role: str, error: CaseError) -> CaseError:
    advice = ". To cast its inputs too, give candidate_dtype or --candidate-dtype."
    mixed = role == "candidate" and ("same dtype" in str(error) or "scalar type" in str(error))
    return CaseError(
        f"In the {role}: {error}{advice if mixed else ''}", error.details, error.raised_at
    )


def _reference(side: Side, concession: _Concession) -> Record:
    with side.context.runner.case(side.job.ranks):
        try:
            run = CaseRun(*side)
            run.start_from(concession.outputs, concession.source, concession.rounded)
            record = run.as_reference()
        except CaseError as error:
            raise _blamed("reference", error) from None
    # In process they share memory with the model, which the candidate may be about to change.
    return dataclasses.replace(record, arrays={k: a.copy() for k, a in record.arrays.items()})


def _candidate(
    name: str, side: Side, golden: Record, pairing: Pairing, may_ask: bool
) -> Outcome | _Concession:
    terms = dataclasses.replace(
        side.context.terms, implementations=pairing.implementations, own_weights=pairing.own_weights
    )
    with side.context.runner.case():
        try:
            run = CaseRun(*side)
            actual = run.record.without_arrays()
            require_tensors(terms, golden)
            prover = Prover(run, golden, terms, pairing.by_hand)
            if may_ask and not prover.refusal and any(asked := _concession(prover, run)):
                return asked
            outcome = Outcome(name, prover.verdict(), side.job.target, actual=actual)
            outcome.reference = golden.without_arrays()
            if outcome.verdict == CHANGED:
                outcome.first_difference = _first_difference(prover.golden, run, outcome)
        except CaseError as error:
            raise _blamed("candidate", error) from None
    return outcome


def _concession(prover: Prover, run: CaseRun) -> _Concession:
    old, trial = prover.old, prover.best
    lone = [name for name in old.outputs if name not in trial.guess.old_paired]
    held = ((n, f.dtype, run.record.state.get(n, f).dtype) for n, f in old.state.items())
    rounded = [
        name
        for name, theirs, ours in held
        if dtypes.is_float(theirs)
        and dtypes.is_float(ours)
        and ours != theirs
        and dtypes.coarsest(ours, theirs) == ours
        and name not in trial.kept
    ]
    source = run.call.built_state(rounded) if rounded else None
    return _Concession([Link({}, old.shapes([n])) for n in lone], source, rounded)


def _first_difference(golden: Record, run: CaseRun, outcome: Outcome) -> Location | None:
    found = locate(golden, run.traced(), outcome.comparison).tolerance
    if found and found.calls[1]:
        found.file, found.line = run.call.lines_of([found.module]).get(found.module, (None, None))
    return found
