"""Which module `explain` names, and the trace behind it."""

import dataclasses
from collections import OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from reprodb.engine.run import running
from reprodb.engine.side import Job, Side
from reprodb.errors import StoreError
from reprodb.verdict import trace
from reprodb.verdict.divergence import locate
from reprodb.verdict.rule import compare


class Block(nn.Module):
    """Two layers share an input, one activation works in place on a view, and one is used twice."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(12)
        self.left, self.right = nn.Linear(12, 12), nn.Linear(12, 12)
        self.relu, self.tanh = nn.ReLU(inplace=True), nn.Tanh()
        self.gain = 0.5

    def forward(self, x):
        y = self.norm(x)
        y = self.tanh(self.relu(self.left(y)) * self.gain) + self.tanh(self.right(y))
        return x + y


def case(edit=lambda model: None):
    def build():
        model = nn.Sequential(OrderedDict(a=Block(), b=Block(), head=nn.Linear(12, 4)))
        x = torch.randn(3, 5, 12, requires_grad=True)
        return edit(model) or model, (x,)

    return build


def after(name, change):
    def edit(model):
        module = model.get_submodule(name)
        sound = module.forward
        module.forward = lambda x: change(sound(x))

    return edit


def before(name, change):
    def edit(model):
        module = model.get_submodule(name)
        sound = module.forward
        module.forward = lambda x: sound(change(x))

    return edit


def weaker_gradient(y):
    return y.detach() + (y - y.detach()) * 0.9


def named(explainer):
    place = explainer.found.first_difference
    return place and (place.module, place.phase)


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda m: setattr(m.b.norm, "eps", 1e-2), ("b.norm", "forward")),
        (lambda m: setattr(m.b, "gain", 0.51), ("b", "forward")),
        (before("a.relu", lambda y: y.mul_(1.1)), ("a.relu", "forward")),
        (after("b.tanh", lambda y: y * 1.1), ("b.tanh", "forward")),
        (before("a.right", weaker_gradient), ("a.right", "backward")),
        (before("a.left", weaker_gradient), ("a.left", "backward")),
        (before("b.left", torch.Tensor.detach), ("b.left", "backward")),
        (after("b.right", torch.Tensor.detach), ("b.right", "backward")),
        (after("a.left", lambda y: y / 0), ("a.left", "forward")),
    ],
)
def test_the_module_and_phase_of_a_fault_are_named(explainer, edit, expected, dtype):
    assert named(explainer(case(), case(edit), dtype)) == expected


def test_other_bits_and_the_fault_are_told_apart(explainer):
    def edit(model):
        after("a.norm", lambda y: y / 3 * 3)(model)
        model.b.norm.eps = 1e-2

    found = explainer(case(), case(edit)).found.to_json()
    assert found["first_other_bits"]["module"] == "a.norm"
    assert found["first_beyond_tolerance"]["module"] == "b.norm"
    assert found["first_difference"] == found["first_beyond_tolerance"]


def test_rounding_alone_exceeds_no_tolerance(explainer):
    found = explainer(case(), case(after("b.left", lambda y: y / 3 * 3))).found.to_json()
    assert (found["verdict"], found["first_beyond_tolerance"]) == ("rounding", None)
    assert found["first_difference"]["module"] == "b.left"


def test_an_unchanged_case_has_no_difference(explainer):
    found = explainer(case(), case()).found.to_json()
    assert (found["verdict"], found["first_difference"]) == ("identical", None)


def chain(*layers):
    return lambda: (
        nn.Sequential(*(make() for make in layers)),
        torch.randn(6, 9, requires_grad=True),
    )


def test_an_inserted_module_that_renumbers_the_rest_is_not_blamed(explainer):
    golden = chain(nn.Tanh, nn.Softplus, nn.ELU)
    made = explainer(golden, chain(nn.Tanh, nn.Identity, lambda: nn.Softplus(1.1), nn.ELU))
    assert named(made) == ("2", "forward")
    assert (made.found.divergence.inserted, made.found.first_difference.type) == (["1"], "Softplus")


def test_an_inserted_or_removed_module_that_matters_is_blamed(explainer):
    short, long = chain(nn.Tanh, nn.ELU), chain(nn.Tanh, nn.Softplus, nn.ELU)
    assert explainer(short, long).found.first_difference.type == "Softplus"
    removed = explainer(long, short).found
    assert (removed.first_difference.type, removed.divergence.removed) == ("Softplus", ["1"])


def test_a_buffer_is_placed_when_nothing_else_moves(explainer):
    golden = chain(nn.Tanh, lambda: nn.BatchNorm1d(9))
    actual = chain(nn.Tanh, lambda: nn.BatchNorm1d(9, momentum=0.2))
    assert named(explainer(golden, actual)) == ("1", "forward")


def test_a_shared_weight_blames_the_user_at_fault(explainer):
    def tied(model):
        model.b.left.weight = model.a.left.weight

    def faulty(model):
        tied(model)
        layer = model.b.left
        layer.forward = lambda x: nn.functional.linear(x, weaker_gradient(layer.weight), layer.bias)

    assert named(explainer(case(tied), case(faulty))) == ("b.left", "backward")


def test_checkpointing_is_traced_once(explainer):
    def saving(model):
        sound = model.a.forward
        model.a.forward = lambda x: checkpoint(sound, x, use_reentrant=False)

    def faulty(model):
        saving(model)
        before("a.right", weaker_gradient)(model)

    assert named(explainer(case(saving), case(faulty))) == ("a.right", "backward")


def test_a_changed_loss_is_named(explainer):
    def with_loss(power):
        return lambda: dict(
            zip(("model", "inputs"), case()(), strict=True), loss=lambda y: y.pow(power).sum()
        )

    assert named(explainer(with_loss(2), with_loss(4))) == ("loss", "forward")


def measured(context, build):
    with running(context, Side(Job("case", "", None, "python", build))) as run:
        return run.complete()


def test_tracing_keeps_the_bits_and_the_fast_path(context):
    def encoder():
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        return nn.Sequential(layer).eval().requires_grad_(False), torch.randn(2, 7, 16)

    call = nn.Module.__call__
    for build in (case(), encoder):
        record = measured(context, build)
        traced = {p.reading.bits for p in trace.read(record).points if p.reading}
        assert record.tensors["output"].sha256[:12] in traced
    assert [call.name for call in trace.read(record).calls][:3] == ["", "", "0"]
    assert "0.linear1" not in [call.name for call in trace.read(record).calls]
    assert nn.Module.__call__ is call


def test_a_long_trace_is_cut_to_the_budget(context):
    small = dataclasses.replace(
        context, project=dataclasses.replace(context.project, budget_mb=0.1)
    )
    record = measured(small, chain(*[nn.Tanh] * 100))
    assert 0 < sum(a.nbytes for k, a in record.arrays.items() if k.startswith("trace/")) <= 25_000
    assert not trace.read(record).complete


def test_without_a_trace_nothing_is_guessed(context):
    golden, actual = (measured(context, b) for b in (case(), case(after("a.left", torch.sin))))
    golden.arrays = {k: a for k, a in golden.arrays.items() if not k.startswith("trace/")}
    found = locate(golden, actual, compare(golden, actual))
    assert (found.bits, found.tolerance) == (None, None)


@pytest.mark.parametrize(
    "table",
    [b"{", b"[]", b'{"complete":true,"calls":[],"tensors":[],"points":[[5,"in","0",-1,-1,true]]}'],
)
def test_a_damaged_trace_is_an_error(context, table):
    record = measured(context, chain(nn.Tanh))
    record.arrays["trace/table"] = np.frombuffer(table, np.uint8)
    with pytest.raises(StoreError, match="Record the case again"):
        trace.read(record)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from("ABC"), min_size=1, max_size=12), st.data())
def test_calls_keep_their_partners_across_an_insertion(kinds, data):
    at = data.draw(st.integers(0, len(kinds)))
    old, new = (
        [trace.ModuleCall(str(index), kind, -1) for index, kind in enumerate(side)]
        for side in (kinds, [*kinds[:at], "New", *kinds[at:]])
    )
    assert trace.pair_calls(old, new) == {i: i + (i >= at) for i in range(len(kinds))}
