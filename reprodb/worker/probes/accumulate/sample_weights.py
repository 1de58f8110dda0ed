"""The weights under which the gradients of a batch's samples add up to the batch's."""

from __future__ import annotations

import copy
import functools
from typing import Any

import numpy as np

from reprodb.schema.calls import SampleWeights
from reprodb.worker.case.function import FunctionCase
from reprodb.worker.measure import statistics
from reprodb.worker.probes.arrangement import arrange
from reprodb.worker.witness import runs


def _gradients(loaded: FunctionCase, **how: Any) -> dict[Any, Any]:
    part = copy.copy(loaded)
    part.arrange = functools.partial(arrange, reduction="sum", **how)
    results, _ = runs.witness(part, runs.observed(part), adopt=False, device=None)
    return {n: statistics.summarise(t).sketch for n, t in results.items() if n.is_gradient}


def fit(loaded: FunctionCase, samples: int) -> SampleWeights | None:
    """By least squares on float64 sketches, which are linear. None if one is not finite."""
    whole = _gradients(loaded, size=samples)
    parts = (_gradients(loaded, size=1, only=index) for index in range(samples))
    terms = np.stack(
        [np.concatenate([p.get(n, 0 * s) for n, s in whole.items()]) for p in parts], 1
    )
    total = np.concatenate(list(whole.values()))
    if not (np.isfinite(terms).all() and np.isfinite(total).all()):
        return None
    weights, _, rank, _ = np.linalg.lstsq(terms, total, rcond=None)
    residual = np.linalg.norm(terms @ weights - total) / (np.linalg.norm(total) or 1)
    # With no more numbers than samples, some weights always fit.
    determined = rank < np.count_nonzero(total) and rank == np.count_nonzero(terms.any(0))
    return {
        "weights": weights.tolist(),
        "residual": float(residual),
        "determined": bool(determined),
    }
