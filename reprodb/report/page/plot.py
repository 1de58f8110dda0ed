"""Error against allowance for each tensor of a break, on a logarithmic axis."""

from __future__ import annotations

import math
from collections.abc import Sequence

from reprodb.history.analysis import Json
from reprodb.report import text
from reprodb.report.page.elements import MARKS, Html, tag
from reprodb.schema.records import ROUNDING

_ROWS, _ROW = 12, 24
_LEFT, _RIGHT, _WIDTH = 150, 410, 540
_NAME = 20
_FLOOR, _CEILING = -18, 9  # powers of ten, beyond which a mark stays at the edge


def _power(value: float) -> float:
    return min(max(math.log10(value), _FLOOR), _CEILING) if value > 0 else _FLOOR


def _row(tensor: Json, y: int, low: int, high: int) -> list[Html]:
    def x(value: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * max(_power(value) - low, 0) / (high - low), 1)

    name, verdict = tensor["name"], tensor["verdict"]
    short = name if len(name) <= _NAME else "\N{HORIZONTAL ELLIPSIS}" + name[1 - _NAME :]
    label = tag("text", short, tag("title", name), x=_LEFT - 14, y=y + 4, text_anchor="end")
    if tensor["error"] is None or tensor["allowance"] is None:
        words = f"{MARKS[verdict]} {tensor['detail'] or verdict}"
        return [
            label,
            tag("text", words[:56], tag("title", words), x=_LEFT, y=y + 4, class_=verdict),
        ]
    at, limit = x(tensor["error"]), x(tensor["allowance"])
    passed = verdict == ROUNDING
    dot = (
        tag("circle", cx=at, cy=y, r=4.5, class_=verdict)
        if passed
        else tag("path", d=f"M{at} {y - 6}l6 11h-12z", class_=verdict)
    )
    sign = "\N{LESS-THAN OR EQUAL TO}" if passed else ">"
    figures = f"{text.number(tensor['error'])} {sign} {text.number(tensor['allowance'])}"
    return [
        label,
        tag("rect", x=_LEFT, y=y - 7, width=round(limit - _LEFT, 1), height=14, class_="allowed"),
        tag("path", d=f"M{limit} {y - 9}v18", class_="limit"),
        dot,
        tag("text", figures, tag("title", f"rule: {tensor['rule']}"), x=_RIGHT + 14, y=y + 4),
    ]


def render(tensors: Sequence[Json]) -> Html:
    shown = tensors[:_ROWS]
    powers = [_power(t[key]) for t in shown for key in ("error", "allowance") if t[key]]
    low, high = math.floor(min(powers, default=0)) - 1, math.ceil(max(powers, default=0) + 0.1)
    bottom = len(shown) * _ROW + 4
    parts = []
    for power in range(low, high + 1, math.ceil((high - low) / 5)) if powers else ():
        x = round(_LEFT + (_RIGHT - _LEFT) * (power - low) / (high - low), 1)
        parts.append(tag("path", d=f"M{x} 0V{bottom}", class_="rule"))
        parts.append(tag("text", f"1e{power}", x=x, y=bottom + 14, text_anchor="middle"))
    for index, tensor in enumerate(shown):
        parts += _row(tensor, index * _ROW + 14, low, high)
    caption = "The mark is the error and the bar its allowance, as fractions of the tensor's scale."
    caption = caption if powers else "These differ in kind, so no allowance applies."
    if len(shown) < len(tensors):
        caption += f" The worst {len(shown)} of {len(tensors):,} tensors that moved."
    height = bottom + 20 if powers else bottom
    box = f"0 0 {_WIDTH} {height}"
    picture = tag("svg", *parts, viewBox=box, role="img", aria_label="Error against allowance")
    return tag("figure", picture, tag("figcaption", caption))
