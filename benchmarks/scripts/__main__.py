"""Record each kind of training script, check it on other kernels, and plant bugs in it."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.scripts import planting

OLD_CPU = {
    "ATEN_CPU_CAPABILITY": "default",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
}


def reprodb(folder, *arguments, env=None):
    command = [sys.executable, "-m", "reprodb", *arguments, "--json"]
    done = subprocess.run(
        command, cwd=folder, env={**os.environ, **(env or {})}, capture_output=True
    )
    document = json.loads(done.stdout)
    return document.get("cases", [document])[0]


def files(folder):
    paths = (
        p for p in folder.rglob("*") if not {"golden", ".git"} & {*p.relative_to(folder).parts}
    )
    return {path: path.is_file() and path.read_bytes() for path in paths}


def rows(name, folder, elsewhere):
    """What was tried, its result, and whether that is right."""
    command, bugs = planting.SCRIPTS[name]
    before = files(folder)
    found = reprodb(folder, "record", "--script", command, "--name", "run")
    yield "record", found, found["passed"] and not found["warnings"]
    found = reprodb(folder, "check")
    yield "same machine", found, found["verdict"] == "identical"
    found = reprodb(folder, "check", env=OLD_CPU)
    yield (
        "another instruction set",
        found,
        found["verdict"] == "rounding" and found["function"] == "same",
    )
    for title, bug in bugs.items():
        with planting.planted(bug, folder):
            found = reprodb(folder, "check", env=OLD_CPU if elsewhere else None)
            if title == "clipping norm" and name != "two ranks" and not elsewhere:
                explained = reprodb(folder, "explain", "run")
                yield "explain", explained, explained.get("phase") == bug.phase
        verdict = "stale" if bug.phase == "data" else "changed"
        yield (
            title,
            found,
            (verdict, *bug[-2:]) == tuple(map(found.get, ("verdict", "first_step", "phase"))),
        )
    yield "its files", {"verdict": "compared"}, files(folder) == before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SCRIPT", help=", ".join(planting.SCRIPTS))
    parser.add_argument("--elsewhere", action="store_true", help="check the bugs on other kernels")
    parser.add_argument("--nanogpt", default=planting.NANOGPT, help="where to clone it from")
    args, wrong = parser.parse_args(), 0
    for name in args.names or planting.SCRIPTS:
        with tempfile.TemporaryDirectory() as scratch:
            planting.set_up(name, Path(scratch), args.nanogpt)
            for title, found, right in rows(name, Path(scratch), args.elsewhere):
                words = [found.get(key) for key in ("verdict", "first_step", "phase")]
                why = [found.get(key) for key in ("message", "error", "warnings")] * (not right)
                print(
                    name,
                    title,
                    "right" if right else "WRONG",
                    *filter(None, words + why),
                    sep=" | ",
                    flush=True,
                )
                wrong += not right
    return bool(wrong)


sys.exit(main())
