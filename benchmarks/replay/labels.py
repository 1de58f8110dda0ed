"""What each commit did to each case, model-labelled from its diff.

- refactor: the same function, from the same initial distributions, under other names, shapes or
  order of construction, or with other buffers.
- change: another function, or another set of trained parameters.
- initialiser: the same function, from other initial distributions.

A check with no label is one whose diff showed none of these.
"""

from __future__ import annotations

import csv
from pathlib import Path
from typing import NamedTuple

FILE = Path(__file__).with_name("labels.csv")
REFACTOR, CHANGE, INITIALISER = KINDS = "refactor", "change", "initialiser"


class Label(NamedTuple):
    repository: str
    commit: str  # its first digits
    case: str  # or * for all
    kind: str
    reason: str


def read() -> list[Label]:
    with FILE.open(encoding="utf-8", newline="") as file:
        labels = [Label(**row) for row in csv.DictReader(file)]
    if odd := [label for label in labels if label.kind not in KINDS]:
        raise ValueError(f"{FILE} calls {odd[0].commit} {odd[0].kind!r}. Use one of {KINDS}.")
    return labels


def kind_of(labels: list[Label], repository: str, commit: str, case: str) -> str | None:
    for label in labels:
        same_commit = label.repository == repository and commit.startswith(label.commit)
        if same_commit and label.case in ("*", case):
            return label.kind
    return None
