"""Users' text inside GitHub's Markdown.

Backslashes do not stop mentions, issue references or links, and code spans stop them all. So
whatever is more than a plain word goes into a code span.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from reprodb.report.text import safe

_PLAIN = re.compile(r"\(?([A-Za-z][A-Za-z0-9']*(-[a-z]+)*|[0-9]+([,.-][0-9]+)*)\)?[,.;:]?")
_PIECES = re.compile(r"`([^`]+)`([,.;:]?)(?!\S)|\S+")


def _clipped(text: str, limit: int) -> str:
    shown = safe(text[: limit + 1])
    return shown if len(shown) <= limit else shown[: limit - 1] + "…"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def code(text: str, limit: int = 200) -> str:
    shown = _clipped(text, limit).strip()
    fence = _fence(shown, 1)
    pad = " " if "`" in shown else ""
    return f"{fence}{pad}{shown}{pad}{fence}" if shown else ""


def prose(text: str, limit: int = 700) -> str:
    """A sentence that may quote the user. Never put it at the start of a line."""
    parts = []
    for piece in _PIECES.finditer(_clipped(text, limit)):
        if _PLAIN.fullmatch(piece[0]):
            parts.append(piece[0])
        elif piece[1]:
            parts.append(code(piece[1], limit) + piece[2])
        else:
            word = piece[0].rstrip(",.;:") or piece[0]
            parts.append(code(word, limit) + piece[0][len(word) :])
    return " ".join(parts)


def block(text: str, language: str = "text") -> list[str]:
    lines = [_clipped(line, 400) for line in text.split("\n")[-12:]]
    fence = _fence("\n".join(lines), 3)
    return [fence + language, *lines, fence, ""]


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Cells are Markdown already. Columns that are empty throughout are left out."""
    rows = [[*row, *[""] * len(header)][: len(header)] for row in rows]
    used = [index for index in range(len(header)) if any(row[index] for row in rows)]
    lines = [
        "| " + " | ".join(row[index].replace("|", "\\|") for index in used) + " |"
        for row in (header, ["---"] * len(header), *rows)
    ]
    return [*lines, ""] if used else []
