"""The `batch` and `accumulate` probes: a batch against its own samples."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from reprodb.diagnose.probes.prober import (
    SKIPPED,
    Finding,
    Prober,
    Variant,
    located,
    lowest_agreement,
    row,
)
from reprodb.errors import Aborted, CaseError
from reprodb.schema.calls import Arrangement
from reprodb.schema.records import CHANGED, IDENTICAL, ROUNDING, Record, worst_of
from reprodb.schema.tensor_ids import Kind, TensorId, parse_id
from reprodb.verdict import bounds, difference
from reprodb.verdict.noise import NoiseModel
from reprodb.verdict.results import Comparison, some

_SIZES = (2, 8, 32)
_MAX_WEIGHTS = 64  # each takes two runs
_SCOPE = (
    "This judges the loss, not your own accumulation: to test that, `reprodb compare` it with one "
    "whole batch."
)


def unsplittable(prober: Prober) -> str:
    """Why the case cannot be run a few samples at a time, if it cannot."""
    if prober.job.script:
        return "A script makes its own batches. Compare two ways to run it: `compare --script`."
    layout = prober.layout
    if not layout["inputs"]:
        return 'No input has a batch dimension. If one should, set "batch_dim" in the case.'
    if layout["size"] < 2:
        return f"{layout['inputs'][0]} holds one sample. Give the case a batch of several."
    if not layout["smallest"]:
        return (
            f"The model does not run on a part of {', '.join(layout['inputs'])} "
            f'({layout["problem"]}). Set "batch_dim" in the case to say where the samples are.'
        )
    if layout["size"] < 2 * layout["smallest"]:
        return "The model needs two samples at a time. Give the case a batch of at least four."
    if layout["random"]:
        return (
            "The model draws random numbers, which depend on the batch's shape. Call .eval(), and "
            "run any lazy module once in the case."
        )
    return ""


def split(prober: Prober, size: int) -> Arrangement:
    return {"size": size, "outputs": prober.layout["outputs"]}


def _per_sample(prober: Prober) -> Callable[[TensorId], bool]:
    gradients = {parse_id(name).as_kind(Kind.INPUT_GRAD) for name in prober.layout["inputs"]}
    return lambda name: name.kind is Kind.OUTPUT or name in gradients


def batch(prober: Prober) -> Finding:
    if why := unsplittable(prober):
        return Finding(SKIPPED, why)
    layout = prober.layout
    smallest, total = layout["smallest"], layout["size"]
    alone, wanted = Variant(split(prober, smallest)), _per_sample(prober)
    rows = []
    for size in [*(size for size in _SIZES if smallest < size < total), total]:
        variant = Variant(split(prober, size))
        rows.append({"size": size, "padded": False, **row(prober.judge(alone, variant, wanted))})
    leaks = any(r["verdict"] == CHANGED and r["cause"] != "precision" for r in rows)
    if leaks and not layout["outputs"]:
        return Finding(SKIPPED, "No output has a batch dimension. Return one result per sample.")
    facts: dict[str, Any] = {"samples": total, "against": smallest, "sizes": rows, "leak": None}
    if leaks:
        facts["leak"] = _leak(prober, variant, rows)
    if layout["pad"]:
        tensors = prober.measured(variant).tensors
        shapes = {str(n): f.shape for n, f in tensors.items() if n.kind is Kind.OUTPUT}
        padded = prober.judge(variant, Variant({"pad_to": shapes}), wanted)
        rows.append({"size": total, "padded": True, **row(padded)})
    agreement = facts["agreement"] = lowest_agreement(rows)
    finding = Finding(worst_of(r["verdict"] for r in rows), "", facts=facts)
    finding.disagrees = agreement is not None and agreement < prober.options.min_agreement
    finding.message, finding.advice = _batch_words(finding, leaks)
    shaped = (n for n, f in prober.record.tensors.items() if n.kind is Kind.OUTPUT and f.shape)
    facts["not_compared"] = [name for name in shaped if name not in layout["outputs"]]
    if facts["not_compared"] and layout["outputs"]:
        names = some(facts["not_compared"])
        finding.message += f" Not compared, for want of one entry per sample: {names}."
    return finding


def _leak(prober: Prober, whole: Variant, rows: list[dict[str, Any]]) -> dict[str, Any] | None:
    layout = prober.layout
    try:
        with prober.run(whole) as run:
            found = run.call.leak(size=layout["smallest"], outputs=layout["outputs"])
            if found is None:  # every module keeps its samples apart, so it is the model's own code
                forward = any(r["tensor"] and r["tensor"].kind is Kind.OUTPUT for r in rows)
                found = {"module": "", "phase": "forward" if forward else "backward", "type": None}
            return located(run, [found])[0]
    except CaseError:  # there is no float64 run to locate it with
        return None


def _batch_words(finding: Finding, leaks: bool) -> tuple[str, str]:
    failing = [r for r in finding.facts["sizes"] if r["verdict"] == CHANGED]
    if leaks:
        return (
            "A sample's result depends on the others in its batch, by more than rounding.",
            "Look for batch norm in training mode (call .eval()), or a reduction or reshape over "
            "the batch dimension. If the samples lie along another, as they do without "
            'batch_first, set "batch_dim" in the case.',
        )
    if any(r["padded"] and r["cause"] != "precision" for r in failing):
        return (
            "Padding changes a sample's result, by more than rounding.",
            "Mask the padding in attention, pooling and normalisation.",
        )
    if failing:
        return (
            "The function is the same at every batch size, but its accuracy is markedly not.",
            "One size gets a less accurate kernel. The backend probe shows which switch avoids it.",
        )
    if finding.verdict == IDENTICAL:
        return "Each sample gives the same bits at every batch size.", ""
    message = "Samples do not affect each other: the batch's shape only changes the rounding."
    if finding.disagrees:
        return message + " But that flips predictions.", (
            "The flipped predictions are ties within rounding. Compute the last layers in a wider "
            "dtype, or evaluate at one batch size; the backend probe may find a switch that helps."
        )
    return message, "Compare with a tolerance, or keep one batch size where bits must match."


def accumulate(prober: Prober) -> Finding:
    if why := unsplittable(prober):
        return Finding(SKIPPED, why)
    layout = prober.layout
    smallest, total = layout["smallest"], layout["size"]
    if not any(name.is_gradient for name in prober.record.tensors):
        return Finding(SKIPPED, "Nothing in the case requires a gradient.")
    if not (layout["loss"] or layout["outputs"]):
        return Finding(SKIPPED, 'No output has a batch dimension. Give the case a "loss".')
    tried = []
    for reduction in ("sum", "mean") if layout["loss"] else ("",):
        whole, parts = (
            Variant({**split(prober, size), "reduction": reduction}) for size in (total, smallest)
        )
        try:
            comparison = prober.judge(whole, parts, lambda name: name.is_gradient)
        except Aborted:
            raise
        except CaseError as error:
            return Finding(SKIPPED, f"The loss cannot be taken of one sample. {error}")
        wide = _float64_difference(prober.measured(whole), prober.measured(parts))
        tried.append((not _adds_up(comparison), wide or 0.0, reduction or "sum", comparison, wide))
        if _adds_up(comparison):
            break
    wrong, _, reduction, comparison, wide = min(tried, key=lambda entry: entry[:2])
    brief = row(comparison)
    facts = {
        "samples": total,
        "reduction": None if wrong else reduction,
        "tensor": brief["tensor"],
        "difference": brief["difference"],
        "float64_difference": wide,
        "weights": None,
    }
    if layout["loss"] and smallest == 1 and total <= _MAX_WEIGHTS:
        even = [1.0 if reduction == "sum" else 1 / total] * total
        facts["weights"] = _weights(prober, whole, total) if wrong else even
    if not layout["outputs"] and _splits_itself(prober, whole, parts, total // smallest):
        message = "The model splits its batch and reduces the loss itself, so no part is judged."
        return Finding(SKIPPED, message, _SCOPE, facts)
    if wrong and facts["weights"]:
        return Finding(
            CHANGED,
            "The batch's gradient is neither the sum nor the mean of its samples' gradients: they "
            "add up only with uneven weights.",
            "The loss is divided by a count that varies between samples, such as unmasked tokens. "
            f"To accumulate it, sum it and divide once by the total. {_SCOPE}",
            facts,
        )
    if wrong:
        either = "neither the sum nor the mean" if layout["loss"] else "not the sum"
        return Finding(
            CHANGED,
            f"The batch's gradient is {either} of its samples' gradients, by more than rounding.",
            "Look for a loss divided by a count that varies between samples, such as unmasked "
            "tokens: sum it, and divide once by the total. If the batch probe found a leak, that "
            f"is the cause. {_SCOPE}",
            facts,
        )
    message = f"The batch's gradient is the {reduction} of its samples' gradients"
    allowed = bounds.summing_error(NoiseModel(prober.measured(whole)).precision, total)
    if comparison.verdict == CHANGED and (brief["difference"] or 0) > allowed:
        advice = "A kernel is at fault at one batch size. The backend probe may show which."
        return Finding(CHANGED, f"{message} in float64, but far from it as it runs.", advice, facts)
    if comparison.verdict == IDENTICAL:
        return Finding(IDENTICAL, f"{message}, to the bit.", _SCOPE, facts)
    advice = "The terms are only added in another order."
    if comparison.verdict == CHANGED:
        advice = "One of the two ways loses markedly more digits. Accumulate in a wider dtype."
    return Finding(ROUNDING, f"{message}, up to rounding.", f"{advice} {_SCOPE}", facts)


def _weights(prober: Prober, whole: Variant, samples: int) -> list[float] | None:
    try:
        with prober.run(whole) as run:
            return run.call.sample_weights(samples)
    except CaseError:  # there is no float64 run
        return None


def _splits_itself(prober: Prober, whole: Variant, parts: Variant, pieces: int) -> bool:
    """Whether it calls a module more often for the batch than for one piece."""
    counts = []
    for variant in (whole, parts):
        with prober.run(variant) as run:
            calls = run.call.usage()["calls"]
        counts.append(Counter(name for name, kind in calls if kind))
    return any(1 < count > counts[1][name] / pieces for name, count in counts[0].items())


def _adds_up(comparison: Comparison) -> bool:
    """Many small additions are less accurate than one large one, which is not the question."""
    return comparison.passed or comparison.cause == "precision"


def _float64_difference(whole: Record, parts: Record) -> float | None:
    noise, found = NoiseModel(whole), []
    for name, fingerprint in whole.tensors.items():
        apart = difference.distance(whole.array("witness", name), parts.array("witness", name))
        if name.is_gradient and apart is not None:
            found.append(min(apart / (noise.of(name, fingerprint).scale or 1), 1e300))
    return max(found, default=None)
