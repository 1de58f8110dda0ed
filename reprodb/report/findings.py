"""The report of `probe`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from reprodb.report import text, view
from reprodb.verdict.divergence import Location
from reprodb.verdict.probes.finding import Finding
from reprodb.verdict.probes.operators import is_nonfinite
from reprodb.verdict.results import some

_INDENT = "  "


def render(finding: Finding) -> str:
    word = text.verdict(finding.verdict, 9)
    low = ", too few predictions agree" if finding.disagrees else ""
    lines = [f"{word}  {text.safe(finding.case)}  {finding.name}{low}".rstrip()]
    lines += text.wrap(finding.message)
    lines += _comparisons(finding.facts) + _accuracies(finding.facts.get("least_accurate", []))
    for label, words in _facts(finding.facts):
        lines += text.wrap(words, label=label)
    return "\n".join(lines + text.wrap(finding.advice, label="next"))


def _share(value: float | None) -> str:
    if value is None:
        return ""
    return "100%" if value == 1 else f"{min(value, 0.999):.1%}"


def _batch_name(row: dict[str, Any]) -> str:
    if row["padded"]:
        return f"batch of {row['size']}, padded"
    return f"batch of {row['size']}"


def _comparisons(facts: dict[str, Any]) -> list[str]:
    if "sizes" in facts:
        found, first = facts["sizes"], f"against {facts['against']}"
        names = [_batch_name(r) for r in found]
    else:
        found, first = facts.get("backends", []), "back end"
        names = [r["backend"] for r in found]
    rows = [
        [
            name,
            r["verdict"] + (f" ({r['cause']})" if r.get("cause") else ""),
            f"{text.number(r['difference'])} {r['tensor']}" if r.get("tensor") else "",
            _share(r.get("agreement")),
            _share(r.get("batch_agreement")),
            _flips(r) or r.get("message", ""),
        ]
        for name, r in zip(names, found, strict=True)
    ]
    header = first, "verdict", "difference", "agreement", "across sizes", ""
    return text.table(header, rows, _INDENT)


def _accuracies(found: list[dict[str, Any]]) -> list[str]:
    rows = [
        [
            each["name"],
            each["dtype"],
            "NaN or Inf" if is_nonfinite(each) else f"{each['epsilons']:,.1f}",
            f"{each['allowed']:,.0f}",
            each["phase"] if each["module"] is None else _place(each),
        ]
        for each in found
    ]
    return text.table(("least accurate", "dtype", "epsilons", "allowed", "where"), rows, _INDENT)


def _flips(row: dict[str, Any]) -> str:
    if not row.get("flipped"):
        return ""
    margins = (
        f"margin <= {text.number(row['margin'])}, typical {text.number(row['typical_margin'])}"
    )
    return f"{row['flipped']:,} flipped: {margins}"


def _place(found: dict[str, Any]) -> str:
    keys = "module", "phase", "type", "file", "line"
    return view.module(Location(**{key: found[key] for key in keys}))


def _departures(departures: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    """One line for all the modules that depart in one way."""
    alike = defaultdict(list)
    for each in departures:
        alike[each["kind"], each["function"]].append(each)
    for first, *rest in alike.values():
        size = f" (off by {text.number(first['difference'])})" if first["difference"] else ""
        more = f"; also in {some([each['module'] or 'the model' for each in rest])}" if rest else ""
        yield first["status"], f"{_place(first)}: {first['detail']}{size}{more}"


def _facts(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if leak := facts.get("leak"):
        yield "leak", _place(leak)
    yield from _departures(facts.get("departures", []))
    for why in ("dropped", "cut off", "unused"):
        if names := [name for name, own in facts.get("no_gradient", {}).items() if own == why]:
            yield "no gradient", f"{some(names)} ({why})"
    for why in dict.fromkeys(facts.get("not_audited", {}).values()):
        names = [name for name, own in facts["not_audited"].items() if own == why]
        yield "not audited", f"{', '.join(names)} ({why})"
    if facts.get("repro"):
        yield "repro", f"{facts['repro']}: the least accurate call"
    if facts.get("distinct_across_processes", 1) > 1:
        yield "processes", "{distinct_across_processes} results from {processes}".format(**facts)
    if facts.get("difference"):
        wide = facts.get("float64_difference")
        words = text.number(facts["difference"])
        if "tensor" in facts:
            words += f" in {facts['tensor']}"
        if wide is not None:
            words += f"; in float64, {text.number(wide)}"
        yield "difference", words
    if (weights := facts.get("weights")) and not facts["reduction"]:
        yield "weights", " ".join(f"{round(weight, 9):.4g}" for weight in weights)
    if (signs := facts.get("signs")) and facts["distinct"] > 1:
        words = f"{signs['flipped']:,} of {signs['total']:,} input gradients changed sign"
        if signs["flipped"]:
            words += f" (at most {signs['largest']:.1e} in size, typical {signs['typical']:.1e})"
        yield "signs", words
    if operator := facts.get("compiled_operator"):
        yield "operator", "{name} {detail}".format(**operator)
    if operator := facts.get("operator"):
        where = "" if operator["module"] is None else f" of {operator['module'] or 'the model'}"
        yield "operator", f"{operator['name']}, in the {operator['phase']} pass{where}"
    for key, label, words in (
        ("final_loss", "final loss", "over these runs"),
        ("final_loss_nudged", "nudged", "when the last bits of weights and inputs change"),
    ):
        if loss := facts.get(key):
            yield label, f"{loss['mean']:.6g}, spread {text.number(loss['spread'])} {words}"
    for cure in facts.get("cures", ()):
        name = "deterministic mode" if cure["name"] == "deterministic" else cure["name"]
        if cure["cures"] is None:
            yield "cure", f"{name} does not run: {cure['message']}"
        else:
            result = "cures it" if cure["cures"] else f"still gives {cure['distinct']} results"
            yield "cure", f"{name} {result}, and takes {cure['time_ratio']:.1f} times as long"
