"""Large gradients are reduced as they arrive, which must change nothing in a record."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import reprodb
from reprodb import config
from reprodb.goldens.finding import find_record
from reprodb.worker.loaded_case import LoadedCase


def plain():
    return nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512)), torch.randn(4, 512)


def accumulated_twice():
    layer = nn.Linear(512, 512)

    def model(x):
        return checkpoint(layer, checkpoint(layer, x, use_reentrant=True), use_reentrant=True)

    return model, torch.randn(4, 512, requires_grad=True)


def hook_reads_a_gradient():
    model, x = plain()
    model[0].weight.register_hook(lambda gradient: gradient / model[2].weight.grad.norm())
    return model, x


@pytest.mark.parametrize("case", [plain, accumulated_twice, hook_reads_a_gradient])
def test_the_record_is_the_same_without_streaming(project, monkeypatch, case):
    assert reprodb.record(case, golden="streamed").to_json()["warnings"] == []
    monkeypatch.setattr(LoadedCase, "can_stream", False)
    assert reprodb.record(case, golden="kept")
    one, other = (find_record(config.load(name), case.__name__) for name in ("streamed", "kept"))
    assert one.measurement.repeats and one.measurement.witness
    assert dataclasses.asdict(one.measurement) == dataclasses.asdict(other.measurement)
    assert one.tensors == other.tensors


def test_a_witness_gradient_is_freed_before_the_next_is_computed(project):
    alive = []

    def case():
        model, x = plain()
        model[0].weight.register_hook(lambda g: alive.append((g.dtype, model[2].weight.grad)))
        return model, x

    assert reprodb.record(case)
    assert {kept is None for dtype, kept in alive if dtype == torch.float64} == {True}
