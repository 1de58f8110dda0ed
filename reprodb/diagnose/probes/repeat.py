"""The `repeat` and `train` probes: the same case, the same seed, many runs."""

from __future__ import annotations

import contextlib
import math
import statistics
from typing import Any

from reprodb.diagnose.probes.prober import SKIPPED, Finding, Prober, Variant
from reprodb.errors import CaseError, ReprodbError
from reprodb.schema.records import CHANGED, IDENTICAL, ROUNDING, STALE
from reprodb.verdict import bounds

_OTHER_PROCESSES = 2
_WITNESS_RUNS = 3
_JITTER_RUNS = 4
_DETERMINISTIC = "torch.use_deterministic_algorithms(True)"


def _series(prober: Prober) -> dict[str, Any]:
    """The runs in one process and, if they differ, all that says why. Both probes read it."""
    if "series" not in prober.memo:
        runs = prober.options.runs
        with prober.run(prober.plain) as run:
            found = run.call.repeats(runs=runs)
            found.update(operator=None, float64_difference=None, by_rounding=None)
            if found["distinct"] > 1:
                with contextlib.suppress(CaseError):
                    found["operator"] = run.call.unstable_operator(runs=_WITNESS_RUNS)
                with contextlib.suppress(CaseError):  # a kernel may lack float64
                    found["float64_difference"] = run.call.witness_spread(runs=_WITNESS_RUNS)
            if bounds.witnesses_agree(found["float64_difference"]):
                with contextlib.suppress(CaseError):
                    found["by_rounding"] = run.call.rounding_spread(runs=_JITTER_RUNS)
        found["cures"] = _cures(prober, found) if found["distinct"] > 1 else []
        prober.memo["series"] = found
    return dict(prober.memo["series"])


