"""The `accumulate` probe: a batch's gradient against those of its samples, added up."""

from __future__ import annotations

import contextlib
from collections import Counter

from reprodb.engine.side import Side
from reprodb.errors import Aborted, CaseError
from reprodb.probes.batch import split, unsplittable
from reprodb.probes.prober import Prober
from reprodb.verdict.probes.accumulate import (
    Accumulation,
    Attempt,
    adds_up,
    has_weights,
    inapplicable,
    judge,
)
from reprodb.verdict.probes.finding import Finding


def probe(prober: Prober) -> Finding:
    if skipped := unsplittable(prober) or inapplicable(prober.layout, prober.record):
        return skipped
    layout = prober.layout
    found = Accumulation(layout, [])
    # With no loss to reduce, the outputs are joined, and the default weighting sums over them.
    reductions = ("sum", "mean") if layout["loss"] else ("",)
    for reduction in reductions:
        whole = prober.side({**split(prober, layout["size"]), "reduction": reduction})
        parts = prober.side({**split(prober, layout["smallest"]), "reduction": reduction})
        try:
            comparison = prober.judge(whole, parts, lambda name: name.is_gradient)
        except Aborted:
            raise
        except CaseError as error:
            found.problem = str(error)
            return judge(found)
        records = prober.measured(whole), prober.measured(parts)
        attempt = Attempt(reduction or "sum", comparison, *records)
        found.attempts.append(attempt)
        if adds_up(attempt):
            break
    if has_weights(layout) and not adds_up(attempt):
        with contextlib.suppress(CaseError), prober.run(whole) as run:  # it may lack float64
            found.fit = run.call.sample_weights(layout["size"])
    if not layout["outputs"]:
        found.calls = _module_calls(prober, whole), _module_calls(prober, parts)
    return judge(found)


def _module_calls(prober: Prober, side: Side) -> Counter[str]:
    with prober.run(side) as run:
        calls = run.call.usage()["calls"]
    return Counter(name for name, kind in calls if kind)
