"""What the operator audit costs on distilgpt2, in CPU time on one thread. Linux only."""

from __future__ import annotations

import resource
import runpy
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from reprodb.worker.case.function import FunctionCase
from reprodb.worker.probes.operators.audit import audit

ROOT = Path(__file__).parents[1]
EXAMPLE = "examples/distilgpt2.py"
BARE = f"""
import runpy
case = runpy.run_path({EXAMPLE!r})["distilgpt2"]()
case["model"](**case["inputs"]).loss.backward()
"""


def seconds(work: Callable[[], object]) -> float:
    def spent() -> float:
        return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = spent()
    work()
    return spent() - before


def command(*words: str) -> float:
    line = ["env", "OMP_NUM_THREADS=1", sys.executable, *words]
    return seconds(lambda: subprocess.run(line, cwd=ROOT, check=True, capture_output=True))


def report(title: str, bare: Callable[[], float], audited: Callable[[], float]) -> None:
    pairs = [(bare(), audited()) for _ in range(3)]
    plain, ours = map(statistics.median, zip(*pairs, strict=True))
    print(f"{title}: bare {plain:.2f} s, audit {ours:.2f} s, {ours / plain:.1f} times", flush=True)


def main() -> None:
    probe = "-m", "reprodb", "probe", EXAMPLE, "--only", "operators"
    report("whole process", lambda: command("-c", BARE), lambda: command(*probe))
    torch.set_num_threads(1)
    loaded = FunctionCase(runpy.run_path(str(ROOT / EXAMPLE))["distilgpt2"], None, None, {}, False)
    loaded.run()

    def one_pass() -> float:
        with loaded.rebuild() as built:
            return seconds(lambda: loaded.rerun(built))

    def rebuilding() -> None:
        with loaded.rebuild():
            pass

    report("the pass alone", one_pass, lambda: seconds(lambda: audit(loaded)) - seconds(rebuilding))


if __name__ == "__main__":
    main()
