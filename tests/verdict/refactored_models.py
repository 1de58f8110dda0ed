"""Models before and after a refactor. Each takes `new`, and a norm's `eps` to plant a slip with."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import nn

import reprodb


class Net(nn.Module):
    """`run` gets the module first. The parts are built in the order given."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            if isinstance(part, nn.Module | nn.Parameter):
                setattr(self, name, part)
            else:
                self.register_buffer(name, part)

    def forward(self, *inputs):
        return self.run(self, *inputs)


class Conv1D(nn.Module):
    """A linear layer that holds its weight as [in, out], and draws it as nn.Linear does."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(inputs, outputs).uniform_(-1, 1) / inputs**0.5)
        self.bias = nn.Parameter(torch.empty(outputs).uniform_(-1, 1) / inputs**0.5)

    def forward(self, x):
        return x @ self.weight + self.bias


def norm(x, eps):
    return F.layer_norm(x, x.shape[-1:], eps=eps)


def tokens(width=16):
    return torch.randn(2, 6, width, requires_grad=True)


def _feed(new, eps, width=16):
    parts = nn.LayerNorm(width, eps), nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
    if new:
        return nn.Sequential(parts[0], parts[1], nn.GELU(), parts[2])
    named = dict(zip(("norm", "up", "down"), parts, strict=True))
    return Net(lambda m, x: m.down(F.gelu(m.up(m.norm(x)))), **named)


def renamed(new, eps):
    return _feed(new, eps), tokens()


def renamed_and_filled(new, eps):
    return reprodb.portable_fill(_feed(new, eps)), reprodb.portable_fill(tokens(), key="x")


def renamed_and_too_large_to_keep(new, eps):
    return _feed(new, eps, 640), tokens(640)


def filled_and_too_large_to_keep(new, eps):
    model = nn.Sequential(reprodb.portable_fill(_feed(new, eps, 640), key="feed"))
    return model, reprodb.portable_fill(tokens(640), key="x")


def built_in_another_order(new, eps):
    names = ("second", "first") if new else ("first", "second")
    layers = {name: nn.Linear(16, 16) for name in names}
    return Net(lambda m, x: m.second(norm(m.first(x), eps)), **layers), tokens()


def renamed_and_built_in_another_order(new, eps):
    if not new:
        return built_in_another_order(new, eps)
    layers = {"late": nn.Linear(16, 16), "early": nn.Linear(16, 16)}
    return Net(lambda m, x: m.late(norm(m.early(x), eps)), **layers), tokens()


def numbered_anew(new, eps):
    first, second, third = (nn.Linear(16, 16) for _ in range(3))
    layers = [first, second, third, nn.LayerNorm(16, eps)]
    if not new:
        layers.insert(1, nn.Identity())
    return nn.Sequential(*layers), tokens()


def _attend(m, q, k, v, eps):
    return m.out(norm(F.scaled_dot_product_attention(q, k, v), eps))


def projections_fused(new, eps, linear=nn.Linear):
    """The parts are built and called as k, q, v, but fused as q, k, v."""

    def apart(m, x):
        k, q, v = m.k(x), m.q(x), m.v(x)
        return _attend(m, q, k, v, eps)

    if new:
        parts = {"qkv": linear(16, 48), "out": linear(16, 16)}
        return Net(lambda m, x: _attend(m, *m.qkv(x).chunk(3, -1), eps), **parts), tokens()
    return Net(apart, **{name: nn.Linear(16, 16) for name in ("k", "q", "v", "out")}), tokens()


def projections_split(new, eps):
    return projections_fused(not new, eps)


def fused_and_transposed(new, eps):
    return projections_fused(new, eps, Conv1D)


def into_multihead_attention(new, eps):
    """MultiheadAttention has an initialiser of its own, so both sides are given one."""

    def by_hand(m, x):
        return norm(m.out(F.scaled_dot_product_attention(m.q(x), m.k(x), m.v(x))), eps)

    if new:
        attention = nn.MultiheadAttention(16, 1, batch_first=True)
        model = Net(lambda m, x: norm(m.attention(x, x, x)[0], eps), attention=attention)
    else:
        model = Net(by_hand, **{name: nn.Linear(16, 16) for name in ("q", "k", "v", "out")})
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model, tokens()


def conv1d_to_linear(new, eps):
    linear = nn.Linear if new else Conv1D
    return nn.Sequential(linear(16, 48), linear(48, 48), nn.LayerNorm(48, eps)), tokens()


def convolution_to_linear(new, eps):
    if new:
        return Net(lambda m, x: norm(m.mix(x), eps), mix=nn.Linear(16, 12)), tokens()
    return Net(lambda m, x: norm(m.mix(x.mT).mT, eps), mix=nn.Conv1d(16, 12, 1)), tokens()


def experts_stacked(new, eps):
    if new:
        stacked = nn.Parameter(torch.randn(5, 16, 8))
        model = Net(lambda m, x: norm(torch.einsum("bti,eio->bteo", x, m.w), eps), w=stacked)
    else:
        each = nn.ParameterList(torch.randn(16, 8) for _ in range(5))
        model = Net(lambda m, x: norm(torch.stack([x @ w for w in m.each], 2), eps), each=each)
    return model, tokens()


def dead_parameters_removed(new, eps):
    parts = {} if new else {"unused": nn.Linear(16, 16)}
    return Net(lambda m, x: norm(m.used(x), eps), **parts, used=nn.Linear(16, 16)), tokens()


def bias_before_a_norm_removed(new, eps):
    layers = nn.Conv1d(6, 8, 3, bias=not new), nn.InstanceNorm1d(8, eps), nn.Conv1d(8, 8, 3)
    return nn.Sequential(*layers), tokens()


def mask_buffer_removed(new, eps):
    def run(m, x):
        mask = {"is_causal": True} if new else {"attn_mask": m.mask}
        return norm(F.scaled_dot_product_attention(m.q(x), x, x, **mask), eps)

    parts = {} if new else {"mask": torch.ones(6, 6).tril().bool()}
    return Net(run, q=nn.Linear(16, 16), **parts), tokens()


def output_gains_a_key(new, eps):
    def run(m, x):
        scores = norm(m.body(x), eps)
        return {"extra": m.head(scores), "scores": scores} if new else {"scores": scores}

    return Net(
        run, body=nn.Linear(16, 16), **({"head": nn.Linear(16, 16)} if new else {})
    ), tokens()


@dataclasses.dataclass
class Both:
    hidden: torch.Tensor
    scores: torch.Tensor


def tuple_to_dataclass(new, eps):
    def run(m, x):
        hidden = m.body(x)
        return Both(hidden, norm(hidden, eps)) if new else (hidden, norm(hidden, eps))

    return Net(run, body=nn.Linear(16, 16)), tokens()


def gated_layers_renamed_and_called_in_another_order(new, eps):
    def run(m, x):
        if new:
            up = m.up(x)
            return norm(m.down(F.silu(m.gate(x)) * up), eps)
        return norm(m.w2(F.silu(m.w1(x)) * m.w3(x)), eps)

    def block():
        names = ("up", "down", "gate") if new else ("w1", "w2", "w3")
        layers = nn.Linear(16, 24), nn.Linear(24, 16), nn.Linear(16, 24)
        return Net(run, **dict(zip(names, layers, strict=True)))

    return nn.Sequential(block(), block()), tokens()


def parameters_renamed_and_declared_in_another_order(new, eps):
    scale, shift = ("gain", "offset") if new else ("a", "b")
    parts = {name: nn.Parameter(torch.randn(16)) for name in (scale, shift)[:: -1 if new else 1]}
    return Net(lambda m, x: norm(x, eps) * getattr(m, scale) + getattr(m, shift), **parts), tokens()


def mask_turned_boolean(new, eps):
    mask = torch.ones(6, 6).tril()
    parts = {f"layer{new}": nn.Linear(16, 6), "mask": mask.bool() if new else mask}
    return Net(lambda m, x: norm(getattr(m, f"layer{new}")(x) * m.mask, eps), **parts), tokens()


def inputs_by_keyword(new, eps):
    model, x, y = nn.Bilinear(16, 16, 8), tokens(), tokens()
    inputs = {"left": x, "right": y} if new else (x, y)
    return (lambda left, right: norm(model(left, right), eps)), inputs


def training_with_batch_norm(new, eps):
    parts = {"first": nn.Linear(16, 8, bias=False), "norm": nn.BatchNorm1d(6, eps)}
    model = nn.Sequential(*parts.values()) if new else Net(lambda m, x: m.norm(m.first(x)), **parts)
    target = torch.randn(2, 6, 8)
    return {
        "model": model,
        "inputs": tokens(),
        "loss": lambda output: F.mse_loss(output, target),
        "optimizer": lambda parameters: torch.optim.Adam(parameters, 1e-2),
        "steps": 3,
    }


REFACTORS = [
    renamed,
    renamed_and_filled,
    renamed_and_too_large_to_keep,
    filled_and_too_large_to_keep,
    built_in_another_order,
    renamed_and_built_in_another_order,
    numbered_anew,
    projections_fused,
    projections_split,
    fused_and_transposed,
    into_multihead_attention,
    conv1d_to_linear,
    convolution_to_linear,
    experts_stacked,
    dead_parameters_removed,
    bias_before_a_norm_removed,
    mask_buffer_removed,
    output_gains_a_key,
    tuple_to_dataclass,
    gated_layers_renamed_and_called_in_another_order,
    parameters_renamed_and_declared_in_another_order,
    mask_turned_boolean,
    inputs_by_keyword,
    training_with_batch_norm,
]
