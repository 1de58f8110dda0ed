"""The verdict for a whole case, with its cause in a sentence."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from reprodb.schema import sketch
from reprodb.schema.records import (
    CHANGED,
    ERROR,
    IDENTICAL,
    ROUNDING,
    STALE,
    Record,
    Tolerance,
    same_sources,
)
from reprodb.verdict import difference, ranks
from reprodb.verdict.decisions import decisions
from reprodb.verdict.noise import TIE_EFFECT
from reprodb.verdict.notes import notes_on
from reprodb.verdict.results import Comparison, TensorResult, some
from reprodb.verdict.start_state import StateChanges, state_changes
from reprodb.verdict.tensor_judges import Judge

_MESSAGES = {
    "structure": "The results have other names, shapes, dtypes or integer values. Look for a "
    "changed architecture, a detach or a cast.",
    "nonfinite": "NaNs or infinities appeared, vanished or moved. Look for an overflow, a division "
    "by zero or a fully masked row.",
    "random": "The same seed now draws other random numbers. Call .eval(), or pass the randomness "
    "in as an input; if the draws matter to you, accept them.",
    "math": "The function itself changed: its float64 result moved too, so this is not rounding. "
    "Look at what changed in the code or its libraries.",
    "precision": "The function is the same, but is now computed markedly {}. Look for a cast, "
    "autocast, TF32 or another kernel.",
}
_UNWITNESSED = (
    "The results moved beyond tolerance. With no float64 witness to trust here, a changed function "
    "cannot be told from lost precision."
)
_UNSETTLED = (
    "Undecided: the results moved, but this case amplifies even float64's rounding, so a changed "
    "function cannot be told from a harmless one. Take fewer steps, or return an earlier result."
)
_NARROWED = (
    "Values now pass through float16 in a bfloat16 model. These inputs lose little by it, but "
    "float16 overflows above 65504 and drops digits below 6e-5. Look for a .half()."
)
_PORTABLE = "reprodb.portable_fill makes weights and inputs that are the same everywhere."


def identical(golden: Record, actual: Record) -> bool:
    """From hashes alone: the same start, and the same results."""
    old, new = (
        {
            n: (f.dtype, f.shape, f.sha256)
            for n, f in r.state.items()
            if not n.startswith("constant.")
        }
        for r in (golden, actual)
    )
    return old == new and golden.bits == actual.bits


def compare(golden: Record, actual: Record, tolerances: Sequence[Tolerance] = ()) -> Comparison:
    """Both records need their arrays unless they are `identical`.

    The case's own tolerances come before `tolerances`, which are the project's.
    """
    comparison = _compare(golden, actual, tolerances)
    if not comparison.passed:
        comparison.notes += ranks.notes(golden, actual)
    return comparison


def _compare(golden: Record, actual: Record, tolerances: Sequence[Tolerance]) -> Comparison:
    judge = Judge(golden, actual, [*actual.rules.tolerances, *tolerances])
    state = state_changes(golden, actual)
    reshaped = state.one_sided and golden.tensors.keys() != actual.tensors.keys()
    if state.edited and not (state.retyped or reshaped):
        return _stale(golden, actual, state.edited)
    if state.coarse and not (state.retyped or reshaped) and golden.bits != actual.bits:
        return _undecided(state.coarse, "and in 16 bits that moves results as much as a bug does")
    results = [judge.judge(name) for name in dict.fromkeys([*golden.tensors, *actual.tensors])]
    for name in golden.unmasked.keys() & actual.unmasked.keys():
        if golden.unmasked[name].shape == actual.unmasked[name].shape:
            results += [r for r in [judge.judge(name)] if r.verdict == CHANGED]
    comparison = Comparison(IDENTICAL, tensors=results)
    if all(result.verdict == IDENTICAL for result in results) and not state.retyped:
        return comparison
    comparison.verdict, comparison.decisions = ROUNDING, decisions(golden, actual)
    changed = [result for result in results if result.verdict == CHANGED]
    if changed and state.rounded and _could_be_ties(judge, changed):
        return _undecided(state.rounded, "which may have tipped a ReLU or pooling tie")
    if changed or state.retyped:
        comparison.verdict = CHANGED
        comparison.cause, comparison.message = _cause(judge, changed, state)
        comparison.first_step = _first_step(judge)
    elif _narrowed(judge, results):
        comparison.verdict, comparison.cause, comparison.message = CHANGED, "precision", _NARROWED
    for decision in comparison.decisions:
        if comparison.passed and decision.flipped and decision.kind in actual.rules.fail_on:
            comparison.verdict, comparison.cause = CHANGED, "structure"
            comparison.message = (
                f"The difference is only rounding, but the case fails on any {decision.kind} flip. "
                "Choose inputs further from a tie, or pin the environment."
            )
    uncounted = set(actual.rules.fail_on) - {decision.kind for decision in comparison.decisions}
    if comparison.passed and uncounted:
        comparison.verdict = ERROR
        comparison.message = (
            f"The case fails on {min(uncounted)} flips, but the golden holds nothing to count them "
            "by. Check that the case has such outputs or gradients, and record it again."
        )
    comparison.notes = notes_on(judge, comparison, state)
    return comparison


def _stale(golden: Record, actual: Record, names: list[str]) -> Comparison:
    message = f"The case no longer starts from the recorded values: {some(names)} changed."
    if golden.measurement and set(names) & set(golden.measurement.unstable):
        message += " They differ on every build: seed them, and avoid torch.empty."
    elif actual.origin == "pytest" and golden.environment == actual.environment:
        message += " If you did not edit them, seed the fixture that makes them."
    elif golden.environment.get("torch") != actual.environment.get("torch"):
        if same_sources(golden, actual):
            message += (
                " They were not replayed: they are too large to keep, are not random draws of "
                "the same distribution, or another package changed along with torch."
            )
        else:
            message += " Torch and the source both changed, so either may be the cause."
        message += f" {_PORTABLE}"
    return Comparison(STALE, message=message, stale=names)


def _undecided(names: list[str], why: str) -> Comparison:
    message = (
        f"Undecided: {some(names)} came out with other last bits here and could not be replayed, "
        f"{why}. {_PORTABLE}"
    )
    return Comparison(STALE, message=message, stale=names)


def _narrowed(judge: Judge, results: list[TensorResult]) -> bool:
    """A stray cast that costs range, not digits, and so never shows in a floor."""
    old, new = judge.old.facts, judge.new.facts
    appeared = new.also_float16 and not old.also_float16 and old.precision == "bfloat16"
    ours = any(r.verdict == ROUNDING and r.rule != "tolerance" for r in results)
    return appeared and ours and bool(old.witness)


def _could_be_ties(judge: Judge, changed: list[TensorResult]) -> bool:
    return judge.old.facts.has_kinks and all(
        r.name.startswith("grad.") and r.rule == "witness" and (r.error or 0) < TIE_EFFECT
        for r in changed
    )


def _cause(judge: Judge, changed: list[TensorResult], state: StateChanges) -> tuple[str, str]:
    if state.retyped:
        name = state.retyped[0]
        old, new = (
            f"{f.dtype}{f.shape}" for f in (judge.golden.state[name], judge.actual.state[name])
        )
        return "structure", (
            f"The model or its inputs have other dtypes or shapes: {name} went from {old} to "
            f"{new}. To keep a second dtype beside the first, record it with --dtype."
        )
    # Integer outputs that flip are a symptom when the floats beside them moved too.
    causes = {r.cause for r in changed if r.name not in judge.integers} or {"structure"}
    shapes_kept = all(r.name in judge.integers for r in changed if r.cause == "structure")
    if shapes_kept and "nonfinite" not in causes and _draws_changed(judge):
        return "random", _MESSAGES["random"]
    cause = next(c for c in ("structure", "nonfinite", "math", "precision") if c in causes)
    deciding = [result for result in changed if result.cause == cause]
    if cause == "precision":
        name = max(deciding, key=lambda result: result.severity).name
        old_floor, new_floor = (
            (r.tensors.get(name) or r.unmasked[name]).floor or 0
            for r in (judge.golden, judge.actual)
        )
        message = _MESSAGES[cause].format("better" if new_floor < old_floor else "worse")
        if judge.recast:
            message += f" Its narrowest dtype went from {judge.old.facts.precision}"
            message += f" to {judge.new.facts.precision}."
        return cause, message
    if cause == "math" and {result.name for result in deciding} <= set(judge.old.unsettled):
        return cause, _UNSETTLED
    witnessed = judge.old.facts.witness and judge.new.facts.witness
    return cause, _UNWITNESSED if cause == "math" and not witnessed else _MESSAGES[cause]


def _draws_changed(judge: Judge) -> bool:
    old, new = judge.old.facts.draws, judge.new.facts.draws
    if not (old and new):
        return False
    if old != new:  # other operators or arguments: torch's doing only if the code stood still
        releases = {record.environment.get("torch") for record in (judge.golden, judge.actual)}
        return len(releases) > 1 and same_sources(judge.golden, judge.actual)
    before = judge.golden.array("draws")
    apart = difference.subtract(before, judge.actual.array("draws"))
    return (
        before is not None and apart is not None and sketch.norm(apart) > 1e-5 * sketch.norm(before)
    )


def _first_step(judge: Judge) -> int | None:
    """The first training step at which the float64 loss curves part."""
    steps = judge.golden.rules.steps
    kind = "curve" if steps > sketch.SIZE else "witness"
    old, new = (record.array(kind, "loss") for record in (judge.golden, judge.actual))
    apart = difference.subtract(old, new)
    if not steps or apart is None or old is None:
        return None
    # Far below the verdict's allowance: a change shows in float64 long before it matters.
    parted = np.flatnonzero(np.abs(apart) > 1e-9 * sketch.norm(old) / math.sqrt(steps))
    return int(parted[0]) + 1 if parted.size else None
