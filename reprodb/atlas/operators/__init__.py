"""One small case for each operator, dtype and kind of input: `reprodb.atlas.operators:gelu_bf16`.

summary.json, beside this package, says what each gave in every release of torch.
"""

from __future__ import annotations

from . import algebra, indexing, networks, pointwise, reductions, updates
from .rows import cases_of

CASES = cases_of(
    row
    for family in (pointwise, reductions, algebra, indexing, networks, updates)
    for row in family.ROWS
)
__all__ = list(CASES)

for _name, (_row, _dtype) in CASES.items():
    globals()[_name] = _row.function(_dtype, __name__)
