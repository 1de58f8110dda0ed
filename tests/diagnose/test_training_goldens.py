"""Goldens of a few optimizer steps."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import reprodb


class Late(torch.optim.Adam):
    """Its rate is a tenth too high from the fifth update on."""

    updates = 0

    def step(self):
        self.updates += 1
        self.param_groups[0]["lr"] = 0.02 * (1.1 if self.updates >= 5 else 1)
        super().step()


def training(optimizer=torch.optim.Adam, steps=30, rewritten=False, eps=1e-5, built=False):
    def build():
        model = nn.Sequential(
            nn.Linear(8, 16), nn.BatchNorm1d(16, eps), nn.ReLU(), nn.Linear(16, 3)
        )
        labels = torch.randint(0, 3, (32,))

        def make(parameters):
            return optimizer(parameters, lr=0.02)

        return {
            "model": model,
            "inputs": torch.randn(32, 8),
            "loss": lambda y: F.cross_entropy(y / 3 * 3 if rewritten else y, labels),
            "optimizer": make(model.parameters()) if built else make,
            "steps": steps,
        }

    return build


@pytest.mark.parametrize("built", [False, True])
def test_the_curve_and_the_final_weights_are_recorded(versus, built):
    found = versus(training(built=built, steps=3), training(built=built, steps=3))
    assert found["verdict"] == "identical"
    names = {tensor["name"] for tensor in found["tensors"]}
    assert {"loss", "param.0.weight", "buffer.1.running_mean", "grad.3.bias"} <= names


def test_rounding_that_grows_along_the_run_raises_no_alarm(versus):
    found = versus(training(steps=60), training(steps=60, rewritten=True))
    assert (found["verdict"], found["first_step"]) == ("rounding", None)
    # The bias before a batch norm has no true gradient, so Adam turns its rounding into steps.
    assert max(tensor["difference"] or 0 for tensor in found["tensors"]) > 1e-3


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_the_first_step_that_parts_is_named(versus, dtype):
    found = versus(training(steps=10), training(Late, steps=10), dtype=dtype)
    assert (found["verdict"], found["cause"], found["first_step"]) == ("changed", "math", 6)


def test_a_long_curve_still_names_its_step(versus):
    def tiny(optimizer):
        return lambda: {
            "model": nn.Linear(2, 1, bias=False),
            "inputs": torch.randn(3, 2),
            "loss": lambda y: (y - 5).square().sum(),
            "optimizer": lambda parameters: optimizer(parameters, lr=0.02),
            "steps": 260,
        }

    assert versus(tiny(torch.optim.Adam), tiny(Late))["first_step"] == 6


def test_explain_tells_the_model_from_the_optimizer(explainer):
    model = explainer(training(steps=7), training(steps=7, eps=1e-3)).found.to_json()
    assert (model["first_step"], model["first_difference"]["module"]) == (1, "1")
    optimizer = explainer(training(steps=7), training(Late, steps=7)).found.to_json()
    assert (optimizer["first_step"], optimizer["first_difference"]) == (6, None)
    assert "look at the optimizer" in optimizer["notes"][0]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"steps": 0}, "needs both"),
        ({"loss": None}, "minimise"),
        ({"optimizer": "adam"}, "must be"),
    ],
)
def test_an_incomplete_training_case_is_an_error(project, change, words):
    outcome = reprodb.record(lambda: {**training()(), **change}, name="case").to_json()
    assert outcome["verdict"] == "error" and words in outcome["message"]


def _damaging(damage):
    class Optimizer(torch.optim.SGD):
        def step(self):
            super().step()
            for parameter in self.param_groups[0]["params"]:
                parameter.data.copy_(damage(parameter.data))

    return Optimizer


@pytest.mark.parametrize(
    "damage",
    [torch.Tensor.bfloat16, lambda w: w * (0.99 if w.dtype == torch.float32 else 1)],
    ids=["a cast", "a kernel that float64 does not share"],
)
def test_lost_precision_in_the_optimizer_shows_in_the_curve(versus, damage):
    found = versus(training(torch.optim.SGD), training(_damaging(damage)))
    assert (found["verdict"], found["cause"]) == ("changed", "precision")
