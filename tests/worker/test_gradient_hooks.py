"""Large results are reduced as they arrive, which must change nothing in a record."""

import dataclasses
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import reprodb
from reprodb import config
from reprodb.goldens.finding import find_record
from reprodb.worker.case import large_outputs, passes
from reprodb.worker.case.function import FunctionCase
from reprodb.worker.measure import statistics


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


def large_outputs_that_feed_each_other():
    layer = nn.Linear(8, 64)

    def model(x):
        hidden = layer(x)
        masked = hidden.masked_fill(torch.arange(64) % 5 == 0, -1e9)
        return hidden, hidden.square().mT, masked, hidden.detach(), hidden.mean()

    return model, torch.randn(2, 32, 8, requires_grad=True)


def large_output_and_a_loss():
    return {"model": nn.Linear(8, 64), "inputs": torch.randn(64, 8), "loss": torch.var}


@pytest.fixture(autouse=True)
def small_outputs_count_as_large(monkeypatch):
    monkeypatch.setattr(large_outputs, "_LARGE", 4096)


@pytest.mark.parametrize(
    "case",
    [
        plain,
        accumulated_twice,
        hook_reads_a_gradient,
        large_outputs_that_feed_each_other,
        large_output_and_a_loss,
    ],
)
def test_the_record_is_the_same_without_streaming(project, monkeypatch, case):
    assert reprodb.record(case, golden="streamed").to_json()["warnings"] == []
    monkeypatch.setattr(FunctionCase, "can_stream", False)
    assert reprodb.record(case, golden="kept")
    one, other = (find_record(config.load(name), case.__name__) for name in ("streamed", "kept"))
    assert one.measurement.repeats and one.measurement.witness
    assert dataclasses.asdict(one.measurement) == dataclasses.asdict(other.measurement)
    assert (one.tensors, one.unmasked) == (other.tensors, other.unmasked)
    assert one.data.arrays.keys() == other.data.arrays.keys()


def test_a_witness_gradient_is_freed_before_the_next_is_computed(project):
    alive = []

    def case():
        model, x = plain()
        model[0].weight.register_hook(lambda g: alive.append((g.dtype, model[2].weight.grad)))
        return model, x

    assert reprodb.record(case)
    assert {kept is None for dtype, kept in alive if dtype == torch.float64} == {True}


@pytest.mark.parametrize("loss", [None, torch.sum])
def test_a_large_witness_output_is_freed_before_the_backward_pass(project, loss):
    alive = []

    def case():
        layer = nn.Linear(8, 64)

        def model(x):
            output = layer(x)
            held = weakref.ref(output)
            output.register_hook(lambda gradient: alive.append((gradient.dtype, held())))
            return output

        return {"model": model, "inputs": torch.randn(64, 8), "loss": loss}

    assert reprodb.record(case)
    assert {kept is None for dtype, kept in alive if dtype == torch.float64} == {True}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_large_output_gets_the_same_default_weights_piece_by_piece(monkeypatch, dtype):
    output = torch.empty(701, 1, 3, 259, dtype=dtype).permute(1, 2, 3, 0)
    in_pieces = passes.default_weights("output", output)
    monkeypatch.setattr(large_outputs, "_LARGE", output.numel() + 1)
    at_once = passes.default_weights("output", output)
    assert torch.equal(in_pieces, at_once) and in_pieces.stride() == at_once.stride()


@pytest.mark.parametrize("size", [0, 7, 300_000])
@pytest.mark.parametrize("last", [1.0, float("nan"), float("-inf")])
def test_a_sketch_alone_is_that_of_the_summary(size, last):
    values = torch.linspace(-1, 2, size)
    values[-1:] = last
    assert np.array_equal(statistics.sketch_of(values), statistics.summarise(values).sketch)
