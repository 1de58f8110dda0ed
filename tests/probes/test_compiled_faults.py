"""A fault that only torch.compile has leads to its operator."""

import functools

import pytest
import torch
from torch import nn

from .models import Apply


def miscompiling(graph, examples):
    """A back end that fuses a sine and the exponential after it wrongly."""
    for node in graph.graph.nodes:
        if node.target is torch.exp and node.args[0].target is torch.sin:
            node.target = torch.expm1
    graph.recompile()
    return graph.forward


def case(backend=None):
    def middle(x):
        return torch.exp(torch.sin(x + 1)) * x

    model = nn.Sequential(nn.Linear(4, 4), Apply(middle), nn.Tanh())
    return torch.compile(model, backend=backend) if backend else model, torch.randn(3, 4)


@pytest.fixture(autouse=True)
def nothing_stays_compiled():
    yield
    torch.compiler.reset()


def test_explain_names_the_operators_that_must_be_compiled_together(explainer):
    made = explainer(case, functools.partial(case, miscompiling))
    made.descend()
    operator = made.found.operator
    assert (made.found.outcome.verdict, operator.name) == ("changed", "sin")
    assert "forward pass" in operator.detail and "together with exp," in operator.detail
    assert "test_compiled_faults.py:" in operator.detail


def test_the_backend_probe_names_them_too(probed, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=miscompiling))
    found = probed(case, "backend", compile=True)
    assert (found["verdict"], found["compiled_operator"]["name"]) == ("changed", "sin")
