"""The history as one HTML page that needs no other file and no network."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Mapping, Sequence
from importlib import resources

from reprodb import __version__
from reprodb.history.analysis import Json
from reprodb.history.entries import Entry, classes
from reprodb.history.releases import Span
from reprodb.report import text
from reprodb.report.page import cards, chronicle, grid
from reprodb.report.page.elements import Html, tag
from reprodb.schema.records import ROUNDING


def _asset(name: str) -> Html:
    return Html(resources.files(__name__).joinpath(name).read_text(encoding="utf-8"))


def _section(name: str, title: str, note: str, *content: object) -> Html:
    return tag("section", tag("h2", title), tag("p", note, class_="note"), *content, id=name)


def _header(title: str, document: Json, entries: Mapping[str, Sequence[Entry]]) -> Html:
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
    return tag(
        "header",
        tag("p", "Numerical history", class_="eyebrow"),
        tag("h1", title),
        tag("p", scope, class_="note"),
        tag(
            "ul",
            *(tag("li", tag("b", f"{n:,}"), " ", words, class_=kind) for n, words, kind in figures),
            class_="figures",
        ),
        *(tag("p", f"Left out: {problem}", class_="problem") for problem in document["problems"]),
    )


def _toolbar() -> Html:
    links = (("grid", "Bitwise classes"), ("timeline", "Timeline"), ("breaks", "Breaks"))
    return tag(
        "nav",
        *(tag("a", words, href=f"#{name}") for name, words in links),
        tag(
            "span",
            tag(
                "input",
                id="filter",
                type="search",
                placeholder="Filter cases",
                aria_label="Filter cases",
            ),
            tag("button", "Light / dark", id="theme", type="button"),
            id="controls",
            hidden="",
        ),
    )


def render(
    title: str, document: Json, every: Mapping[str, Sequence[Entry]], span: Span | None
) -> str:
    """`document` is that of `breaks` for `span`, and `every` has all the entries of its cases."""
    letters = {case: classes(own) for case, own in every.items()}
    entries = {
        case: [entry for entry in own if span is None or entry.facts.get("torch") in span]
        for case, own in every.items()
    }
    anchors = {id(item): f"break-{number}" for number, item in enumerate(document["breaks"], 1)}
    script = _asset("page.js")
    allowed = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; "
    policy += f"script-src 'sha256-{allowed}'"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", name="generator", content="reprodb"),
        tag("link", rel="icon", href="data:,"),
        tag("title", f"{title}: numerical history"),
        tag("style", _asset("page.css")),
    )
    main = tag(
        "main",
        _section(
            "grid",
            "Bitwise classes",
            "Within a row, the same letter means the same bits. A cell shows the newest record "
            "there, and a marked one links to a break that sets it apart.",
            grid.render(document, entries, letters, anchors),
        ),
        _section(
            "timeline",
            "Timeline",
            "Each step between neighbouring environments or commits, and what it moved.",
            chronicle.steps(document, anchors),
            chronicle.commits(entries),
        ),
        _section(
            "breaks",
            "Breaks",
            "The most serious first. Beyond tolerance means that an error passed its allowance.",
            cards.render(document, anchors),
        ),
    )
    footer = tag("footer", f"Written by reprodb {__version__}.")
    body = tag(
        "body", _header(title, document, entries), _toolbar(), main, footer, tag("script", script)
    )
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"
