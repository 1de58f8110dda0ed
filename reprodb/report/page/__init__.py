"""The history as one HTML page that needs no other file and no network."""

from __future__ import annotations

import base64
import hashlib
import string
from collections.abc import Mapping, Sequence
from importlib import resources

from reprodb import __version__
from reprodb.history.analysis import Json
from reprodb.history.entries import IndexEntry, classes
from reprodb.history.releases import Span
from reprodb.report import text
from reprodb.report.page import cards, chronicle, grid
from reprodb.report.page.elements import Html, joined, tag
from reprodb.schema.records import ROUNDING


def _asset(name: str) -> Html:
    return Html(resources.files(__name__).joinpath(name).read_text(encoding="utf-8"))


def _header(document: Json, entries: Mapping[str, Sequence[IndexEntry]]) -> dict[str, object]:
    found, every = document["breaks"], [entry for own in entries.values() for entry in own]
    serious = [item for item in found if item["verdict"] != ROUNDING]
    steady = sum(case["classes"] == 1 and case["records"] > 1 for case in document["cases"])
    figures = (
        (len(serious), "breaks beyond tolerance", "changed"),
        (len(found) - len(serious), "breaks of bits only", "rounding"),
        (len(document["nondeterministic"]), "nondeterministic cases", ""),
        (steady, f"of {text.plural(len(entries), 'case')} never moved a bit", ""),
    )
    days = sorted({entry.time[:10] for entry in every})
    scope = (
        f"{text.plural(len(every), 'record')} in "
        f"{text.plural(len({entry.environment for entry in every}), 'environment')}, "
        f"{' to '.join(dict.fromkeys(days[:1] + days[-1:]))}"
    )
    items = (tag("li", tag("b", f"{n:,}"), " ", words, class_=kind) for n, words, kind in figures)
    problems = (tag("p", f"Left out: {each}", class_="problem") for each in document["problems"])
    return {"scope": scope, "figures": joined(*items), "problems": joined(*problems)}


def render(
    title: str, document: Json, every: Mapping[str, Sequence[IndexEntry]], span: Span | None
) -> str:
    """`document` is that of `breaks` for `span`, and `every` has all the entries of its cases."""
    letters = {case: classes(own) for case, own in every.items()}
    entries = {
        case: [entry for entry in own if span is None or entry.facts.get("torch") in span]
        for case, own in every.items()
    }
    anchors = {id(item): f"break-{number}" for number, item in enumerate(document["breaks"], 1)}
    script = _asset("page.js")
    parts = {
        **_header(document, entries),
        "title": title,
        "grid": grid.render(document, entries, letters, anchors),
        "timeline": joined(chronicle.transitions(document, anchors), chronicle.commits(entries)),
        "breaks": cards.render(document, anchors),
        "version": __version__,
        "style": _asset("page.css"),
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    return string.Template(_asset("page.html")).substitute({k: joined(v) for k, v in parts.items()})
