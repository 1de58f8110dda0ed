"""When `check` and `record` look for a refactor, and what a proof does to their verdict."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from reprodb.schema.records import ERROR, STALE, Record
from reprodb.schema.script_steps import step_of
from reprodb.schema.terms import REFACTOR
from reprodb.verdict.refactors.structure import TABLES
from reprodb.verdict.results import SAME, UNKNOWN, Comparison


def worth_trying(golden: Record, actual: Record, by_name: Comparison) -> bool:
    """Whether other names, shapes or starting values may be all that is wrong."""
    was, now = ({n: f.bits for n, f in r.state.items() if step_of(n)} for r in (golden, actual))
    unpaired = (actual.script and was != now) or "world_size" in actual.environment
    if by_name.passed or by_name.verdict == ERROR or unpaired:
        return False
    both = {n: (old, actual.state[n]) for n, old in golden.state.items() if n in actual.state}
    if any(old.dtype != new.dtype and n.kind not in TABLES for n, (old, new) in both.items()):
        return False
    renamed = golden.tensors.keys() != actual.tensors.keys()
    renamed |= golden.state.keys() != actual.state.keys()
    return renamed or any(old.bits != new.bits for old, new in both.values())


def for_check(by_name: Comparison, proof: Comparison | None, allow: Collection[str]) -> Comparison:
    """The verdict stays as it is `by_name`, unless refactors are allowed and the proof decides."""
    if proof is None:
        return by_name
    if proof.verdict == STALE:
        decides = by_name.verdict != STALE  # or its own report has said it already
        note = proof.message if decides else ""
    elif proof.passed and proof.function != SAME:
        why = "no witness proves it" if proof.function == UNKNOWN else "only by your tolerance"
        decides, note = (
            False,
            f"Not shown to be a refactor. It passes on the old weights, but {why}.",
        )
    elif proof.function == UNKNOWN:
        decides, note = False, f"Not shown to be a refactor. {proof.message}"
    else:
        decides, note = True, proof.message and f"On the old weights: {proof.message}"
    if decides and REFACTOR in allow:
        return proof
    paired = None if proof.function == UNKNOWN else proof.refactor
    notes = [*by_name.notes, note] if note else by_name.notes
    return replace(by_name, function=proof.function, refactor=paired, notes=notes)
