"""Operators that are shown to be at fault with no second environment to compare with."""

from __future__ import annotations

import contextlib
from pathlib import Path

from reprodb.diagnose.explain.first_operator import Operator
from reprodb.engine.run import Run
from reprodb.schema.calls import Audit
from reprodb.verdict.divergence import Location
from reprodb.verdict.probes.backend import miscompiled_phase
from reprodb.verdict.probes.operators import faults, is_nonfinite
from reprodb.verdict.results import some


def compiled(run: Run) -> Operator | None:
    """The operator behind a fault that only torch.compile has."""
    found = run.call.compiled_fault()
    if found is None:
        return None
    phase = miscompiled_phase(found)
    if phase is None or not found["operators"]:
        return None
    first, *rest = found["operators"]
    detail = f"gives another result in the {phase} pass when torch.compile compiles it"
    if rest:
        detail += f" together with {some(rest)}"
    if file := found["file"]:
        with contextlib.suppress(ValueError):
            file = Path(file).relative_to(run.context.project.root).as_posix()
        detail += f", {file.rpartition('-packages/')[2]}:{found['line']}"
    return Operator(first, None, detail)


def inaccurate(audit: Audit, at: Location | None) -> Operator | None:
    """What the audit faults where the case first differs, or anywhere if no module does.

    The audit keeps only an operator's worst call, which may be in another module of that class.
    """
    faulty = faults(audit)
    if at is not None:
        alike = (
            e for e in faulty if e["module"] == at.module or (at.type and e["type"] == at.type)
        )
        faulty = sorted(alike, key=lambda e: (e["module"] != at.module, e["phase"] != at.phase))
    if not faulty:
        return None
    worst = faulty[0]
    error = f"by {worst['epsilons']:,.0f} {worst['dtype']} epsilons"
    if is_nonfinite(worst):
        error = "by a NaN or Inf"
    where = "" if worst["module"] is None else f" of {worst['module'] or 'the model'}"
    step = "the optimizer" if worst["phase"] == "optimizer" else f"the {worst['phase']} pass"
    detail = (
        f"differs from float64 on the same inputs {error}, "
        f"where {worst['allowed']:,.0f} are allowed, in {step}{where}"
    )
    return Operator(worst["name"], None, detail)
