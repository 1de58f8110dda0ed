"""Did two runs start from the same weights, buffers and inputs?"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from reprodb.schema import dtypes, sketch
from reprodb.schema.records import Record, same_bits
from reprodb.verdict import difference
from reprodb.verdict.difference import Stored

# Seeded randn differs between instruction sets by 1.5 epsilons overall, and 28 at worst.
_OVERALL, _AT_WORST = 4, 64
_EPSILON = dtypes.epsilon("float32")


@dataclass
class StateChanges:
    retyped: list[str] = field(default_factory=list)  # another dtype, or a weight's shape
    edited: list[str] = field(default_factory=list)
    rounded: list[str] = field(default_factory=list)
    coarse: list[str] = field(default_factory=list)  # 16-bit, and apart by a few last bits
    one_sided: list[str] = field(default_factory=list)  # weights or buffers added or removed
    constants: list[str] = field(default_factory=list)  # edited, but the results decide


def differing(golden: Record, actual: Record) -> list[str]:
    """State that both have, in the same shape and dtype, with other values."""
    return [
        name
        for name, new in actual.state.items()
        if (old := golden.state.get(name))
        and (old.dtype, old.shape) == (new.dtype, new.shape)
        and old.sha256 != new.sha256
    ]


def state_changes(golden: Record, actual: Record) -> StateChanges:
    found = StateChanges()
    for name in dict.fromkeys([*golden.state, *actual.state]):
        old, new = golden.state.get(name), actual.state.get(name)
        if old and new and same_bits(old, new):
            continue
        is_input, is_constant = name.startswith("input"), name.startswith("constant.")
        if not (old and new):
            if not is_constant:
                (found.edited if is_input else found.one_sided).append(name)
        elif (old.dtype, old.shape) != (new.dtype, new.shape):
            if not is_constant:
                reshaped = old.dtype == new.dtype and not name.startswith("param.")
                (found.edited if reshaped else found.retyped).append(name)
        elif within_rounding(difference.state(golden, name), difference.state(actual, name)):
            (found.coarse if dtypes.epsilon(old.dtype) > _EPSILON else found.rounded).append(name)
        else:
            (found.constants if is_constant else found.edited).append(name)
    return found


def within_rounding(golden: Stored, actual: Stored, slack: float = 1) -> bool:
    """Whether two builds differ only as float32 arithmetic on another machine would make them."""
    old, new = golden.fingerprint, actual.fingerprint
    if not dtypes.is_float(old.dtype) or old.nonfinite != new.nonfinite:
        return False
    if golden.values is None or actual.values is None:
        apart = difference.between(golden, actual)
        # Rounding to 16 bits turns a rare float32 difference into a whole step.
        allowed = max(_OVERALL * _EPSILON, dtypes.epsilon(old.dtype) / 16)
        # Capped at a typical element of 8, so that mask values cannot inflate it.
        scale = min(old.norm or 0.0, golden.count**0.5 * 8)
        return apart is not None and apart.worst_at is None and apart.norm <= allowed * scale
    before, after = golden.floats(), actual.floats()
    finite = np.isfinite(before)
    before, after = before[finite], after[finite]
    moved = before != after
    if not moved.any():
        return True
    epsilon = min(dtypes.epsilon(old.dtype), _EPSILON)
    with np.errstate(over="ignore"):
        if epsilon < _EPSILON and (before.astype(np.float32) == before).all():
            epsilon = _EPSILON  # drawn in float32, then widened
        sizes, gaps = np.abs(before[moved]), np.abs(after[moved] - before[moved])
    ordinary = np.abs(before[np.abs(before) < dtypes.MASK_BEYOND])
    typical = float(np.median(ordinary)) if ordinary.size else 0.0
    steps = slack * epsilon * np.maximum(sizes, typical)
    allowed_gaps = _AT_WORST * steps
    if dtypes.epsilon(old.dtype) <= _EPSILON:
        if not (gaps <= allowed_gaps).all():
            return False
        return sketch.norm(gaps / steps) <= max(_AT_WORST, _OVERALL * before.size**0.5)
    rare = moved.sum() <= 1 + before.size // 100
    return bool(rare and (gaps <= allowed_gaps + dtypes.epsilon(old.dtype) * sizes).all())
