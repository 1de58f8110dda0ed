"""cuDNN's LSTM and GRU: one operator for all layers and steps, as in native/cudnn/RNN.cpp.

Its dropout masks stay inside, it follows cuDNN's TF32 flag, and it has no backward in eval mode.
Packed sequences, and runs with cuDNN off, go through the fused cells instead.
"""

import functools

import torch

from simulated_cuda.kernels import opaque

aten = torch.ops.aten
_LIBRARY = torch.library.Library("aten", "IMPL")
_MODES = {2: aten.lstm.input, 3: aten.gru.input}
_AUTOGRAD = torch._C.DispatchKey.AutogradFunctionality


def register(has_tf32):
    for mode, operator in _MODES.items():
        for key in ("AutogradCUDA", "CUDA"):
            _LIBRARY.impl(operator, functools.partial(_choose, mode), key)
    _LIBRARY.impl("_cudnn_rnn", opaque(functools.partial(_forward, has_tf32)), "CUDA")
    _LIBRARY.impl("_cudnn_rnn_backward", opaque(functools.partial(_backward, has_tf32)), "CUDA")


def _choose(mode, x, state, weights, biased, layers, dropout, train, both_ways, batch_first):
    options = layers, dropout, train, both_ways, batch_first
    hidden, cell = state if mode == 2 else (state, None)
    if not torch.backends.cudnn.enabled or (mode == 2 and hidden.shape != cell.shape):
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        return _MODES[mode]._op_dk(composite, x, state, weights, biased, *options)
    results = aten._cudnn_rnn(
        x, weights, 2 + 2 * biased, None, hidden, cell, mode, hidden.shape[-1], 0, layers,
        batch_first, dropout, train, both_ways, [], None,
    )  # fmt: skip
    return results[: 3 if mode == 2 else 2]


def _on_host(has_tf32, seed, mode, tensors, stride, *options):
    """`tensors` are the input, the hidden state, the cell state and the weights."""
    leaves = [None if t is None else t.cpu() for t in tensors]
    dtype = leaves[0].dtype
    if has_tf32 and dtype == torch.float32 and torch.backends.cudnn.rnn.fp32_precision == "tf32":
        for matrix in (t for t in (leaves[0], *leaves[3:]) if t.dim() > 1):
            matrix.view(torch.int32).add_(0x1000).bitwise_and_(~0x1FFF)
    wide = torch.promote_types(dtype, torch.float32)
    x, hidden, cell, *weights = leaves = [
        None if t is None else t.to(wide).requires_grad_() for t in leaves
    ]
    with torch.random.fork_rng([]), torch.enable_grad(), _without_onednn():
        torch.default_generator.manual_seed(seed)
        state = (hidden, cell) if mode == 2 else hidden
        return leaves, _MODES[mode](x, state, weights, stride == 4, *options)


def _without_onednn():
    return torch.backends.mkldnn.flags(False, allow_tf32=None, fp32_precision=None)


def _with_autograd():
    return torch._C._SetExcludeDispatchKeyGuard(_AUTOGRAD, False)


def _forward(
    has_tf32, x, weights, stride, buffer, hidden, cell, mode, width, projected, layers,
    batch_first, dropout, train, both_ways, sizes, dropout_state,
):  # fmt: skip
    seed = torch.randint(2**31, (1,), device="cuda") if dropout and train else x.new_zeros(1).long()
    options = layers, dropout, train, both_ways, batch_first
    _, results = _on_host(has_tf32, int(seed), mode, (x, hidden, cell, *weights), stride, *options)
    output, *states = (result.detach().to(x) for result in results)
    return output, states[0], states[1] if mode == 2 else x.new_empty(0), seed, x.new_empty(0)


def _backward(
    has_tf32, x, weights, stride, buffer, hidden, cell, output, to_output, to_hidden, to_cell,
    mode, width, projected, layers, batch_first, dropout, train, both_ways, sizes, dropout_state,
    seed, wanted,
):  # fmt: skip
    if not train:
        raise RuntimeError("cudnn RNN backward can only be called in training mode")
    options = layers, dropout, train, both_ways, batch_first
    with _with_autograd():
        tensors = x, hidden, cell, *weights
        detached = [None if t is None else t.detach() for t in tensors]
        leaves, results = _on_host(has_tf32, int(seed), mode, detached, stride, *options)
        entering = [
            torch.zeros_like(result) if gradient is None else gradient.to(result)
            for result, gradient in zip(results, (to_output, to_hidden, to_cell), strict=False)
        ]
        torch.autograd.backward(results, entering)
    gradients = [None if leaf is None else leaf.grad.to(x) for leaf in leaves]
    return *gradients[:3], gradients[3:]
