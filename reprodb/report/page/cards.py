"""One card for each break: what differed, what it did, and how sure that is."""

from __future__ import annotations

from collections.abc import Mapping

from reprodb.history.analysis import Json, reading_order
from reprodb.report import break_list, text
from reprodb.report.page import plot
from reprodb.report.page.elements import ARROW, Html, badge, table, tag
from reprodb.schema.records import ROUNDING

_OPEN = 12  # more cards than this start folded


def _diff(item: Json) -> Html:
    role = "the cause" if item["certain"] else "suspect"
    rows = [
        tag("tr", *(tag("td", w) for w in (key, *map(text.fact, pair), note)), class_=kind)
        for part, note, kind in (("changes", role, "lead"), ("bundled", "came with it", "note"))
        for key, pair in item[part].items()
    ]
    sides = (f"class {item[side]['class']}" for side in ("from", "to"))
    return table(("differs", *sides, ""), rows, "plain")


def _card(item: Json, anchor: str, unfolded: bool) -> Html:
    summary = tag(
        "summary",
        badge(item["verdict"]),
        tag("b", item["case"]),
        tag("span", break_list.transition(item["changes"], ARROW)),
        tag("small", "certain" if item["certain"] else "not certain"),
    )
    notes = break_list.remarks(item, ARROW)
    notes.append(("compare", f"reprodb diff {item['from']['id']} {item['to']['id']}"))
    facts = tag(
        "div",
        tag("p", f"This {break_list.effect(item)}. {item['message']}"),
        _diff(item),
        tag(
            "dl", *(part for label, words in notes for part in (tag("dt", label), tag("dd", words)))
        ),
    )
    return tag(
        "details",
        summary,
        tag("div", facts, plot.render(item["tensors"]), class_="body"),
        id=anchor,
        data_case=item["case"],
        open="" if unfolded else None,
    )


def render(document: Json, anchors: Mapping[int, str]) -> Html:
    found = sorted(document["breaks"], key=lambda b: (b["verdict"] == ROUNDING, reading_order(b)))
    cards = [
        _card(
            item,
            anchors[id(item)],
            len(found) <= _OPEN or (n < _OPEN and item["verdict"] != ROUNDING),
        )
        for n, item in enumerate(found)
    ]
    noise = [
        tag(
            "p",
            tag("b", item["case"]),
            f" {break_list.noise(item, ARROW)}.",
            data_case=item["case"],
            class_="noise",
        )
        for item in document["nondeterministic"]
    ]
    return tag(
        "div", *noise, *(cards or [tag("p", "No step between these records broke the bits.")])
    )
