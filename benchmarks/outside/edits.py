"""The case files of a throwaway project, and the edits that plant each bug in them."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from benchmarks.outside.sources import SOURCES

Row = dict[str, Any]  # all that is known of one entry, and a line of the log


class Scales(NamedTuple):
    output: float = 1.0
    gradient: float = 1.0


BUGS = {
    "coarse": Scales(output=1.01),
    "subtle": Scales(output=1.00001),
    "gradient": Scales(gradient=1.00001),
}
SOUND = Scales()


def named(rows: list[Row]) -> dict[str, Row]:
    """By the name of its function. The number keeps `T` apart from `t`, and `_x` public."""
    return {f"c{i}_" + re.sub(r"\W", "_", row["entry"]): row for i, row in enumerate(rows)}


def case_file(name: str, row: Row, scales: Scales) -> str:
    """Each case has its own, since reprodb imports a file again for every case in it."""
    return (
        "from benchmarks.outside.bugs import planted\n"
        f"from benchmarks.outside.sources import {SOURCES[row['source']].module} as source\n"
        f"\n\ndef {name}():\n"
        f"    return planted(source, {row['entry']!r}, {row['sample']}, "
        f"output={scales.output}, gradient={scales.gradient})\n"
    )
