"""Is a batch's gradient the sum, or the mean, of its samples' gradients?"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from reprodb.schema.calls import BatchLayout, SampleWeights
from reprodb.schema.records import CHANGED, IDENTICAL, ROUNDING, Record
from reprodb.verdict import bounds, difference
from reprodb.verdict.noise import NoiseModel
from reprodb.verdict.probes.finding import SKIPPED, Finding
from reprodb.verdict.probes.rows import row
from reprodb.verdict.results import Comparison

_MAX_WEIGHTS = 64  # each takes two runs
_SCOPE = (
    "This judges the loss, not your own accumulation: to test that, `reprodb compare` it with one "
    "whole batch."
)


@dataclass
class Attempt:
    """The samples' gradients, joined in one way, against the batch's."""

    reduction: str  # "sum" or "mean"
    comparison: Comparison
    whole: Record
    parts: Record


@dataclass
class Accumulation:
    layout: BatchLayout
    attempts: list[Attempt]
    problem: str | None = None  # what the loss raised on a part of the batch
    fit: SampleWeights | None = None
    # How often each module is called for the batch, and for all its pieces together.
    calls: tuple[Counter[str], Counter[str]] | None = None


def inapplicable(layout: BatchLayout, record: Record) -> Finding | None:
    """For a case that the batch probe applies to."""
    if not any(name.is_gradient for name in record.tensors):
        return Finding(SKIPPED, "Nothing in the case requires a gradient.")
    if not (layout["loss"] or layout["outputs"]):
        return Finding(SKIPPED, 'No output has a batch dimension. Give the case a "loss".')
    return None


def adds_up(attempt: Attempt) -> bool:
    """Many small additions are less accurate than one large one, which is not the question."""
    return attempt.comparison.passed or attempt.comparison.cause == "precision"


def has_weights(layout: BatchLayout) -> bool:
    """Whether the finding gives each sample's weight."""
    return layout["loss"] and layout["smallest"] == 1 and layout["size"] <= _MAX_WEIGHTS


def _float64_difference(attempt: Attempt) -> float | None:
    whole, parts = attempt.whole, attempt.parts
    noise, found = NoiseModel(whole), []
    for name, fingerprint in whole.tensors.items():
        apart = difference.distance(whole.array("witness", name), parts.array("witness", name))
        if name.is_gradient and apart is not None:
            found.append(min(apart / (noise.of(name, fingerprint).scale or 1), 1e300))
    return max(found, default=None)


def _nearest(attempts: Sequence[Attempt]) -> Attempt:
    candidates = [attempt for attempt in attempts if adds_up(attempt)] or attempts
    return min(candidates, key=lambda attempt: _float64_difference(attempt) or 0.0)


def _weights(found: Accumulation, attempt: Attempt) -> list[float] | None:
    samples, fit = found.layout["size"], found.fit
    if not has_weights(found.layout):
        return None
    if adds_up(attempt):
        even = 1.0 if attempt.reduction == "sum" else 1 / samples
        return [even] * samples
    if fit is not None and fit["determined"] and bounds.witnesses_agree(fit["residual"]):
        return fit["weights"]
    return None


def _splits_itself(found: Accumulation) -> bool:
    """Whether it calls a module more often for the batch than for one piece."""
    if found.calls is None:
        return False
    whole, parts = found.calls
    pieces = found.layout["size"] // found.layout["smallest"]
    return any(count > 1 and count > parts[name] / pieces for name, count in whole.items())


def judge(found: Accumulation) -> Finding:
    if found.problem is not None:
        return Finding(SKIPPED, f"The loss cannot be taken of one sample. {found.problem}")
    attempt, samples = _nearest(found.attempts), found.layout["size"]
    brief = row(attempt.comparison)
    facts = {
        "samples": samples,
        "reduction": attempt.reduction if adds_up(attempt) else None,
        "tensor": brief["tensor"],
        "difference": brief["difference"],
        "float64_difference": _float64_difference(attempt),
        "weights": _weights(found, attempt),
    }
    if _splits_itself(found):
        message = "The model splits its batch and reduces the loss itself, so no part is judged."
        return Finding(SKIPPED, message, _SCOPE, facts)
    if not adds_up(attempt) and facts["weights"]:
        return Finding(
            CHANGED,
            "The batch's gradient is neither the sum nor the mean of its samples' gradients: they "
            "add up only with uneven weights.",
            "The loss is divided by a count that varies between samples, such as unmasked tokens. "
            f"To accumulate it, sum it and divide once by the total. {_SCOPE}",
            facts,
        )
    if not adds_up(attempt):
        either = "neither the sum nor the mean" if found.layout["loss"] else "not the sum"
        return Finding(
            CHANGED,
            f"The batch's gradient is {either} of its samples' gradients, by more than rounding.",
            "Look for a loss divided by a count that varies between samples, such as unmasked "
            "tokens: sum it, and divide once by the total. If the batch probe found a leak, that "
            f"is the cause. {_SCOPE}",
            facts,
        )
    message = f"The batch's gradient is the {attempt.reduction} of its samples' gradients"
    if attempt.comparison.verdict == IDENTICAL:
        return Finding(IDENTICAL, f"{message}, to the bit.", _SCOPE, facts)
    allowed = bounds.summing_error(NoiseModel(attempt.whole).precision, samples)
    if attempt.comparison.passed:
        advice = "The terms are only added in another order."
    elif (brief["difference"] or 0) > allowed:
        advice = "A kernel is at fault at one batch size. The backend probe may show which."
        return Finding(CHANGED, f"{message} in float64, but far from it as it runs.", advice, facts)
    else:
        advice = "One of the two ways loses markedly more digits. Accumulate in a wider dtype."
    return Finding(ROUNDING, f"{message}, up to rounding.", f"{advice} {_SCOPE}", facts)
