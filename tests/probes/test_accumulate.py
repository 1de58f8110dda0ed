"""The accumulate probe: losses that add up over samples, and those that do not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from .models import PASSING, QUESTIONS, around


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_sum_and_mean_both_accumulate(probed, reduction):
    def build():
        targets = torch.randn(4, 5, 3)
        return around(torch.tanh, loss=lambda y: F.mse_loss(y, targets, reduction=reduction))()

    found = probed(build, "accumulate")
    assert found["verdict"] in PASSING and found["reduction"] == reduction
    assert found["float64_difference"] < 1e-12


def test_the_default_weighting_accumulates(probed):
    found = probed(around(torch.tanh), "accumulate")
    assert found["verdict"] in PASSING and found["reduction"] == "sum"


def test_a_mean_over_uneven_token_counts_does_not_accumulate(probed):
    found = probed(QUESTIONS["token_mean"], "accumulate")
    assert found["verdict"] == "changed" and found["float64_difference"] > 0.1
    assert sum(found["weights"]) == pytest.approx(1) and "reprodb compare" in found["advice"]
    assert probed(QUESTIONS["token_sum"], "accumulate")["passed"]


@pytest.mark.parametrize("by_tokens", [True, False])
def test_a_model_that_accumulates_by_itself_is_left_to_compare(probed, by_tokens):
    counts = torch.tensor([1, 5, 2, 4])

    def case():
        layer = nn.Linear(3, 4)

        def trainer(x, mask):
            sums = torch.stack(
                [layer(row).square().sum(1) @ m for row, m in zip(x, mask, strict=True)]
            )
            return sums.sum() / mask.sum() if by_tokens else (sums / mask.sum(1)).mean()

        mask = (torch.arange(5) < counts[:, None]).float()
        return {"model": trainer, "inputs": (torch.randn(4, 5, 3), mask), "loss": lambda y: y}

    found = probed(case, "accumulate")
    assert found["verdict"] == "skipped" and "reprodb compare" in found["advice"]
    assert found["weights"] == pytest.approx((counts / 12).tolist() if by_tokens else [0.25] * 4)


def test_no_weights_make_up_for_a_leak(probed):
    found = probed(around(lambda x: x - x.mean(0) / 2, loss=lambda y: y.exp().sum()), "accumulate")
    assert (found["verdict"], found["weights"]) == ("changed", None)


def test_a_kernel_that_is_wrong_for_batches_does_not_add_up(probed):
    def doubled(x):
        x = x.clone()
        if x.dtype == torch.float32 and len(x) > 1:
            x.register_hook(lambda gradient: 2 * gradient)
        return x

    found = probed(around(doubled), "accumulate")
    assert found["verdict"] == "changed" and "in float64" in found["message"]


def test_accumulate_blames_no_loss_for_targets_that_it_cannot_split(probed):
    def case(loss):
        return lambda: {"model": nn.Linear(6, 8), "inputs": torch.randn(8, 6), "loss": loss}

    targets, weights = torch.randn(8, 8), torch.linspace(1, 2, 8)
    array, flat = targets.numpy().copy(), targets.flatten()
    weighted = case(lambda y: ((y - targets) ** 2 * weights).mean())
    assert probed(weighted, "accumulate")["reduction"] == "mean"
    for held in (lambda: torch.from_numpy(array), lambda: flat.view(-1, 8)):
        found = probed(case(lambda y, held=held: ((y - held()) ** 2).mean()), "accumulate")
        assert found["verdict"] == "skipped" and "cannot be split" in found["message"]
