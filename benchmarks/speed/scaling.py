"""Start-up time, many cases, and many tensors in one case."""

from __future__ import annotations

import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.meter import cost
from benchmarks.speed.models import REPRODB

_CASE = """
def case{0}():
    return torch.nn.Linear(8, 8), (torch.full((4, 8), {0} / 7),)
"""
_TENSORS = """
def wide():
    model = torch.nn.ParameterList(torch.linspace(0, 1, 8) + i % 7 for i in range({0} // 2))
    return lambda: [(weight * 0.3).exp() for weight in model], ()
"""


def small_cases(count: int) -> str:
    return "".join(map(_CASE.format, range(count)))


def _seconds(folder: Path, *command: str, rounds: int = 1, **variables: str) -> float:
    costs = [cost(command, folder, variables) for _ in range(rounds)]
    if costs[0].code:
        raise SystemExit(f"{' '.join(command)} exited with {costs[0].code}:\n{costs[0].output}")
    return statistics.median(found.seconds for found in costs)


def _suite(folder: Path, label: str, source: str) -> str:
    folder.mkdir()
    (folder / "cases.py").write_text(f"import torch\n{source}")
    record = _seconds(folder, *REPRODB, "record", "cases.py")
    check = _seconds(folder, *REPRODB, "check", rounds=3)
    listing = _seconds(folder, *REPRODB, "list", rounds=9)
    return f"| {label} | {record:.1f} s | {check:.1f} s | {listing:.2f} s |"


def measure(folder: Path) -> Iterator[str]:
    yield "| suite | record | check | list |\n|---|---|---|---|"
    for count in (1, 200):
        label = f"{count} small case{'s' * (count > 1)}"
        yield _suite(folder / f"cases{count}", label, small_cases(count))
    for count in (2_500, 5_000, 10_000):
        label = f"{count:,} tensors in one case"
        yield _suite(folder / f"tensors{count}", label, _TENSORS.format(count))
    times = {
        "`import click, numpy`": (sys.executable, "-c", "import click, numpy"),
        "`--help`": (*REPRODB, "--help"),
    }
    yield "\n" + "; ".join(
        f"{k}: {_seconds(folder, *c, rounds=15):.2f} s" for k, c in times.items()
    )
