"""A slice of the verdict benchmark, within and between a CPU and a GPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks.verdicts.bugs import BUGS
from benchmarks.verdicts.trials import GPU_CHANGES, Bench

Row = dict[str, Any]
MODELS = "wide_gpt", "moe", "convnet", "unet", "lstm", "gcn"
_REWRITES = "split_linear", "spelled_out_norm", "channels_last"
# The harmless changes, by where the golden is recorded and checked. TF32 that is switched on
# for the golden's own GPU is a loss of precision, and so is not among them.
ROUTES = {
    ("cpu", "cpu"): [*_REWRITES],
    ("cuda", "cuda"): [*_REWRITES, *(label for label in GPU_CHANGES if label != "TF32 on")],
    ("cuda", "cpu"): [*_REWRITES, "nothing else"],
    ("cpu", "cuda"): [*_REWRITES, *GPU_CHANGES],
}


def run(models: Sequence[str], precision: str) -> Iterator[Row]:
    with Bench() as bench:
        for model in models:
            for route, harmless in ROUTES.items():
                for row in bench.run(model, precision, [*harmless, *BUGS], *route):
                    yield {**row, "route": " to ".join(route)}


def _wrong(row: Row) -> bool:
    return bool(row["passed"]["reprodb"] == row["bug"])


def summary(rows: Sequence[Row]) -> tuple[list[str], list[str]]:
    """A table, and each false alarm and each miss that the CPU does not have.

    Between devices the bits always move. A bug that moves no bit on the CPU, such as a cast of
    bfloat16 values to float16, is a miss only where the same device shows that it moved some.
    """

    def trial(row: Row) -> tuple[str, str, str]:
        return row["model"], row["precision"], row["change"]

    ran = [row for row in rows if "verdict" in row]
    idle = {(trial(r), r["route"].split()[-1]) for r in ran if r["verdict"] == "identical"}
    moved = [
        row
        for row in ran
        if row["verdict"] != "identical"
        and not (row["bug"] and (trial(row), row["route"].split()[-1]) in idle)
    ]
    on_the_cpu = {trial(row) for row in moved if row["route"] == "cpu to cpu" and _wrong(row)}
    lines = ["| recorded to checked | harmless | false alarms | bugs | missed |", "|---" * 5 + "|"]
    for route in dict.fromkeys(row["route"] for row in ran):
        cells = []
        for bug in (False, True):
            group = [row for row in moved if (row["route"], row["bug"]) == (route, bug)]
            cells += [len(group), sum(map(_wrong, group))]
        lines.append(f"| {route} | " + " | ".join(map(str, cells)) + " |")
    faults = [
        f"{'missed' if row['bug'] else 'false alarm'}: {', '.join(trial(row))}, {row['route']}"
        for row in moved
        if _wrong(row) and not (row["bug"] and trial(row) in on_the_cpu)
    ]
    return lines, faults
