"""What the rule has to allow for in records that an earlier release of reprodb made.

`records.unknown_to` names the tensors that such a golden lacks.
"""

from __future__ import annotations

from reprodb import environments
from reprodb.schema import dtypes
from reprodb.schema.records import Measurement, Record


def tf32_applied(record: Record, facts: Measurement) -> set[str]:
    """The switches under which TF32 ran. Where that was not seen, all that allowed it."""
    if facts.tf32 is None:
        return set(environments.allowed_tf32(record.environment))
    return set(facts.tf32)


def jitter_counts(record: Record, facts: Measurement) -> bool:
    """The first edition also flipped bits that are coarser than any rounding in the run."""
    if record.edition >= 1:
        return True
    floats = (f.dtype for f in record.state.values() if dtypes.is_float(f.dtype))
    return dtypes.coarsest(facts.precision, *floats) == facts.precision


def may_hold_an_earlier_witness(golden: Record) -> bool:
    """The first edition refreshed a baseline after an edit without measuring it again."""
    return golden.edition == 0 and golden.role == "baseline" and bool(golden.baseline)
