"""Cases by environments, each cell a class of equal bits."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence

from reprodb import environments
from reprodb.history.analysis import Json
from reprodb.history.entries import IndexEntry
from reprodb.history.run_groups import lane
from reprodb.history.transitions import grouped
from reprodb.report import break_list, text
from reprodb.report.page.elements import ARROW, MARKS, Html, tag
from reprodb.schema.records import CHANGED, ROUNDING, Environment

_TINTS = 6
_MAX_COLUMNS = 60


def _columns(entries: Mapping[str, Sequence[IndexEntry]]) -> list[dict[str, Environment]]:
    """Environments by digest. Cases import different packages, which must not split a column."""
    every = sorted((e for own in entries.values() for e in own), key=lambda entry: entry.time)
    facts = {entry.environment: entry.facts for entry in reversed(every)}

    def shared(name: str) -> frozenset[tuple[str, object]]:
        return frozenset(item for item in facts[name].items() if not item[0].startswith("package."))

    return [{name: facts[name] for name in group} for group in grouped(facts, shared)]


def _captions(columns: list[Environment]) -> list[list[str]]:
    """For each column, what tells it from the most usual one of its release, and of all."""
    common = Counter(item for facts in columns for item in facts.items())

    def usual(among: list[Environment]) -> Environment:
        half = len(columns) / 2  # a fact that few have counts against
        return max(among, key=lambda facts: sum(common[item] - half for item in facts.items()))

    setup, captions = dict(lane(usual(columns))), []
    for facts in columns:
        peer = usual([other for other in columns if other.get("torch") == facts.get("torch")])
        moved = environments.changes(setup, dict(lane(facts))) | environments.changes(peer, facts)
        keys = (k for k in environments.suspects(moved) if not k.startswith("package."))
        shown = ("gpu" if key == "device" and facts.get("gpu") else key for key in keys)
        captions.append([f"{key} {text.fact(facts.get(key))}" for key in shown])
    return captions


def _heading(facts: Environment, caption: list[str]) -> Html:
    release = str(facts.get("torch")).partition(".post")[0]
    about = "; ".join([environments.label(facts), *caption])
    small = [tag("small", words.removeprefix("cpu_capability ")) for words in caption[:2]]
    if len(caption) > 2:
        small.append(tag("small", f"and {len(caption) - 2} more"))
    return tag("th", release, *small, scope="col", title=about)


def _cell(
    entry: IndexEntry | None, letters: Mapping[str, str], item: Json | None, link: str
) -> Html:
    if entry is None:
        return tag("td", "\N{MIDDLE DOT}", class_="none", title="no record")
    letter = letters[entry.bits]
    tint = f"t{(ord(letter[-1]) - ord('A')) % _TINTS}"
    about = f"{environments.label(entry.facts)}; record {entry.id}"
    if item is None:
        return tag("td", letter, class_=tint, title=about)
    about = f"{break_list.transition(item['changes'], ARROW)} {break_list.effect(item)}"
    words = tag("a", f"{MARKS[item['verdict']]} {letter}", href=f"#{link}")
    return tag("td", words, class_=f"{tint} {item['verdict']}", title=about)


def render(
    document: Json,
    entries: Mapping[str, Sequence[IndexEntry]],
    letters: Mapping[str, Mapping[str, str]],
    anchors: Mapping[int, str],
) -> Html:
    everywhere = _columns(entries)
    columns = everywhere[:_MAX_COLUMNS]
    samples = [next(iter(column.values())) for column in columns]
    ordered = sorted(
        zip(columns, samples, _captions(samples), strict=True),
        key=lambda c: (environments.order(c[1].get("torch")), len(c[2]), c[2]),
    )
    found = {group[0]["case"]: group for group in grouped(document["breaks"], lambda b: b["case"])}
    noisy = {item["case"] for item in document["nondeterministic"]}

    def interest(case: str) -> tuple[bool, int, str]:
        own = found.get(case, [])
        only_rounding = all(b["verdict"] == ROUNDING for b in own)
        findings = len(own) + 1 if case in noisy else len(own)
        return only_rounding, -findings, case

    position = {name: at for at, (column, _, _) in enumerate(ordered) for name in column}
    rows = []
    for case in sorted(entries, key=interest):
        own = entries[case]
        latest = {entry.environment: entry for entry in own}
        by_id = {entry.id: entry for entry in own}
        arrivals = {}
        for reported in sorted(found.get(case, []), key=lambda b: b["verdict"] == CHANGED):
            sides = [by_id[reported[side]["id"]] for side in ("to", "from")]
            side = max(sides, key=lambda entry: position.get(entry.environment, -1))
            arrivals[side.environment, side.bits] = reported
        cells = []
        for column, _, _ in ordered:
            here = (latest[name] for name in column if name in latest)
            entry = max(here, key=lambda e: e.time, default=None)
            item = arrivals.get((entry.environment, entry.bits)) if entry else None
            cells.append(_cell(entry, letters[case], item, anchors.get(id(item), "")))
        remark = tag("small", "nondeterministic") if case in noisy else None
        rows.append(tag("tr", tag("th", case, remark, scope="row"), *cells, data_case=case))
    headings = itertools.starmap(_heading, (column[1:] for column in ordered))
    head = tag("thead", tag("tr", tag("th", "case \\ torch", scope="col"), *headings))
    legend = [
        tag("span", f"{MARKS[CHANGED]} beyond tolerance", class_="badge changed"),
        tag("span", f"{MARKS[ROUNDING]} other bits, within tolerance", class_="badge rounding"),
        tag("span", "\N{MIDDLE DOT} no record", class_="badge"),
    ]
    if len(columns) < len(everywhere):
        legend.append(tag("span", f"The {len(columns)} newest of {len(everywhere)} environments."))
    matrix = tag("table", head, tag("tbody", *rows), class_="grid")
    return tag(
        "div",
        tag("p", *legend, class_="legend"),
        tag("div", matrix, class_="scroll tall", tabindex=0),
    )
