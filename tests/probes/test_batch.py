"""The batch probe: leaks between samples, padding, and flipped predictions."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from reprodb.errors import CaseError

from .models import PASSING, QUESTIONS, around


def test_a_sound_model_passes_at_every_batch_size(probed):
    found = probed(QUESTIONS["input_gradient"], "batch")
    assert found["verdict"] in PASSING and found["passed"] and found["leak"] is None
    assert [row["size"] for row in found["sizes"]] == [2, 8]


@pytest.mark.parametrize(
    ("function", "phase"),
    [
        (lambda x: x - 1e-3 * x.mean(0), "forward"),
        (lambda x: x.roll(1, 0), "forward"),
        (lambda x: x.transpose(0, 1).reshape(x.shape), "forward"),
        (lambda x: x + (x.mean(0) - x.mean(0).detach()), "backward"),
    ],
)
def test_a_leak_is_changed_and_located(probed, function, phase):
    found = probed(around(function), "batch")
    assert (found["verdict"], found["passed"]) == ("changed", False)
    assert (found["leak"]["module"], found["leak"]["phase"]) == ("1", phase)


def test_batch_norm_that_refuses_a_lone_sample_is_still_caught(probed):
    found = probed(
        lambda: (nn.Sequential(nn.Tanh(), nn.BatchNorm1d(3)), torch.randn(5, 3)), "batch"
    )
    assert (found["verdict"], found["against"], found["leak"]["module"]) == ("changed", 2, "1")


def test_the_batch_may_lie_along_another_dimension(probed):
    def recurrent(**more):
        return lambda: {"model": nn.GRU(4, 6), "inputs": torch.randn(5, 3, 4), **more}

    assert probed(recurrent(), "batch")["verdict"] == "changed"
    for given in (1, {"input.0": 1}):
        assert probed(recurrent(batch_dim=given), "batch")["verdict"] in PASSING
    assert "Did you mean" in probed(recurrent(batch_dim={"input.9": 1}), "batch")["message"]
    with pytest.raises(CaseError, match="batch_dim"):
        probed(recurrent(batch_dim="first"), "batch")


def test_padding_must_be_masked(probed):
    def pad(x):
        return F.pad(x, (0, 0, 0, 3))

    sound = probed(around(torch.tanh, pad=pad), "batch")
    assert sound["verdict"] in PASSING and sound["sizes"][-1]["padded"]
    found = probed(around(lambda x: x.softmax(1), pad=pad), "batch")
    assert found["verdict"] == "changed" and found["message"].startswith("Padding")


@pytest.mark.parametrize("sides", [(3, 0), (2, 1)])
@pytest.mark.parametrize("from_mask", [True, False])
def test_padding_may_come_first(probed, sides, from_mask):
    def case():
        words, places = nn.Embedding(20, 8), nn.Embedding(12, 8)

        def model(tokens, mask):
            counted = mask if from_mask else torch.ones_like(mask)
            x = (words(tokens) + places(counted.cumsum(1))) * mask[..., None]
            return x.cumsum(1), x.sum(1)

        tokens = torch.randint(1, 20, (4, 6))
        inputs = tokens, torch.ones_like(tokens)
        return {"model": model, "inputs": inputs, "pad": lambda *a: [F.pad(t, sides) for t in a]}

    found = probed(case, "batch")
    assert found["passed"] is from_mask and found["sizes"][-1]["padded"]


def test_flipped_predictions_fail_below_the_agreement_asked_for(probed):
    def tied():
        """The classes differ by one rounding, which the batch size decides."""

        def model(x):
            other = x / 3 * 3 if len(x) > 1 else x
            return torch.stack([x, other], -1)

        return model, torch.randn(4, 200)

    found = probed(tied, "batch")
    assert (found["verdict"], found["passed"]) == ("rounding", False)
    assert found["agreement"] < 0.99 and found["sizes"][0]["margin"] < 1e-6
    assert probed(tied, "batch", min_agreement=0.5)["passed"]
    assert not probed(tied, "backend")["passed"]


@pytest.mark.parametrize("name", ["batch", "accumulate"])
@pytest.mark.parametrize(("samples", "verdict"), [(3, "skipped"), (5, "changed")])
def test_an_odd_batch_does_not_hide_batch_norm(probed, name, samples, verdict):
    def case():
        model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4))
        return {"model": model, "inputs": torch.randn(samples, 6), "loss": lambda y: y.exp().sum()}

    assert probed(case, name)["verdict"] == verdict


def test_buffers_that_each_call_advances_are_no_leak(probed):
    def case():
        return nn.utils.parametrizations.spectral_norm(nn.Linear(64, 64)), torch.randn(4, 64)

    assert {probed(case, name)["verdict"] for name in ("batch", "accumulate")} <= set(PASSING)


def test_outputs_that_cannot_be_split_are_named(probed):
    found = probed(lambda: (lambda x: (x * 2, x.sum(0)), torch.randn(8, 3)), "batch")
    assert found["not_compared"] == ["output.1"] and "output.1" in found["message"]


def test_a_table_that_grows_on_first_use_is_not_rewound(probed):
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.length = 2
            self.register_buffer("table", torch.arange(2.0))

        def forward(self, x):
            if x.shape[1] > self.length:
                self.length, self.table = x.shape[1], torch.arange(float(x.shape[1]))
            return x + self.table

    assert probed(lambda: (Positions(), torch.randn(4, 5)), "batch")["verdict"] == "identical"
