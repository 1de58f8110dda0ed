"""Scoring checks against their labels, as Markdown."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from benchmarks.replay.labels import CHANGE, REFACTOR, Label, kind_of
from benchmarks.replay.trials import Row

_LINES = (
    "commits",
    "checks",
    "could not run",
    "red checks",
    "true alarms",
    "true alarms, function unknown",
    "false alarms",
    "undecided",
    "red, with no label",
    "proven refactors",
    "wrong passes",
    "changes called the same function",
    "slips planted",
    "slips missed",
    "slips, function unknown",
)
_LISTED = (
    "false alarms",
    "undecided",
    "red, with no label",
    "proven, with no label",
    "wrong passes",
    "changes called the same function",
    "slips missed",
    "refactors with no slip",
)


def findings(check: Row, label: str | None) -> Iterator[str]:
    """The lines that one check counts in."""
    yield "checks"
    if "not run" in check:
        yield "could not run"
        return
    unknown = check["function"] == "unknown"
    if check["passed"]:
        if label not in (None, REFACTOR):
            yield "wrong passes"
        elif check["refactor"]:
            yield "proven refactors" if label else "proven, with no label"
    else:
        yield "red checks"
        if label is None:
            yield "red, with no label"
        elif label == REFACTOR:
            yield "undecided" if unknown else "false alarms"
        else:
            yield "true alarms"
            if unknown:
                yield "true alarms, function unknown"
    if label == CHANGE and check["function"] == "same":
        yield "changes called the same function"
    if label == REFACTOR:
        yield from _slip_findings(list(check.get("slips", {}).values()))


def _slip_findings(slips: list[Row]) -> Iterator[str]:
    if not slips:
        yield "refactors with no slip"
    for slip in slips:
        yield "slips planted"
        if slip["passed"] or slip["function"] == "same":
            yield "slips missed"
        elif slip["function"] == "unknown":
            yield "slips, function unknown"


def tables(rows: list[Row], labels: list[Label]) -> str:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    places: dict[str, list[str]] = defaultdict(list)
    reasons: Counter[str] = Counter()
    for row in rows:
        name, commit = row["repository"], row["commit"]
        counts[name]["commits"] += 1
        for case, check in row["checks"].items():
            for finding in findings(check, kind_of(labels, name, commit, case)):
                counts[name][finding] += 1
                places[finding].append(f"{name} {commit[:7]} {case}")
            if "not run" in check:
                reasons[f"{name}, {check['not run']}"] += 1
    total = counts["all"] = sum(counts.values(), Counter[str]())
    lines = ["| | " + " | ".join(counts) + " |", "|---" * (len(counts) + 1) + "|"]
    for line in _LINES:
        lines.append(f"| {line} | " + " | ".join(str(c[line]) for c in counts.values()) + " |")
    if red := total["red checks"]:
        bad = red - total["true alarms"]
        lines += ["", f"{bad} of {red} red checks ({bad / red:.1%}) are not true alarms."]
    if listed := [f"- {what}: {', '.join(places[what])}" for what in _LISTED if places[what]]:
        lines += ["", *listed]
    if reasons:
        lines += ["", "Could not run:", "", *(f"- {n} in {why}" for why, n in reasons.items())]
    return "\n".join(lines)