def _cures(prober: Prober, plain: dict[str, Any]) -> list[dict[str, Any]]:
    deterministic = Variant(settings={"deterministic": True})
    if prober.record.environment["device"] == "cuda":
        deterministic.settings["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    narrow = {name: fingerprint.dtype for name, fingerprint in prober.record.tensors.items()}
    cures = []
    for name, variant, dtype in (
        ("deterministic", deterministic, None),
        ("float64", prober.plain, "float64"),
    ):
        try:
            with prober.run(variant, dtype) as run:
                again = run.call.repeats(runs=prober.options.runs, narrow=narrow)
        except ReprodbError as error:
            cures.append({"name": name, "cures": None, "message": str(error).splitlines()[0][:200]})
            continue
        cures.append(
            {
                "name": name,
                # Deterministic mode fills torch.empty with NaN, which repeats and cures nothing.
                "cures": again["distinct"] == 1 and (plain["finite"] <= again["finite"]),
                "distinct": again["distinct"],
                "sign_flips": again["signs"] and again["signs"]["flipped"],
                "time_ratio": again["seconds"] / (plain["seconds"] or 1),
            }
        )
    return cures


def _judged(series: dict[str, Any]) -> tuple[str, str, str]:
    """For runs that differ: the verdict, its ground, and what to do."""
    cured = [cure["name"] for cure in series["cures"] if cure["cures"]]
    advice = "Report a mean and spread over several runs."
    if "deterministic" in cured:
        advice = f"Call {_DETERMINISTIC} before the run."
    elif cured:
        advice = "Compute in float64, and round the results."
    wide = series["float64_difference"]
    agree, reach = bounds.witnesses_agree(wide), series["by_rounding"]
    if agree and (reach is None or bounds.runs_agree(series["difference"], reach)):
        return ROUNDING, "Float64 runs agree, so this is rounding.", advice
    if "deterministic" in cured and series["operator"]:
        ground = "Deterministic mode stops it, so it starts as rounding, which the case amplifies."
        return ROUNDING, ground, advice
    if wide is None and bounds.runs_agree(series["difference"], None):
        return ROUNDING, "There is no float64 run to ask, but the difference is tiny.", advice
    if agree:
        ground = "Float64 runs agree, but these differ by far more than rounding can cause."
        return CHANGED, ground, "Look for torch.empty, or a race in a kernel for this dtype."
    ground = "Float64 runs differ too, so this is not rounding."
    if wide is None:
        ground = "With no float64 run to ask, amplified rounding cannot be told from a fault."
    advice = (
        "Look for a generator that torch.manual_seed does not reach, torch.empty, the time, or "
        "state that outlives a run."
    )
    return CHANGED, ground, advice


def repeat(prober: Prober) -> Finding:
    series, runs = _series(prober), prober.options.runs
    # Another hash seed each, since sets of strings then iterate in another order.
    others = [
        Variant(settings={"PYTHONHASHSEED": str(index + 1)}, apart=True)
        for index in range(_OTHER_PROCESSES)
    ]
    bits = [series["bits"]]
    for variant in others:
        with prober.run(variant) as run:
            bits.append(run.call.repeats(runs=1)["bits"])
    keys = "distinct difference float64_difference signs operator cures".split()
    facts = {
        "runs": runs,
        "processes": len(bits),
        "distinct_across_processes": len(set(bits)),
        **{key: series[key] for key in keys},
    }
    if series["distinct"] > 1:
        verdict, ground, advice = _judged(series)
        message = f"{runs} runs gave {series['distinct']} different results. {ground}"
        return Finding(verdict, message, advice, facts)
    if len(set(bits)) == 1:
        message = f"{runs} runs, and {len(bits)} processes, gave the same bits."
        here = prober.record.environment
        single = here["device"] == "cpu" and here["threads"] == 1
        return Finding(IDENTICAL, message, "With one thread no race can show." * single, facts)
    other = next(v for v, own in zip(others, bits[1:], strict=True) if own != bits[0])
    comparison = prober.judge(prober.plain, other)
    message = "Runs in one process agree, but another process gives other results"
    if comparison.verdict == STALE:
        advice = f"Seed {', '.join(comparison.stale[:3])}: they are built differently each time."
        return Finding(CHANGED, f"{message}, from other weights or inputs.", advice, facts)
    advice = "Look for iteration over a set, which PYTHONHASHSEED fixes, or cuDNN's benchmark mode."
    if comparison.passed:
        return Finding(ROUNDING, f"{message}, within rounding.", advice, facts)
    return Finding(CHANGED, f"{message}, beyond rounding.", advice, facts)


def _spread(losses: list[float]) -> dict[str, float] | None:
    if not losses or not all(map(math.isfinite, losses)):
        return None
    return {
        "mean": statistics.fmean(losses),
        "min": min(losses),
        "max": max(losses),
        "spread": max(losses) - min(losses),
    }


def train(prober: Prober) -> Finding:
    steps, runs = prober.record.rules.steps, prober.options.runs
    if not steps:
        return Finding(SKIPPED, 'The case does not train. Give it "optimizer" and "steps".')
    series = _series(prober)
    curves = series["losses"]
    parted = (
        n for n, step in enumerate(zip(*curves, strict=True), 1) if len({*map(repr, step)}) > 1
    )
    nudged: list[float] = []
    with contextlib.suppress(CaseError), prober.run(prober.plain) as run:
        nudged = run.call.jittered_losses(runs=_JITTER_RUNS)
    facts = {
        "runs": runs,
        "steps": steps,
        "first_step": next(parted, None),
        "final_loss": _spread([curve[-1] for curve in curves]),
        "final_loss_nudged": _spread([curves[0][-1], *nudged]) if nudged else None,
        **{key: series[key] for key in ("distinct", "float64_difference", "operator", "cures")},
    }
    spreads = [facts[key]["spread"] for key in ("final_loss", "final_loss_nudged") if facts[key]]
    noise = f"A change of the final loss below {max(spreads):.1e} is noise." if any(spreads) else ""
    if series["distinct"] == 1:
        return Finding(IDENTICAL, f"{runs} runs of {steps} steps gave the same bits.", noise, facts)
    verdict, ground, advice = _judged(series)
    message = f"The losses of {runs} runs first part at step {facts['first_step']} of {steps}."
    if facts["first_step"] is None:
        message = f"{runs} runs have the same loss at every step, but not the same weights."
    return Finding(verdict, f"{message} {ground}", f"{noise} {advice}".strip(), facts)
