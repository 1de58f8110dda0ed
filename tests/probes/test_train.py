"""The train probe: runs of a training case that part."""

import torch

from .models import Racing, around


def training(function):
    def optimizer(parameters):
        return torch.optim.Adam(parameters, lr=0.05)

    return around(function, loss=lambda y: y.sin().mean(), optimizer=optimizer, steps=8)


def test_training_that_races_names_its_step_and_spread(probed):
    found = probed(training(Racing.apply), "train", runs=3)
    assert found["verdict"] == "rounding" and found["first_step"] >= 2
    assert found["final_loss"]["spread"] > 0


def test_training_that_repeats_is_identical(probed):
    found = probed(training(torch.tanh), "train", runs=2)
    assert (found["verdict"], found["first_step"]) == ("identical", None)
    assert found["final_loss"]["spread"] == 0 and found["final_loss_nudged"]["spread"] < 1e-4


def test_a_race_that_float64_does_not_share_is_no_rounding(probed):
    rows = iter(range(10**6))

    def racy(x):
        return x if x.dtype == torch.float64 else x.index_fill(0, torch.tensor(next(rows) % 4), 0)

    def loss(y):
        return y.square().mean()

    found = probed(around(racy, loss=loss, optimizer=torch.optim.SGD, steps=2), "train")
    assert found["verdict"] == "changed" and "far more than rounding" in found["message"]
