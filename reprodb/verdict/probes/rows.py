"""A comparison as one row of a probe's table."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from reprodb.schema.records import CHANGED, IDENTICAL
from reprodb.verdict.results import Comparison, Decision

Row = dict[str, Any]


def row(comparison: Comparison) -> Row:
    """Differences are fractions of a tensor's scale, for the worst one."""
    moved = (result for result in comparison.tensors if result.verdict != IDENTICAL)
    worst = max(moved, key=lambda r: (r.verdict == CHANGED, r.difference or 0), default=None)
    flips = _predictions(comparison.decisions)
    return {
        "verdict": comparison.verdict,
        "cause": comparison.cause,
        "tensor": worst.name if worst else None,
        "difference": worst.difference if worst else 0.0,
        "agreement": agreement(comparison.decisions),
        "predictions": flips.total if flips else None,
        "flipped": flips.flipped if flips else None,
        "margin": flips.margin if flips else None,
        "typical_margin": flips.typical if flips else None,
    }


def _predictions(decisions: Sequence[Decision]) -> Decision | None:
    return next((found for found in decisions if found.kind == "argmax"), None)


def agreement(decisions: Sequence[Decision]) -> float | None:
    """The share of predictions that did not flip."""
    flips = _predictions(decisions)
    if flips is None or not flips.total:
        return None
    return 1 - flips.flipped / flips.total


def lowest_agreement(rows: Iterable[Row]) -> float | None:
    return min((r["agreement"] for r in rows if r.get("agreement") is not None), default=None)
