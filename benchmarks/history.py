"""How `reprodb breaks` scales. Usage: python benchmarks/history.py [RUNS ...]

Each history has 20 cases in 24 environments, and every commit edits their source, so no two runs
share both code and environment. Its records copy one real record's fingerprints, with made-up
environments and hashes, and live in a temporary folder. Times are those of the whole command.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from reprodb.history.releases import KNOWN  # noqa: E402
from reprodb.schema.records import digest  # noqa: E402
from reprodb.store import manifest  # noqa: E402
from reprodb.store.folder import Store  # noqa: E402

CASES, RELEASES, THREADS = 20, KNOWN[-12:], (1, 2)
WARM_SECONDS, GROWTH = 1.0, 12


def generate(folder, numbers):
    """Bits move at one release for each case, and with the thread count for every fourth."""
    atlas, store = Store(ROOT / "golden"), Store(folder)
    real = next(record for record in atlas.records("layer_norm") if record.kind == "run")
    template = json.loads(manifest.encode(real)[1])
    tensors = template["tensors"]
    data = atlas.data_path(real.case, real.data).read_bytes()
    for number in numbers:
        rest, case = divmod(number, CASES)
        commit, place = divmod(rest, len(RELEASES) * len(THREADS))
        release, threads = place // len(THREADS), THREADS[place % len(THREADS)]
        bits = digest([release > case % 11, threads if case % 4 == 0 else 0])
        run = {
            **template,
            "case": f"case{case}",
            "id": digest(number)[:12],
            "environment": {**real.environment, "torch": RELEASES[release], "threads": threads},
            "sources": {"cases.py": digest(commit)[:16]},
            "provenance": {"time": f"2026-01-01T00:00:00.{number:09}", "commit": digest(commit)},
            "tensors": {**tensors, "output": {**tensors["output"], "sha256": bits}},
        }
        runs = store.folder(run["case"]) / "runs"
        if number < CASES:
            runs.mkdir(parents=True)
            runs.with_name("data").mkdir()
            store.data_path(run["case"], real.data).write_bytes(data)
        (runs / f"run-{run['id']}-{digest(run)[:8]}.json").write_text(json.dumps(run))


def timed(folder):
    """Wall and CPU seconds."""
    command = [sys.executable, "-m", "reprodb", "breaks", "--json", "--golden", str(folder)]
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    printed = subprocess.check_output(command, env={**os.environ, "PYTHONPATH": str(ROOT)})
    wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    found = json.loads(printed)["breaks"]
    if len(found) != CASES + CASES // 4 or not all(item["certain"] for item in found):
        sys.exit(f"breaks reported {len(found)} breaks, which are not the planted ones.")
    return wall, sum(after[:2]) - sum(before[:2])


def main(sizes):
    print(f"{'runs':>8}  {'no index':>16}  {'one new run':>16}  {'warm':>16}   seconds (CPU)")
    warm = {}
    for size in sizes:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            generate(folder, range(size - 1))
            cold = timed(folder)
            generate(folder, [size - 1])
            added = timed(folder)
            warm[size] = sorted(timed(folder) for _ in range(5))[2]
        cells = (f"{wall:.2f} ({cpu:.2f})".rjust(16) for wall, cpu in (cold, added, warm[size]))
        print(f"{size:>8,}", *cells, sep="  ", flush=True)
    if {10_000, 100_000} <= warm.keys():
        small, growth = warm[10_000][0], warm[100_000][0] / warm[10_000][0]
        print(f"warm: {small:.2f} s (goal {WARM_SECONDS}), growth {growth:.1f}x (goal {GROWTH}x)")
        sys.exit(small >= WARM_SECONDS or growth > GROWTH)


if __name__ == "__main__":
    if not all(word.isdecimal() and int(word) >= 1000 for word in sys.argv[1:]):
        sys.exit(f"{__doc__}\nRUNS is at least 1000.")
    main([int(word) for word in sys.argv[1:]] or [10_000, 100_000])
