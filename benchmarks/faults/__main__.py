"""python -m benchmarks.faults [RUN]... [--count N] [--seed S]"""

import argparse
import faulthandler
import random
import tempfile
import time
from pathlib import Path

from benchmarks.faults import crashes, damage, fuzz, sharing
from benchmarks.faults.scene import Scene

RUNS = {
    "kill": (crashes.kill, 200),
    "disk": (crashes.fill_disk, 30),
    "flip": (damage.flip, 1000),
    "writers": (sharing.writers, 5),
    "merge": (sharing.merge, 100),
    "manifest": (fuzz.manifests, 2000),
    "config": (fuzz.configs, 2000),
    "target": (fuzz.targets, 2000),
    "zip": (fuzz.zips, 2000),
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Kill, damage, crowd and fuzz a golden folder.")
    parser.add_argument("runs", nargs="*", metavar="RUN", help=f"of {', '.join(RUNS)}; or all")
    parser.add_argument("--count", type=int, help="trials of each run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--small-disk", type=Path, help="a file system of up to 64 MB to fill")
    options = parser.parse_args()
    if unknown := set(options.runs) - set(RUNS):
        parser.error(f"there is no run {unknown.pop()!r}")
    with tempfile.TemporaryDirectory(prefix="reprodb-faults-") as folder:
        scene = Scene(Path(folder), options.small_disk)
        for name in options.runs or RUNS:
            run, count = RUNS[name][0], options.count or RUNS[name][1]
            faulthandler.dump_traceback_later(120 + 30 * count, exit=True)
            started = time.monotonic()
            tally = run(scene, random.Random(options.seed), count)
            found = ", ".join(f"{number} {what}" for what, number in sorted(tally.items()))
            print(f"{name}: {found} ({time.monotonic() - started:.0f} s)", flush=True)


main()
