"""The `backend` probe: the same case on each of the other kernels that torch could choose."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from reprodb.diagnose import lone_side, restoring
from reprodb.diagnose.first_operator import Operator
from reprodb.diagnose.probes import batches
from reprodb.diagnose.probes.prober import (
    SKIPPED,
    Finding,
    Prober,
    Variant,
    agreement,
    lowest_agreement,
    row,
)
from reprodb.diagnose.restoring import Settings
from reprodb.errors import Aborted, CaseError, ReprodbError
from reprodb.schema.records import CHANGED, ERROR, IDENTICAL, Environment, worst_of
from reprodb.schema.terms import Terms
from reprodb.verdict.decisions import decisions
from reprodb.verdict.notes import TF32_ALLOWED

_FUSED_ATTENTION = ("sdp_flash", "sdp_mem_efficient", "sdp_cudnn")
# Any switch can bring TF32 in: without cuDNN or fused attention, the work goes to matrix products.
_TERMS = Terms(any_tf32=True)


def _others(here: Environment) -> Iterator[tuple[str, Settings]]:
    def flipped(title: str, name: str) -> Iterator[tuple[str, Settings]]:
        if here.get(name) is not None:
            yield f"{title} {'off' if here[name] else 'on'}", {name: not here[name]}

    fused: Settings = {name: False for name in _FUSED_ATTENTION if here.get(name)}
    if here["device"] == "cuda":
        yield from flipped("cuDNN", "cudnn_enabled")
        if here["cudnn_tf32"] or here["matmul_precision"] != "highest":
            yield "TF32 off", {"cudnn_tf32": False, "matmul_precision": "highest"}
        if here["matmul_precision"] == "highest":
            yield "TF32 on", {"cudnn_tf32": True, "matmul_precision": "high"}
        yield from flipped("flash attention", "sdp_flash")
        yield from flipped("efficient attention", "sdp_mem_efficient")
    elif here["device"] == "cpu":
        yield from flipped("oneDNN", "onednn_enabled")
        fused = {"sdp_flash": False} if here.get("sdp_flash") else {}
    if fused:
        yield "math attention", {**fused, **({} if here.get("sdp_math") else {"sdp_math": True})}
    yield from flipped("attention fast path", "mha_fastpath")


def _across_sizes(prober: Prober, chosen: Settings, compiled: bool) -> float | None:
    """The share of predictions that are the same alone as in the whole batch."""
    if batches.unsplittable(prober) or not prober.layout["outputs"]:
        return None
    alone, whole = (
        prober.measured(Variant({**batches.split(prober, size), "compiled": compiled}, chosen))
        for size in (prober.layout["smallest"], prober.layout["size"])
    )
    return agreement(decisions(alone, whole))


def _row(
    prober: Prober, base: Variant, title: str, chosen: Settings, compiled: bool = False
) -> dict[str, Any]:
    found: dict[str, Any] = {"backend": title, "settings": chosen}
    try:
        comparison = prober.judge(base, Variant({"compiled": compiled}, chosen), terms=_TERMS)
        found.update(row(comparison), batch_agreement=_across_sizes(prober, chosen, compiled))
    except Aborted:
        raise
    except ReprodbError as error:
        verdict = ERROR if compiled else SKIPPED  # compiling was asked for
        return {**found, "verdict": verdict, "message": str(error).splitlines()[0][:200]}
    if comparison.passed and TF32_ALLOWED in comparison.notes:
        found["message"] = "TF32 was allowed for"
    return found


def backend(prober: Prober) -> Finding:
    base, least = Variant({}), prober.options.min_agreement
    others = [("default", {}), *_others(prober.record.environment)]
    rows = [_row(prober, base, title, chosen) for title, chosen in others]
    if prober.options.compile:
        rows.append(_row(prober, base, "compile", {}, compiled=True))
    else:
        why = "give --compile to try it"
        rows.append({"backend": "compile", "settings": {}, "verdict": SKIPPED, "message": why})
    shares = (lowest_agreement(rows), rows[0].get("batch_agreement"))
    lowest = min((share for share in shares if share is not None), default=None)
    facts: dict[str, Any] = {"backends": rows, "agreement": lowest, "compiled_operator": None}
    finding = Finding(worst_of(r["verdict"] for r in rows), "", facts=facts)
    finding.disagrees = lowest is not None and lowest < least
    if finding.verdict == ERROR:
        finding.message = "Not every back end could be compared."
        finding.advice = "Mend what the table names, or leave out --compile."
    elif finding.verdict == CHANGED:
        names = ", ".join(r["backend"] for r in rows if r["verdict"] == CHANGED)
        finding.message = f"The results differ by more than rounding with: {names}."
        finding.advice = (
            "One side's kernel is at fault. Record the case, set the switch in it, and "
            "`reprodb explain --repro` writes a script for a bug report."
        )
        if rows[-1]["verdict"] == CHANGED and (operator := _compiled_operator(prober)):
            facts["compiled_operator"] = dataclasses.asdict(operator)
            finding.advice = lone_side.UNCOMPILE
    elif finding.verdict == IDENTICAL:
        finding.message = "Every back end that ran gives the same bits."
    else:
        finding.message = "The back ends compute the same function, and round differently."
        finding.advice = "Keep one back end where bits must match."
    if finding.disagrees:
        finding.message += f" Only {lowest:.1%} of predictions agree."
        finding.advice = f"{finding.advice} {_steadier(rows, least)}".strip()
    return finding


def _compiled_operator(prober: Prober) -> Operator | None:
    try:
        with prober.run(Variant({"compiled": True})) as run:
            return lone_side.compiled(run)
    except CaseError:  # a part of its graph does not compile alone
        return None


def _steadier(rows: list[dict[str, Any]], least: float) -> str:
    steady = [r for r in rows if (r.get("batch_agreement") or 0) >= least and r["settings"]]
    if not steady or (rows[0].get("batch_agreement") or 0) >= least:
        return (
            "Unless the batch probe finds a leak, these are near-ties: compute the last layers in "
            "a wider dtype."
        )
    best = max(steady, key=lambda r: r["batch_agreement"])
    lines = "; ".join(restoring.python_lines(best["settings"]))
    return (
        f"With {best['backend']}, {best['batch_agreement']:.1%} agree across batch sizes: {lines}"
    )
