"""Counting the log's rows, and listing every exception, as Markdown."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from benchmarks.outside.edits import BUGS, Row
from reprodb.schema.records import CHANGED, IDENTICAL, ROUNDING

_COLUMNS = {
    "case": "cases",
    "not recorded": "cannot be recorded",
    "needs none": "need no witness",
    "no witness": "no trusted witness",
    "moved": "other bits on the old CPU",
    "false alarm": "false alarms",
}
_HEADINGS = {
    "not recorded": "Cannot be recorded",
    "no witness": "No trusted witness",
    "false alarm": "False alarms",
    **{f"missed {bug}": f"Missed: {bug}" for bug in BUGS},
    "not a case": "Not cases: as configured here, plain PyTorch gives no result to compare",
}


def _said(outcome: Row) -> str:
    verdict = f"`{outcome['verdict']}`" + (f" ({outcome['cause']})" if "cause" in outcome else "")
    words = [verdict, outcome.get("message", ""), *outcome.get("notes", ())]
    return " ".join(" ".join(words).split())


def findings(row: Row) -> Iterator[tuple[str, str]]:
    """Each count that an entry adds to, with the reason if that is an exception."""
    if "not_a_case" in row:
        yield "not a case", row["not_a_case"]
        return
    yield "case", ""
    if "checks" not in row:
        yield "not recorded", row["record"]["message"]
        return
    if "no_witness" in row:
        yield "no witness", row["no_witness"]
    if "needs_no_witness" in row:
        yield "needs none", ""
    yield from _of_checks(row["checks"], row["effects"])


def _of_checks(checks: Mapping[str, Row], effects: Mapping[str, bool]) -> Iterator[tuple[str, str]]:
    """Only `changed` catches a bug. An edit with no effect must pass, as another CPU must."""
    if checks["old CPU"]["verdict"] != IDENTICAL:
        yield "moved", ""
    alarms = []
    for label, outcome in checks.items():
        if effects.get(label):
            caught = outcome["verdict"] == CHANGED
            yield (f"caught {label}", "") if caught else (f"missed {label}", _said(outcome))
            continue
        if label in BUGS:
            yield f"no effect {label}", ""
        if outcome["verdict"] not in (IDENTICAL, ROUNDING):
            alarms.append(f"{label}, {_said(outcome)}")
    if alarms:
        yield "false alarm", "; ".join(alarms)


def _line(label: str, count: Counter[str]) -> str:
    cells = [count[kind] for kind in _COLUMNS]
    bugs = [
        " / ".join(str(count[f"{fate} {bug}"]) for fate in ("missed", "caught", "no effect"))
        for bug in BUGS
    ]
    return "| " + " | ".join(map(str, (label, *cells, *bugs, count["not a case"]))) + " |"


def markdown(rows: list[Row], unavailable: Mapping[str, str]) -> str:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    listed: dict[str, list[str]] = defaultdict(list)
    for row in rows:
        for kind, reason in findings(row):
            counts[row["source"]][kind] += 1
            listed[kind].append(f"- {row['source']} `{row['entry']}`: {reason}")
    columns = ["source", *_COLUMNS.values(), *BUGS, "not cases"]
    lines = ["| " + " | ".join(columns) + " |", "|---" * len(columns) + "|"]
    lines += [_line(source, count) for source, count in counts.items()]
    lines += [
        f"| {source} | **incomplete** |" + " |" * (len(columns) - 2) for source in unavailable
    ]
    lines += [_line("all", sum(counts.values(), Counter()))]
    lines += ["", "A bug's cell is missed / caught / no effect."]
    if unavailable:
        lines += ["", "### Sources that did not run", ""]
        lines += [f"- {source}: {why}" for source, why in unavailable.items()]
    for kind, heading in _HEADINGS.items():
        if listed[kind]:
            lines += ["", f"### {heading}", "", *sorted(listed[kind])]
    return "\n".join(lines)
