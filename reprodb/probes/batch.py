"""The `batch` probe: a batch against its own samples."""

from __future__ import annotations

from typing import Any

from reprodb.engine.side import Side
from reprodb.errors import CaseError
from reprodb.probes.prober import Prober, located
from reprodb.schema.calls import Arrangement
from reprodb.schema.tensor_ids import Kind, TensorId, parse_id
from reprodb.verdict.probes.batch import Batches, inapplicable, judge, leaks, place_of_leak
from reprodb.verdict.probes.finding import Finding

_SIZES = (2, 8, 32)


def unsplittable(prober: Prober) -> Finding | None:
    return inapplicable(None if prober.job.script else prober.layout)


def split(prober: Prober, size: int) -> Arrangement:
    return {"size": size, "outputs": prober.layout["outputs"]}


def probe(prober: Prober) -> Finding:
    if skipped := unsplittable(prober):
        return skipped
    layout = prober.layout
    smallest, total = layout["smallest"], layout["size"]
    input_gradients = {parse_id(name).as_kind(Kind.INPUT_GRAD) for name in layout["inputs"]}

    def per_sample(name: TensorId) -> bool:
        return name.kind is Kind.OUTPUT or name in input_gradients

    alone, whole = prober.side(split(prober, smallest)), prober.side(split(prober, total))
    outputs = [n for n, f in prober.record.tensors.items() if n.kind is Kind.OUTPUT and f.shape]
    found = Batches(layout, {}, outputs)
    for size in _SIZES:
        if smallest < size < total:
            found.sizes[size] = prober.judge(alone, prober.side(split(prober, size)), per_sample)
    found.sizes[total] = prober.judge(alone, whole, per_sample)
    if leaks(found.sizes):
        if not layout["outputs"]:  # with no result per sample, there is no more to measure
            return judge(found, prober.options.min_agreement)
        found.leak = _leak(prober, whole, found)
    if layout["pad"]:
        tensors = prober.measured(whole).tensors
        shapes = {str(n): f.shape for n, f in tensors.items() if n.kind is Kind.OUTPUT}
        found.padded = prober.judge(whole, prober.side({"pad_to": shapes}), per_sample)
    return judge(found, prober.options.min_agreement)


def _leak(prober: Prober, whole: Side, found: Batches) -> dict[str, Any] | None:
    try:
        with prober.run(whole) as run:
            leak = run.call.leak(size=found.layout["smallest"], outputs=found.layout["outputs"])
            return located(run, [place_of_leak(found.sizes, leak)])[0]
    except CaseError:  # there is no float64 run to locate it with
        return None
