"""Operators that are shown to be at fault with no second environment to compare with."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reprodb.diagnose.first_operator import Operator
from reprodb.engine.run import Run
from reprodb.schema.calls import Accuracy, Audit
from reprodb.verdict.divergence import Location
from reprodb.verdict.results import some

UNCOMPILE = "Keep that line from the compiler with torch.compiler.disable."


def compiled(run: Run) -> Operator | None:
    """The operator behind a fault that only torch.compile has."""
    found = run.call.compiled_fault()
    if found is None:
        return None
    first, *rest = found["operators"]
    detail = f"gives another result in the {found['phase']} pass when torch.compile compiles it"
    detail += f" together with {some(rest)}" if rest else ""
    if file := found["file"]:
        with contextlib.suppress(ValueError):
            file = Path(file).relative_to(run.context.project.root).as_posix()
        detail += f", {file.rpartition('-packages/')[2]}:{found['line']}"
    return Operator(first, None, detail)


def inaccurate(audit: Audit, at: Location | None) -> Operator | None:
    """What the audit faults where the case first differs, or anywhere if no module does.

    The audit keeps only an operator's worst call, which may be in another module of that class.
    """
    faulty = [each for each in audit["operators"] if not each["passed"]]
    if at is not None:
        alike = (
            e for e in faulty if e["module"] == at.module or (at.type and e["type"] == at.type)
        )
        faulty = sorted(alike, key=lambda e: (e["module"] != at.module, e["phase"] != at.phase))
    if not faulty:
        return None
    worst = faulty[0]
    error = f"by {worst['epsilons']:,.0f} {worst['dtype']} epsilons"
    where = "" if worst["module"] is None else f" of {worst['module'] or 'the model'}"
    step = "the optimizer" if worst["phase"] == "optimizer" else f"the {worst['phase']} pass"
    detail = (
        f"differs from float64 on the same inputs {'by a NaN or Inf' if lost(worst) else error}, "
        f"where {worst['allowed']:,.0f} are allowed, in {step}{where}"
    )
    return Operator(worst["name"], None, detail)


def lost(found: Mapping[str, Any]) -> bool:
    """Whether a result that float64 has is NaN or infinite."""
    return bool(found["epsilons"] >= 1e300)


def advice(found: Accuracy) -> str:
    if found["name"].endswith(".forward"):
        return (
            "Each of its operators is accurate. Look in that forward for a kernel launched past "
            "torch, a branch on the dtype, or a value that is too small for float16."
        )
    return (
        "Run it in a wider dtype, or on another back end or release. --repro writes the one call "
        "for a bug report."
    )
