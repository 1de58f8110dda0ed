"""A same-bits check of a script against the script's own time; and memory against the steps."""

import argparse
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.scripts import planting

STEPS = 10
# The script by itself, ended after as many steps.
BARE = f"""
import itertools, os, runpy, sys
from torch.optim.optimizer import register_optimizer_step_post_hook
count = itertools.count(1)
register_optimizer_step_post_hook(lambda *_: next(count) == {STEPS} and os._exit(0))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
LONG = """
import torch
from torch import nn

def network():
    model = nn.Sequential(*(part for _ in range(3) for part in (nn.Linear(256, 256), nn.ReLU())))
    sgd = lambda parameters: torch.optim.SGD(parameters, lr=0.01)
    loss = lambda output: (output - 1).square().mean()
    return dict(model=model, inputs=torch.randn(256, 256), loss=loss, optimizer=sgd, steps=STEPS)

if __name__ == "__main__":
    case = network()
    optimizer = case["optimizer"](case["model"].parameters())
    for _ in range(STEPS):
        optimizer.zero_grad()
        case["loss"](case["model"](torch.randn(256, 256))).backward()
        optimizer.step()
"""


def seconds(command, folder):
    started = time.perf_counter()
    subprocess.run(
        [sys.executable, *command],
        cwd=folder,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        check=True,
    )
    return time.perf_counter() - started


def timing(name, folder, runs):
    command = planting.SCRIPTS[name][0]
    seconds(["-m", "reprodb", "record", "--script", command, "--steps", str(STEPS)], folder)
    checked, bare = [], []
    for _ in range(runs):
        checked.append(seconds(["-m", "reprodb", "check", "--bitwise"], folder))
        bare.append(seconds(["-c", BARE, *shlex.split(command)], folder))
        shutil.rmtree(folder / "out", ignore_errors=True)
    ours, own = statistics.median(checked), statistics.median(bare)
    print(f"{name} | {own:.1f} s | {ours:.1f} s | {ours / own:.2f}", flush=True)


def peak(command, folder):
    """Gigabytes, of the largest process. A worker is waited for, so it counts."""
    process = subprocess.Popen([sys.executable, *command], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return usage.ru_maxrss * 1024 / 1e9


def memory(folder):
    for steps in (10, 100, 1000):
        (folder / "long.py").write_text(LONG.replace("STEPS", str(steps)))
        options = ["--golden", f"golden{steps}", "--timeout", "0"]
        case, script = (
            peak(["-m", "reprodb", "record", *what, *options], folder)
            for what in (["long.py:network"], ["--script", "long.py", "--steps", str(steps)])
        )
        bare = peak(["long.py"], folder)
        print(f"{steps} steps | {bare:.2f} GB | case {case:.2f} | script {script:.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SCRIPT", help="or `memory`")
    parser.add_argument("--runs", type=int, default=15)
    parser.add_argument("--nanogpt", default=planting.NANOGPT, help="where to clone it from")
    args = parser.parse_args()
    for name in args.names or [*(n for n in planting.SCRIPTS if n != "two ranks"), "memory"]:
        with tempfile.TemporaryDirectory() as scratch:
            if name == "memory":
                memory(Path(scratch))
            else:
                planting.set_up(name, Path(scratch), args.nanogpt)
                timing(name, Path(scratch), args.runs)


main()
