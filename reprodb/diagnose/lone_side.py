"""Operators that are shown to be at fault with no second environment to compare with."""

from __future__ import annotations

import contextlib
from pathlib import Path

from reprodb.diagnose.first_operator import Operator
from reprodb.engine.case_run import CaseRun
from reprodb.verdict.results import some


def compiled(run: CaseRun) -> Operator | None:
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
