"""The same commands from another checkout and from this one: their goldens, verdicts and runs."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parents[2]
MARK = "<a run>"
NETWORK = f"""
import os, torch
from torch import nn

class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 16)
        self.last = nn.Linear(16, 4)

    def forward(self, x):
        os.write(2, b"{MARK}")
        return self.last(nn.functional.layer_norm(self.first(x), [16], eps=1e-5).tanh())
"""
CASES = """
import torch
from network import Network

def plain():
    return Network(), torch.randn(4, 8)

def training():
    loss = lambda y: y.square().mean()
    case = dict(model=Network(), inputs=torch.randn(4, 8), loss=loss)
    return dict(case, optimizer=torch.optim.Adam, steps=4)
"""
SCRIPT = """
import torch
from network import Network

model = Network()
optimizer = torch.optim.Adam(model.parameters())
for step in range(100):
    optimizer.zero_grad()
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
"""
BUG = "eps=1e-5", "eps=1e-2"
RENAME = "self.last", "self.head"
REORDER = "super().__init__()", "super().__init__(); torch.randn(3)"
OTHER_CPU = "--set cpu_capability=default"
# Each command's edits of the network, and its words. The examples are recorded too.
COMMANDS = [
    ([], "record cases.py"),
    ([], "record --script train.py --steps 3"),
    ([], "record classifier.py attention.py questions.py"),
    ([], "torchrun record distributed.py"),
    ([], "cuda record cases.py"),
    ([], "check plain training train"),
    ([], f"check plain training train {OTHER_CPU}"),
    ([], "compare cases.py:plain --candidate-dtype bfloat16"),
    ([], "compare --script train.py --script train.py --steps 3"),
    ([], "probe cases.py:training --runs 2 --only batch --only backend --only accumulate"),
    ([], "probe cases.py:training --runs 2 --only gradient --only resume --only operators"),
    ([BUG], "check plain training train"),
    ([BUG], "explain plain"),
    ([BUG], "compare plain train --base HEAD"),
    ([BUG], "record plain"),
    ([RENAME, REORDER], "check plain --allow refactor"),
    ([RENAME, REORDER, BUG], "explain plain"),
    ([RENAME, REORDER], "compare plain --base HEAD"),
    ([RENAME, REORDER], "record plain --allow refactor"),
    ([RENAME, REORDER, BUG], "check plain --save"),
    ([RENAME], "check train"),
]


def started(words):
    first, *rest = words
    if first == "torchrun":
        ranks = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
        return [sys.executable, *ranks, "--local-addr=127.0.0.1", "-m", "reprodb", *rest]
    if first == "cuda":
        python = subprocess.check_output(HERE / "scripts" / "simulated-cuda", text=True).strip()
        return [sys.executable, "-m", "reprodb", *rest, "--device=cuda", f"--python={python}"]
    return [sys.executable, "-m", "reprodb", *words]


def results(checkout, folder):
    """For each command: its exit code, each case's verdict and golden, and the network's runs."""
    shutil.copytree(HERE / "examples", folder, ignore=shutil.ignore_patterns("guarded"))
    for name, text in (("network.py", NETWORK), ("cases.py", CASES), ("train.py", SCRIPT)):
        (folder / name).write_text(text)
    git = "git -c user.name=test -c user.email=test@example.invalid"
    subprocess.run(f"git init -q && git add . && {git} commit -qm start", shell=True, cwd=folder)
    variables = {**os.environ, "PYTHONPATH": str(checkout), "REPRODB_DEBUG": "1"}
    variables["OMP_NUM_THREADS"] = "1"
    for edits, command in COMMANDS:
        text = NETWORK
        for edit in edits:
            text = text.replace(*edit)
        (folder / "network.py").write_text(text)
        words = [*started(command.split()), "--json"]
        done = subprocess.run(words, cwd=folder, env=variables, capture_output=True, text=True)
        document = json.loads(done.stdout)
        cases = document.get("cases") or document.get("probes") or [document]
        is_golden = "record" in command  # a saved run's id depends on its time
        found = [(each["verdict"], each.get("saved") if is_golden else None) for each in cases]
        found += [each["message"] for each in cases if each["verdict"] == "error"]
        yield (done.returncode, found), done.stderr.count(MARK)


def compare(other):
    """Whether anything differs, or takes more runs here."""
    is_worse = False
    with tempfile.TemporaryDirectory() as scratch:
        before, after = results(other, Path(scratch, "a")), results(HERE, Path(scratch, "b"))
        for (_, command), (old, old_runs), (new, runs) in zip(COMMANDS, before, after, strict=True):
            same = f"the same for {len(new[1])}" if old == new else f"OTHER: {old} -> {new}"
            print(f"{command} | exit {new[0]} | {same} | runs {old_runs} -> {runs}", flush=True)
            is_worse |= old != new or runs > old_runs
    return is_worse
