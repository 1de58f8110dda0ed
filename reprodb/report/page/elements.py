"""HTML in which everything is text unless it was built here."""

from __future__ import annotations

import html

from reprodb.report import text
from reprodb.schema.records import CHANGED, ERROR, ROUNDING, STALE

ARROW = "\N{RIGHTWARDS ARROW}"
# Each verdict has a shape as well as a colour.
MARKS = {CHANGED: "\u25b2", ROUNDING: "\u2248", STALE: "\u25c6", ERROR: "!"}


class Html(str):
    """Markup that is safe as it stands."""


def joined(*children: object) -> Html:
    given = (child for child in children if child is not None)
    return Html("".join(c if isinstance(c, Html) else html.escape(text.safe(c)) for c in given))


def tag(element: str, /, *children: object, **attributes: object) -> Html:
    """`class_` gives class, and `aria_label` aria-label. Whatever is None is left out."""
    opening = element + "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(text.safe(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{opening}>{joined(*children)}</{element}>")


def badge(verdict: str) -> Html:
    return tag("span", f"{MARKS.get(verdict, '')} {verdict}", class_=f"badge {verdict}")


def table(header: tuple[str, ...], rows: list[Html], kind: str) -> Html:
    head = tag("thead", tag("tr", *(tag("th", words, scope="col") for words in header)))
    return tag("div", tag("table", head, tag("tbody", *rows), class_=kind), class_="scroll")
