"""Things that people's code does. Each case is recorded as it is, then checked with EDITED set."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

EDITED = False
EPS = 1e-4 if EDITED else 1e-5


def _mlp(eps=1e-5):
    return nn.Sequential(nn.Linear(6, 12), nn.LayerNorm(12, eps=eps), nn.GELU(), nn.Linear(12, 3))


# Where a witness is hard to get.


def _scaled(eps, fused=False, **scaler_options):
    model, labels = _mlp(eps), torch.arange(12) % 3

    def train(x):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=fused)
        scaler, losses = torch.amp.GradScaler("cpu", **scaler_options), []
        for _ in range(5):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                losses.append(F.cross_entropy(model(x), labels))
            scaler.scale(losses[-1]).backward()
            scaler.step(optimizer)
            scaler.update()
        return torch.stack(losses).detach()

    return train, torch.randn(12, 6)


def grad_scaler():
    return _scaled(EPS, init_scale=256.0)


def grad_scaler_that_skips_steps():
    return _scaled(EPS, init_scale=2.0**19)


def grad_scaler_with_fused_adam():
    return _scaled(EPS, fused=True, init_scale=2.0**19)


def _graph(to_sparse):
    edges = torch.eye(10) + torch.rand(10, 10) * (torch.rand(10, 10) < 0.3)
    inputs = to_sparse(edges), torch.randn(10, 12)
    return (lambda edges, x: F.layer_norm(edges @ x, (12,), eps=EPS)), inputs


def csr_input():
    return _graph(torch.Tensor.to_sparse_csr)


def csc_input():
    return _graph(torch.Tensor.to_sparse_csc)


def kernel_that_refuses_float64():
    def kernel(x):
        assert x.element_size() == 4, "only float32"
        return F.layer_norm(x, (48,), eps=EPS)

    return kernel, torch.randn(6, 48)


def _port(eps):
    def in_numpy(x):
        values = x.numpy().astype(np.float32)
        centred = values - values.mean(-1, keepdims=True)
        return torch.from_numpy(centred / np.sqrt(centred.var(-1, keepdims=True) + np.float32(eps)))

    return in_numpy if EDITED else lambda x: F.layer_norm(x, (48,)), torch.randn(6, 48)


def right_port_to_numpy():
    return _port(1e-5)


def wrong_port_to_numpy():
    return _port(1e-3)


def _function(eps):
    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            values = x.detach().numpy().astype(np.float32)
            if EDITED:  # another order of rounding
                return torch.from_numpy(values * (1 / np.sqrt(values * values + np.float32(eps))))
            return torch.from_numpy(values / np.sqrt(values**2 + np.float32(eps)))

    model = _mlp().requires_grad_(False)
    return (lambda x: model(Norm.apply(x.exp().log1p()))), torch.randn(8, 6)


def float32_function_rewritten():
    return _function(0.1)


def float32_function_with_a_slip():
    return _function(0.101 if EDITED else 0.1)


def slice_that_reads_its_storage():
    def windows(x):
        return x.as_strided((4, 4), (2, 1), 12).softmax(-1) * (1.00001 if EDITED else 1)

    return windows, torch.randn(24)[12:]


def float64_metric_of_bfloat16():
    return (lambda x: x.double().var(correction=int(EDITED))), torch.randn(1000).bfloat16()


def gradient_that_is_a_zero_tensor():
    return (lambda x: x.sgn() * (1.001 if EDITED else 1)), torch.randn(6, requires_grad=True)


def input_with_cancelled_elements():
    basis = torch.linalg.qr(torch.randn(8, 8)).Q
    factor = torch.linalg.cholesky(basis * torch.linspace(1, 1.001, 8) @ basis.T)
    return (lambda factor, x: x @ factor * (1.001 if EDITED else 1)), (factor, torch.randn(4, 8))


def numbers_made_by_torch():
    """Each instruction set gives these other last bits, which the subtraction lays bare."""
    drawn = torch.randn(64).sin()
    inputs = drawn.tolist(), drawn.numpy()
    factor = 2 if EDITED else 1
    return (lambda a, b: (torch.tensor(a) - 0.99 * torch.tensor(b)) * factor), inputs


# What a case returns or updates.


def _stepped(model):
    model(torch.randn(8, 6)).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.2 if EDITED else 0.1).step()
    return model


def returns_a_model():
    return {"model": lambda: (_stepped(_mlp()), torch.ones(()))}


def returns_a_model_in_a_dict():
    return {"model": lambda: {"trained": [_stepped(_mlp())]}}


class _HasInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.input = nn.Linear(6, 3)

    def forward(self, x, weight):
        return self.input(x) + (3 * weight - 2 * weight.detach() if EDITED else weight)


def submodule_named_input():
    return _HasInput(), {"x": torch.randn(2, 6), "weight": torch.ones(2, 3, requires_grad=True)}


class _Averaged(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = _mlp()
        self.register_buffer("average", self.net[0].weight.detach().clone())

    def forward(self, x):
        moved = self.average.lerp(self.net[0].weight.detach(), 1e-3)
        self.average.copy_(moved.bfloat16() if EDITED else moved)
        return self.net(x)


def average_through_bfloat16():
    case = {"model": _Averaged(), "inputs": torch.randn(16, 6), "loss": torch.std, "steps": 40}
    return {**case, "optimizer": lambda parameters: torch.optim.Adam(parameters, lr=0.01)}


# Random numbers.


def _after_another_draw(draw, inputs):
    def run(x):
        if EDITED:
            torch.rand(1), np.random.rand()
        return draw(x)

    return run, inputs


def other_samples():
    return _after_another_draw(lambda x: torch.multinomial(x.softmax(-1), 1), torch.randn(24, 30))


def other_permutation():
    return _after_another_draw(lambda x: x[torch.randperm(24)], torch.randn(24, 3))


def other_numpy_noise():
    return _after_another_draw(lambda x: x + x.new_tensor(np.random.randn(24)), torch.randn(24))


class _Checkpointed(nn.Module):
    def __init__(self, frozen=False, dropout=0.2, **options):
        super().__init__()
        self.first, self.options = nn.Linear(6, 6).requires_grad_(not frozen), options
        self.block, self.last = nn.Sequential(nn.Dropout(dropout), _mlp()), nn.Linear(3, 2)

    def forward(self, x):
        x = self.first(x)
        return self.last(checkpoint(self.block, x, **self.options) if EDITED else self.block(x))


def checkpoint_that_draws_again():
    return _Checkpointed(use_reentrant=False, preserve_rng_state=False), torch.randn(8, 6)


def checkpoint_that_keeps_its_draws():
    return _Checkpointed(use_reentrant=False), torch.randn(8, 6)


def checkpoint_that_drops_gradients():
    return _Checkpointed(frozen=True, dropout=0.0, use_reentrant=True), torch.randn(8, 6)


# Training code.


def _accumulated(per_token):
    head, labels = nn.Linear(6, 5), torch.randint(5, (3, 7))
    labels[0, 2:] = labels[2, 4:] = -100
    counts = (labels >= 0).sum(1)

    def loss(x):
        if not EDITED:
            return F.cross_entropy(head(x).mT, labels)
        sums = torch.stack(
            [F.cross_entropy(head(a), b, reduction="sum") for a, b in zip(x, labels, strict=True)]
        )
        return sums.sum() / counts.sum() if per_token else (sums / counts).mean()

    return loss, torch.randn(3, 7, 6)


def accumulation_by_tokens():
    return _accumulated(True)


def accumulation_by_mean_of_means():
    return _accumulated(False)


def _resumed(with_scheduler):
    model = _mlp()

    def start():
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)

    def train(batches):
        tools = start()
        for step, batch in enumerate(batches):
            if EDITED and step == 4:
                saved, tools = copy.deepcopy([tool.state_dict() for tool in tools]), start()
                for tool, state in zip(tools[: 1 + with_scheduler], saved, strict=False):
                    tool.load_state_dict(state)
            model.zero_grad()
            model(batch).square().mean().backward()
            for tool in tools:
                tool.step()
        return model(batches[0]).detach()

    return train, torch.randn(8, 4, 6)


def resume_with_its_scheduler():
    return _resumed(True)


def resume_without_its_scheduler():
    return _resumed(False)


class _Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, entering):
        return 2 * ctx.saved_tensors[0] * entering[:1]


def backward_that_weights_all_rows_alike():
    model = _mlp()
    return (lambda x: _Square.apply(model(x)) if EDITED else model(x) ** 2), torch.randn(8, 6)


def cached_decoding_in_bfloat16():
    project = nn.Linear(16, 48).bfloat16().requires_grad_(False)

    def decode(x):
        if not EDITED:
            return F.scaled_dot_product_attention(*project(x).chunk(3, -1), is_causal=True)
        cache, outputs = [], []
        for token in x.split(1, -2):
            cache.append(project(token))
            q, k, v = torch.cat(cache, -2).chunk(3, -1)
            outputs.append((q[..., -1:, :] @ k.mT / 4).softmax(-1) @ v)
        return torch.cat(outputs, -2)

    return decode, torch.randn(2, 2, 12, 16).bfloat16()


def _logging_zeros(count):
    """The keys' bias has a true gradient of zero, and float16 loses a few other elements."""
    model = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))
    backends = nn.attention.SDPBackend

    def train(batches):
        optimizer, losses, zeros = torch.optim.AdamW(model.parameters(), lr=1e-3), [], []
        for x in batches:
            optimizer.zero_grad()
            kernel = nn.attention.sdpa_kernel(backends.MATH if EDITED else backends.FLASH_ATTENTION)
            with kernel, torch.autocast("cpu", torch.float16):
                mixed = F.scaled_dot_product_attention(*(layer(x) for layer in model[:3]))
                losses.append(F.mse_loss(model[3](mixed), x) / 50)
            losses[-1].backward()
            optimizer.step()
            zeros.append(sum(count(parameter.grad) for parameter in model.parameters()))
        return {"losses": torch.stack(losses).detach(), "zeros": torch.stack(zeros)}

    return train, torch.randn(8, 2, 2, 10, 16)


def log_of_zero_gradients():
    return _logging_zeros(lambda gradient: (gradient == 0).sum())


def log_of_nonzero_gradients():
    return _logging_zeros(torch.count_nonzero)


def count_that_really_changed():
    return (lambda x: (F.threshold(x, 0.2 if EDITED else 0.0, 0.0) == 0).sum()), torch.randn(200)
