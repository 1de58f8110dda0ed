"""Which old values a new model may be given, and which of its own show an edit.

A refactor may draw its weights in another order. It may not draw them from another distribution,
or build another mask or table.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import numpy as np

from reprodb.schema import dtypes
from reprodb.schema.records import Record
from reprodb.schema.tensor_ids import TensorId
from reprodb.verdict import difference, thresholds
from reprodb.verdict.difference import Stored
from reprodb.verdict.refactors.structure import TABLES
from reprodb.verdict.replay import drawn_alike
from reprodb.verdict.start_state import within_rounding

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def may_be_given(
    old: Record, built: Record, name: TensorId, drawn: Collection[str], rivals: bool
) -> bool:
    """A table stays the model's own, so that the results show what an edit to it does."""
    if name.kind not in TABLES or name in drawn or (rivals and name.endswith(_STATISTICS)):
        return True
    before, after = (difference.state(record, name) for record in (old, built))
    if before.values is None or after.values is None:
        return False
    if before.fingerprint.dtype == after.fingerprint.dtype:
        return within_rounding(before, after)
    if not (rivals and all(dtypes.is_float(side.fingerprint.dtype) for side in (before, after))):
        return False
    step = dtypes.epsilon(dtypes.coarsest(before.fingerprint.dtype, after.fingerprint.dtype))
    return np.allclose(before.floats(), after.floats(), rtol=step, atol=0, equal_nan=True)


def edited(
    old: Record, built: Record, names: Sequence[TensorId], drawn: Collection[str]
) -> list[TensorId]:
    """Of state with other bits, that which neither rounding nor another draw explains.

    A script's weights often come from a checkpoint, which can look just like a draw. So it must
    start from the same numbers.
    """
    found, spreads = [], {}
    for name in names:
        before, after = (difference.state(record, name) for record in (old, built))
        if before.values is None or after.values is None:
            found.append(name)
        elif before.fingerprint.dtype != after.fingerprint.dtype:
            if not _same_mask(before, after):
                found.append(name)
        elif within_rounding(before, after):
            continue
        elif name in drawn and not old.script and _another_draw(before, after):
            spreads[name] = _spread_error(before, after)
        else:
            found.append(name)
    # One edit often scales many tensors, each too slightly to tell alone.
    if abs(sum(spreads.values())) > thresholds.DRAW_ERRORS * math.sqrt(len(spreads)):
        found += spreads
    return found


def _same_mask(before: Stored, after: Stored) -> bool:
    """In another dtype. Booleans may mark what to keep or what to hide."""
    old, new = before.floats(), after.floats()
    if "bool" not in (before.fingerprint.dtype, after.fingerprint.dtype):
        return np.array_equal(old, new, equal_nan=True)
    two_valued = all(np.unique(side).size <= 2 for side in (old, new))
    return two_valued and np.unique((old != 0) == (new != 0)).size <= 1


def _another_draw(before: Stored, after: Stored) -> bool:
    """Where they differ, the two must be unrelated samples of one distribution."""
    assert before.values is not None and after.values is not None
    moved = before.values != after.values
    apart = [
        side._replace(values=values[moved])
        for side, values in ((before, before.values), (after, after.values))
    ]
    if not (drawn_alike(before, after) and drawn_alike(*apart)):
        return False
    old, new = (side.finite() for side in apart)
    if old.size >= thresholds.SAME_DRAW_LEAST and old.std() and new.std():
        by_chance = min(thresholds.SAME_DRAW, thresholds.DRAW_ERRORS / math.sqrt(old.size))
        if np.corrcoef(old, new)[0, 1] > by_chance:
            return False
    bounds = [np.ptp(sample) / 2 for sample in (old, new)]
    narrow = (np.ptp(sample) / 2 < thresholds.UNIFORM_CREST * sample.std() for sample in (old, new))
    uniform = old.size >= thresholds.UNIFORM_LEAST and dtypes.is_float(before.fingerprint.dtype)
    if uniform and any(narrow):
        allowed = thresholds.BOUND_STEPS / old.size + 2 * dtypes.epsilon(before.fingerprint.dtype)
        return bool(abs(bounds[0] - bounds[1]) <= allowed * max(bounds))
    return True


def _spread_error(before: Stored, after: Stored) -> float:
    """How far the mean square grew, in standard errors."""
    old, new = (np.square(side.finite()) for side in (before, after))
    error = math.sqrt((old.var() + new.var()) / old.size)
    return (
        float(new.mean() - old.mean()) / error
        if error and old.size >= thresholds.DRAW_LEAST
        else 0.0
    )


def looks_drawn(old: Record, name: TensorId) -> bool:
    """Whether there are enough values for their distribution to show an edit."""
    return old.state[name].numel >= thresholds.DRAW_LEAST
