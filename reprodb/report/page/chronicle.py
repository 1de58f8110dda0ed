"""The timeline: transitions in version order, and commits in the order they were recorded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from reprodb.history.analysis import Json
from reprodb.history.entries import IndexEntry
from reprodb.history.transitions import grouped
from reprodb.report import break_list, text
from reprodb.report.page.elements import ARROW, MARKS, Html, table, tag
from reprodb.schema.records import ROUNDING

_NAMED = 12
_MAX_COMMITS = 40


def _badge_text(item: Json) -> str:
    words = f"{MARKS[item['verdict']]} {item['case']}"
    return f"{words} (reverts)" if item["reverts"] else words


def transitions(document: Json, anchors: Mapping[int, str]) -> Html:
    items = []
    for broken, safe in break_list.by_transition(document):
        serious = [item for item in broken if item["verdict"] != ROUNDING]
        rounded = [item for item in broken if item["verdict"] == ROUNDING]
        shares = (
            (len(serious), "changed", "beyond tolerance"),
            (len(rounded), "rounding", "bits only"),
            (len(safe), "same", "identical"),
        )
        bar = (tag("i", class_=kind, style=f"flex:{count}") for count, kind, _ in shares if count)
        links = [
            tag(
                "a",
                _badge_text(item),
                href=f"#{anchors[id(item)]}",
                class_=f"badge {item['verdict']}",
            )
            for item in (*serious, *rounded[:_NAMED])
        ]
        if len(rounded) > _NAMED:
            links.append(tag("span", f"and {len(rounded) - _NAMED} more", class_="note"))
        first, *others = [*broken, *safe][0]["changes"].items()
        along = (
            tag("small", f"with {break_list.transition(dict(others), ARROW)}") if others else None
        )
        counts = ", ".join(f"{count:,} {words}" for count, _, words in shares if count)
        items.append(
            tag(
                "li",
                tag("h3", break_list.transition(dict([first]), ARROW), along),
                tag("div", tag("div", *bar, class_="bar"), tag("small", counts), class_="share"),
                tag("div", *links, class_="names"),
                class_="changed" if serious else "rounding" if rounded else "same",
            )
        )
    if not items:
        return tag("p", "No two records can be compared yet. `reprodb check --save` adds a run.")
    return tag("ol", *items, class_="steps")


def commits(entries: Mapping[str, Sequence[IndexEntry]]) -> Html | None:
    """A case has moved at a commit when its bits are not those of its last record there."""
    marked = []
    for own in entries.values():
        last: dict[str, str] = {}
        for entry in own:
            marked.append((entry, last.get(entry.environment, entry.bits) != entry.bits))
            last[entry.environment] = entry.bits
    marked.sort(key=lambda pair: pair[0].time)
    groups = grouped(marked, lambda pair: (pair[0].commit, pair[0].dirty))
    if len(groups) < 2:
        return None
    rows = []
    for group in groups[: -_MAX_COMMITS - 1 : -1]:
        first = group[0][0]
        moved = sorted({entry.case for entry, differs in group if differs})
        more = f" and {len(moved) - _NAMED} more" if len(moved) > _NAMED else ""
        commit = (first.commit or "none")[:8]
        if first.dirty:
            commit += "+edits"
        cells = (
            first.time[:16].replace("T", " "),
            commit,
            text.plural(len(group), "record"),
            text.plural(len({entry.environment for entry, _ in group}), "environment"),
            ", ".join(moved[:_NAMED]) + more or "none",
        )
        rows.append(tag("tr", *(tag("td", cell) for cell in cells)))
    header = ("first recorded (UTC)", "commit", "saved", "in", "cases with other bits than before")
    title = "Commits"
    if len(rows) < len(groups):
        title += f" (the last {len(rows)} of {len(groups):,})"
    return tag("div", tag("h3", title), table(header, rows, "plain"))
