"""Do runs of one training case part, and how much of its final loss is noise?"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from reprodb.schema.records import IDENTICAL
from reprodb.verdict.probes.finding import SKIPPED, Finding
from reprodb.verdict.probes.repeat import Series, cure_rows, judge_differing


def inapplicable(steps: int) -> Finding | None:
    if not steps:
        return Finding(SKIPPED, 'The case does not train. Give it "optimizer" and "steps".')
    return None


def _spread(losses: Sequence[float]) -> dict[str, float] | None:
    if not losses or not all(map(math.isfinite, losses)):
        return None
    return {
        "mean": statistics.fmean(losses),
        "min": min(losses),
        "max": max(losses),
        "spread": max(losses) - min(losses),
    }


def _first_step_apart(curves: list[list[float]]) -> int | None:
    for step, losses in enumerate(zip(*curves, strict=True), 1):
        if len({repr(loss) for loss in losses}) > 1:
            return step
    return None


def judge(series: Series, steps: int, nudged: Sequence[float]) -> Finding:
    """`nudged` has the final losses after last-bit changes to the start."""
    runs, curves = series.runs, series.repeats["losses"]
    first_step = _first_step_apart(curves)
    final_loss = _spread([curve[-1] for curve in curves])
    final_loss_nudged = _spread([curves[0][-1], *nudged]) if nudged else None
    facts = {
        "runs": runs,
        "steps": steps,
        "first_step": first_step,
        "final_loss": final_loss,
        "final_loss_nudged": final_loss_nudged,
        "distinct": series.repeats["distinct"],
        "float64_difference": series.float64_difference,
        "operator": series.operator,
        "cures": cure_rows(series),
    }
    spreads = [loss["spread"] for loss in (final_loss, final_loss_nudged) if loss]
    noise = f"A change of the final loss below {max(spreads):.1e} is noise." if any(spreads) else ""
    if series.repeats["distinct"] == 1:
        return Finding(IDENTICAL, f"{runs} runs of {steps} steps gave the same bits.", noise, facts)
    if first_step is None:
        message = f"{runs} runs have the same loss at every step, but not the same weights."
    else:
        message = f"The losses of {runs} runs first part at step {first_step} of {steps}."
    why = judge_differing(series)
    return Finding(why.verdict, f"{message} {why.message}", f"{noise} {why.advice}".strip(), facts)
