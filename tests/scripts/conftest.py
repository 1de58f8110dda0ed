import textwrap

import pytest

LOOP = """
import argparse, os
import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
args, rest = parser.parse_known_args()
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))
optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)
# before
for step in range(1000):
    x, y = torch.randn(4, 8), torch.randn(4, 2)
    loss = F.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    # after
"""


@pytest.fixture(autouse=True)
def preloaded(monkeypatch):
    monkeypatch.setenv("PYTHON_PRELOADS", "torch._dynamo")


def loop(before="", after=""):
    """A small script, with code `before` its loop and `after` each step."""
    text = LOOP.replace("# before", textwrap.dedent(before))
    return text.replace("    # after", textwrap.indent(textwrap.dedent(after), "    "))


def record(project, command="train.py", *options, **how):
    (case,) = project.cases("record", "--script", command, "--steps", 3, *options, **how).values()
    return case


def check(project, *options, **how):
    (case,) = project.cases("check", *options, **how).values()
    return case


def place(case):
    return case["verdict"], case["first_step"], case["phase"]
