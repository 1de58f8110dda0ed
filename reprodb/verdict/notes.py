"""What a reader should know beside a verdict: what was allowed for, and what was not seen."""

from __future__ import annotations

import math

from reprodb.verdict.results import Comparison, some
from reprodb.verdict.start_state import StateChanges
from reprodb.verdict.tensor_judges import Judge

_WITNESSED = ("witness", "floor", "peak")


def notes_on(judge: Judge, comparison: Comparison, state: StateChanges) -> list[str]:
    notes = []
    fallback = [result.name for result in comparison.tensors if result.rule == "dtype"]
    if fallback:
        problems = [side.facts.witness_problem for side in (judge.old, judge.new)]
        why = next(filter(None, problems), "the witness is too far from the native run to trust")
        if judge.old.facts.precision == "float64" and not any(problems):
            why = "nothing is wider than float64"
        notes.append(
            f"Judged by the per-dtype tolerance, since {why}: {some(fallback)}. "
            "That misses small bugs."
        )
    for side, record in ((judge.old, judge.golden), (judge.new, judge.actual)):
        if side.facts.witness not in ("", record.environment.get("device")):
            notes.append(f"The witness ran on the CPU, since {side.facts.witness_problem}.")
    if judge.less_accurate and comparison.passed:
        name = max(judge.less_accurate, key=lambda n: abs(math.log(judge.less_accurate[n] or 1e-3)))
        ratio = judge.less_accurate[name]
        change = f"{ratio:.0f} times less" if ratio > 1 else "markedly more"
        notes.append(f"{name} is {change} accurate than it was, but still has 4 good digits.")
    if judge.nudged and comparison.passed and not (state.rounded or state.constants):
        moved = set(judge.nudged)
        nudged = [r.name for r in comparison.tensors if r.name in moved and r.rule in _WITNESSED]
        if nudged:
            notes.append(
                f"The float64 result of {some(nudged, 2)} moved too, though by less than float32 "
                "rounding of its norm. A rounded constant does that, and so does a change that "
                "nearly cancels or touches only the smallest elements."
            )
    if judge.old.adrift and comparison.passed:
        notes.append(
            "Judged loosely, since rounding steers them and the loss ignores them: "
            f"{some(sorted(judge.old.adrift), 2)}."
        )
    draws = judge.old.facts.draws, judge.new.facts.draws
    if all(draws) and draws[0] != draws[1] and comparison.cause == "math":
        notes.append("It calls other random operators now, which may be all that moved it.")
    if judge.excused and comparison.passed:
        notes.append(
            f"{some(judge.excused, 2)} moved as much as a ReLU or pooling tie can, and such ties "
            "cannot be seen under torch.compile. Check the model without it to rule out a kernel."
        )
    if judge.across_tf32 and comparison.passed:
        notes.append("One side may use TF32, so its lower precision was allowed for.")
    ties = [f"{r.name}: {r.detail}" for r in comparison.tensors if r.rule == "tie"]
    if ties:
        notes.append(
            f"A near-tie fell the other way, and float64 agrees on both sides. {some(ties, 2)}."
        )
    elif judge.tied and comparison.passed and judge.old.facts.precision == "float32":
        jumped = [r.name for r in comparison.tensors if (r.difference or 0) > 1e-4]
        if jumped:
            notes.append(f"A ReLU, pooling or top-k tie fell the other way, moving {some(jumped)}.")
    gone, new = (
        sorted(f.sha256 for name, f in one.tensors.items() if name not in other.tensors)
        for one, other in ((judge.golden, judge.actual), (judge.actual, judge.golden))
    )
    if gone and gone == new:
        notes.append("The tensors that appeared have the bits of those that vanished: a rename.")
    if judge.new.facts.dropout != judge.old.facts.dropout:
        notes.append(f"Dropout is now {'on' if judge.new.facts.dropout else 'off'}: check .eval().")
    if state.rounded:
        notes.append(f"These were built with other last bits: {some(state.rounded)}.")
    if state.constants and not comparison.passed:
        notes.append(f"Tensors that the model holds changed too: {some(state.constants)}.")
    if False in (judge.old.facts.repeats, judge.new.facts.repeats):
        notes.append("This case differs from run to run, so other bits are to be expected.")
    return list(dict.fromkeys(notes))
