"""Recording and checking one model, with reprodb and with its peers."""

from __future__ import annotations

import shutil
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from benchmarks.speed.meter import Cost, cost

REPRODB = (sys.executable, "-m", "reprodb")
_PEERS = (sys.executable, "peers.py")
_PYTEST = (sys.executable, "-m", "pytest", "-q", "-p", "no:reprodb", "peers.py")
_OTHER_KERNELS = {"ATEN_CPU_CAPABILITY": "default"}


class Row(NamedTuple):
    command: tuple[str, ...]
    says: str = ""  # what it must print
    writes: str = ""  # its golden, which is removed before each run
    code: int = 0


def _rows(model: str, peers: bool) -> dict[str, Row]:
    rows = {
        "bare": Row((*_PEERS, "bare", model)),
        "reprodb record": Row((*REPRODB, "record", f"cases.py:{model}"), "recorded", "golden"),
        "reprodb check, same bits": Row((*REPRODB, "check"), "identical"),
        "reprodb check, other bits": Row((*REPRODB, "check", "--golden", "other"), "rounding"),
    }
    if peers:
        rows["torch.save"] = Row((*_PEERS, "save", model), writes="golden.pt")
        rows["torch.load, assert_close"] = Row((*_PEERS, "compare", model))
        rows["pytest-regressions, record"] = Row(_PYTEST, "created", "peers", code=1)
        rows["pytest-regressions, check"] = Row(_PYTEST, "1 passed")
    return rows


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def _require(found: Cost, row: Row) -> Cost:
    unwitnessed = "er-dtype tolerance" in found.output
    if found.code != row.code or row.says not in found.output or unwitnessed:
        raise SystemExit(f"{' '.join(row.command)} exited with {found.code}:\n{found.output}")
    return found


def measure(
    model: str, folder: Path, variables: Mapping[str, str], rounds: int, peers: bool, cap: int
) -> Iterator[str]:
    """Lines of the table. The commands take turns, so that a slow minute touches them all."""
    for name in ("cases.py", "peers.py"):
        shutil.copy(Path(__file__).with_name(name), folder)
    variables = {**variables, "BENCHMARK_MODEL": model}
    rows, costs = _rows(model, peers), defaultdict(list)
    other = Row((*rows["reprodb record"].command, "--golden", "other"), "recorded")
    _require(cost(other.command, folder, {**variables, **_OTHER_KERNELS}), other)
    for _ in range(rounds):
        for label, row in rows.items():
            if row.writes and (folder / row.writes).is_dir():
                shutil.rmtree(folder / row.writes)
            found = cost(row.command, folder, variables, cap if "reprodb " in label else 0)
            costs[label].append(_require(found, row))
    bare = _medians(costs["bare"])
    for label, row in rows.items():
        seconds, memory = _medians(costs[label])
        stored = f"{_size(folder / row.writes) / 1e6:,.2f} MB" if row.writes else ""
        yield (
            f"| {model} | {label} | {seconds:.1f} s, {seconds / bare[0]:.2f}x "
            f"| {memory / 1e9:.2f} GB, {memory / bare[1]:.2f}x | {stored} |"
        )


def _medians(costs: list[Cost]) -> tuple[float, float]:
    return statistics.median(c.seconds for c in costs), statistics.median(c.memory for c in costs)
