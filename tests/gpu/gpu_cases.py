"""Cases that take CUDA's own code paths. Each has a bug when BUG is set, unless it says not."""

import os

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

BUG = False
EPS = 1e-6 if BUG else 1e-5


def _mlp(*more):
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8), *more)


def _fused(optimizer):
    target = torch.randn(24, 8)
    return {
        "model": _mlp(),
        "inputs": torch.randn(24, 16),
        "loss": lambda output: F.mse_loss(output, target),
        "optimizer": lambda weights: optimizer(weights, lr=0.1 if BUG else 0.01, fused=True),
        "steps": 10,
    }


def fused_adam():
    return _fused(torch.optim.Adam)


def fused_adamw():
    return _fused(torch.optim.AdamW)


def grad_scaler():
    model, target = _mlp(), torch.randn(24, 8)

    def train(x):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.101 if BUG else 0.1)
        scaler, losses = torch.amp.GradScaler(x.device.type, init_scale=1024.0), []
        for _ in range(5):
            optimizer.zero_grad()
            with torch.autocast(x.device.type, torch.float16):
                losses.append(F.mse_loss(model(x), target))
            scaler.scale(losses[-1]).backward()
            scaler.step(optimizer)
            scaler.update()
        return torch.stack(losses).detach()

    return train, torch.randn(24, 16)


def _through_half(first, second, x):
    def run(x):
        hidden = first(x).tanh()
        return second(hidden.half().float() if BUG else hidden)

    return run, x


def stray_half():
    return _through_half(nn.Linear(16, 32), nn.Linear(32, 4), torch.randn(24, 16))


def stray_half_beside_tf32():
    return _through_half(nn.Conv1d(16, 32, 3), nn.Conv1d(32, 8, 3), torch.randn(4, 16, 24))


def cancelling_sum():
    conv, x = nn.Conv1d(16, 32, 1, bias=False), torch.randn(4, 16, 24)

    def run(x):
        y = conv(x)
        return y * (1.001 if BUG else 1), y.sum()

    return run, x - 0.999 * x.mean(2, keepdim=True)


def relu_convnet():
    blocks = [
        nn.Sequential(nn.Conv2d(width, 16, 3, padding=1), nn.BatchNorm2d(16, EPS * 10), nn.ReLU())
        for width in (3, 16, 16, 16, 16, 16)
    ]
    return nn.Sequential(*blocks), torch.randn(4, 3, 24, 24, requires_grad=True)


def _encoder(dropout):
    return nn.TransformerEncoderLayer(32, 4, 64, dropout, "gelu", EPS, batch_first=True)


def transformer():
    return _encoder(0.0), torch.randn(4, 12, 32)


def transformer_in_bfloat16():
    layer = _encoder(0.0).bfloat16()
    layer.norm1.eps = 1e-2 if BUG else 1e-5
    return layer, torch.randn(4, 12, 32).bfloat16()


def _autocast(device):
    """The last operators are ones that only CUDA's autocast runs in float32."""
    model = _mlp(nn.LayerNorm(8, eps=1e-2 if BUG else 1e-5))

    def run(x):
        with torch.autocast(device or x.device.type, torch.bfloat16):
            scores = model(x)
            return scores, scores.softmax(-1), scores.sum()

    return run, torch.randn(24, 16)


def autocast_for_its_device():
    return _autocast(None)


def autocast_for_cuda_alone():
    return _autocast("cuda")


def _recurrent(kind, training=False, dropout=0.3):
    layers = kind(8, 16, 2, dropout=dropout).train(training)
    return (lambda x: layers(x)[0] * (1.001 if BUG else 1)), torch.randn(7, 3, 8)


def lstm_in_eval_mode():
    return _recurrent(nn.LSTM)


def gru_in_eval_mode():
    return _recurrent(nn.GRU)


def packed_by_lengths():
    gru = nn.GRU(8, 16, batch_first=True)

    def run(x, labels, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        states = pad_packed_sequence(gru(packed)[0], batch_first=True)[0]
        return F.cross_entropy(states.sum(1), labels) * (1.001 if BUG else 1)

    return run, (torch.randn(3, 7, 8), torch.tensor([1, 0, 3]), torch.tensor([5, 7, 2]))


def packed_already():
    gru, packed = nn.GRU(8, 16), pack_padded_sequence(torch.randn(7, 3, 8), [7, 5, 2])

    def run(data, sizes):
        return gru(PackedSequence(data, sizes))[1] * (1.001 if BUG else 1)

    return run, (packed.data, packed.batch_sizes)


# These draw dropout's masks, which differ between devices.


def dropout():
    return _mlp(nn.Dropout(0.25), nn.LayerNorm(8, eps=EPS)), torch.randn(24, 16)


def dropout_in_fused_attention():
    return _encoder(0.1), torch.randn(4, 21, 32)


def dropout_in_a_chosen_kernel():
    norm = nn.LayerNorm(8, eps=EPS)

    def run(q, k, v):
        backends = nn.attention.SDPBackend
        with nn.attention.sdpa_kernel(backends.EFFICIENT_ATTENTION if q.is_cuda else backends.MATH):
            mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=0.2, is_causal=True)
        return norm(F.dropout(mixed, 0.1))

    return run, tuple(torch.randn(2, 2, 8, 8, requires_grad=True) for _ in "qkv")


def dropout_between_recurrent_layers():
    return _recurrent(nn.LSTM, training=True)


def dropout_with_no_room_for_float64():
    layer = _encoder(0.1)

    def run(x):
        if x.is_cuda and x.element_size() == 8:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
        return layer(x)

    return run, torch.randn(4, 12, 32)


# Each of these has a test of its own.


def _branch_for_cuda():
    model = _mlp()
    return (lambda x: model(x) * (2 if BUG and x.is_cuda else 1)), torch.randn(24, 16)


def _convolution():
    return nn.Conv2d(32, 32, 3), torch.randn(4, 32, 16, 16)


def _benchmarked():
    torch.backends.cudnn.benchmark = True
    return _convolution()


def _benchmarked_briefly():
    model, x = _convolution()
    return torch.backends.cudnn.flags(enabled=True, benchmark=True)(model), x


def _deterministic_products():
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    return _mlp(), torch.randn(24, 16)


def _deterministic_without_products():
    torch.use_deterministic_algorithms(True)
    return torch.tanh, torch.randn(40, 40)


def _drawn_on_the_device():
    with torch.device("cuda"):
        return _mlp(), torch.randn(24, 16)


def _trained_during_the_run():
    layers = nn.LSTM(8, 16, 2, dropout=0.5 if BUG else 0.3).eval()
    return (lambda x: layers.train()(x)[0]), torch.randn(7, 3, 8)


def _forgets_the_device():
    return (lambda x, offsets: x[0] * (torch.arange(8) + offsets)), (
        torch.randn(2, 8),
        torch.arange(8),
    )


def _no_room_and_no_cpu_kernel():
    model = _mlp(nn.LayerNorm(8, eps=EPS))

    def run(x):
        if x.element_size() == 8 and BUG:
            raise RuntimeError("CUDA out of memory." if x.is_cuda else "There is no CPU kernel.")
        return model(x)

    return run, torch.randn(24, 16)
