"""The `backend` probe: the same case on each of the other kernels that torch could choose."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from reprodb.diagnose.explain import faulty_operator, torch_settings
from reprodb.diagnose.explain.torch_settings import Settings
from reprodb.engine.side import Side
from reprodb.errors import Aborted, CaseError, ReprodbError
from reprodb.probes.batch import split, unsplittable
from reprodb.probes.prober import Prober, first_line
from reprodb.schema.records import Environment
from reprodb.schema.terms import Terms
from reprodb.verdict.decisions import decisions
from reprodb.verdict.probes.backend import Backend, compiler_is_at_fault, judge
from reprodb.verdict.probes.finding import Finding
from reprodb.verdict.probes.rows import agreement

_FUSED_ATTENTION = ("sdp_flash", "sdp_mem_efficient", "sdp_cudnn")
# Any switch can bring TF32 in: without cuDNN or fused attention, the work goes to matrix products.
_TERMS = Terms(any_tf32=True)


def probe(prober: Prober) -> Finding:
    base = prober.side({})
    choices = [("default", {}), *_others(prober.record.environment)]
    backends = [_tried(prober, base, title, chosen) for title, chosen in choices]
    if prober.options.compile:
        backends.append(_tried(prober, base, "compile", {}, compiled=True))
    miscompiled = _miscompiled(prober) if compiler_is_at_fault(backends) else None
    return judge(backends, prober.options.min_agreement, miscompiled)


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
        if not here.get("sdp_math"):
            fused["sdp_math"] = True
        yield "math attention", fused
    yield from flipped("attention fast path", "mha_fastpath")


def _tried(
    prober: Prober, base: Side, title: str, chosen: Settings, compiled: bool = False
) -> Backend:
    backend = Backend(title, chosen, torch_settings.python_lines(chosen), compiled)
    try:
        comparison = prober.judge(base, prober.side({"compiled": compiled}, chosen), terms=_TERMS)
        share = _across_sizes(prober, chosen, compiled)
    except Aborted:
        raise
    except ReprodbError as error:
        return dataclasses.replace(backend, problem=first_line(error))
    return dataclasses.replace(backend, comparison=comparison, batch_agreement=share)


def _across_sizes(prober: Prober, chosen: Settings, compiled: bool) -> float | None:
    """The share of predictions that are the same alone as in the whole batch."""
    if unsplittable(prober) or not prober.layout["outputs"]:
        return None
    alone, whole = (
        prober.measured(prober.side({**split(prober, size), "compiled": compiled}, chosen))
        for size in (prober.layout["smallest"], prober.layout["size"])
    )
    return agreement(decisions(alone, whole))


def _miscompiled(prober: Prober) -> dict[str, Any] | None:
    try:
        with prober.run(prober.side({"compiled": True})) as run:
            operator = faulty_operator.compiled(run)
    except CaseError:  # a part of its graph does not compile alone
        return None
    return dataclasses.asdict(operator) if operator else None
