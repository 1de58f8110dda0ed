"""The resume probe on a case with its own `save` and `load`, which run under guard."""

from .conftest import on_kernel

CASES = """
import logging
import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR

logging.basicConfig(filename="train.log")

def _case(kept, layer=nn.Identity, period=2):
    def save(*parts):
        torch.save([part and part.state_dict() for part in parts], "last.pt")
        logging.warning("saved")
        return "last.pt"

    def load(path, *parts):
        for name, part, state in zip(("model", "optimizer", "scheduler"), parts, torch.load(path)):
            if name in kept:
                part.load_state_dict(state)

    return {
        "model": nn.Sequential(nn.Linear(4, 8), layer(), nn.Linear(8, 1)),
        "inputs": torch.randn(8, 4),
        "loss": lambda y: y.square().mean(),
        "optimizer": torch.optim.Adam,
        "scheduler": period and (lambda optimizer: StepLR(optimizer, period)),
        "steps": 6,
        "save": save,
        "load": load,
    }

def whole(): return _case("model optimizer scheduler")
def dropout(): return _case("model optimizer scheduler", nn.Dropout)
def no_scheduler(): return _case("model optimizer")
def no_optimizer(): return _case("model", period=None)
def before_it_matters(): return _case("model optimizer", period=100)
"""


def test_it_names_what_was_lost_and_leaves_the_users_checkpoint(project):
    project.write("cases.py", CASES)
    project.write("last.pt", "mine")
    found = {
        p["case"]: p for p in project.json("probe", "cases.py", "--only=resume", code=1)["probes"]
    }
    assert {name: (p["verdict"], {x["kind"] for x in p["lost"]}) for name, p in found.items()} == {
        "whole": ("identical", set()),
        "dropout": ("changed", {"generator"}),
        "no_scheduler": ("changed", {"scheduler"}),
        "no_optimizer": ("changed", {"optimizer"}),
        "before_it_matters": ("changed", {"scheduler"}),
    }
    assert {probe["stop"] for probe in found.values()} == {3}
    assert found["before_it_matters"]["first_step"] is None
    assert project.files() == {"cases.py": CASES.encode(), "last.pt": b"mine", "train.log": b""}


def test_without_landlock_it_waits_for_consent(project):
    project.launcher = on_kernel("nothing")
    project.write("cases.py", CASES)
    project.write("last.pt", "mine")
    command = "probe", "cases.py:whole", "--only=resume"
    assert "--trust-script" in project.json(*command, code=2)["probes"][0]["message"]
    assert project.json(*command, "--trust-script")["probes"][0]["verdict"] == "identical"
    assert project.files()["last.pt"] == b"mine"
