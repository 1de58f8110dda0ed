"""Models that the tests of several probes share."""

import runpy
from pathlib import Path

import numpy as np
import torch
from torch import nn

EXAMPLES = Path(__file__).parents[2] / "examples" / "questions.py"
QUESTIONS = runpy.run_path(str(EXAMPLES))
PASSING = ("identical", "rounding")


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def around(function, **more):
    def build():
        model = nn.Sequential(nn.Linear(6, 8), Apply(function), nn.Linear(8, 3))
        return {"model": model, "inputs": torch.randn(4, 5, 6, requires_grad=True), **more}

    return build


@torch.library.custom_op("reprodb_tests::shuffled_sum", mutates_args=())
def shuffled_sum(x: torch.Tensor) -> torch.Tensor:
    """A race that shows on any machine: rows are added in a new order on every call."""
    order = np.random.default_rng().permutation(len(x))
    rows = x if torch.are_deterministic_algorithms_enabled() else x[order]
    return rows.sum(0)


class Racing(torch.autograd.Function):
    """Its gradient is what rounding leaves of terms that cancel."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        terms = gradient * torch.linspace(0.1, 3, 16).view(-1, 1, 1, 1)
        keep = torch.arange(gradient.shape[-1]) % 2
        return gradient * keep + shuffled_sum(torch.cat([terms, -terms]))
