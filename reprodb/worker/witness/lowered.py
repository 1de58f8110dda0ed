"""Precision that a device lowers by itself: where TF32 applies, and whether autocast is on."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any, Iterator
from unittest.mock import patch

import torch

from reprodb.schema.settings import has_tf32
from reprodb.worker.process import environment, switches
from reprodb.worker.witness.call import Call

_CUDNN = frozenset(
    """convolution _convolution convolution_backward cudnn_convolution cudnn_convolution_relu
    cudnn_convolution_add_relu cudnn_convolution_transpose _cudnn_rnn""".split()
)
_PRODUCTS = frozenset(
    """mm bmm addmm addbmm baddbmm _addmm_activation _grouped_mm _trilinear _euclidean_dist
    affine_grid_generator conv_tbc linalg_pinv _native_multi_head_attention
    _transformer_encoder_layer_fwd""".split()
)


def tf32_in(call: Call) -> str:
    """The switch that lets this call use TF32, on a GPU that has it: cudnn, matmul or none."""
    if call.name not in _CUDNN and call.name not in _PRODUCTS:
        return ""
    first = call.args[0]
    if first.dtype not in (torch.float32, torch.complex64) or not _has_tf32(first.device):
        return ""
    if first.device.type == "xpu":
        return "matmul" if getattr(torch.backends.mkldnn, "allow_tf32", False) else ""
    # Without cuDNN, a convolution is a matrix product.
    if call.name in _PRODUCTS or not torch.backends.cudnn.enabled:
        return "matmul" if switches.value("matmul_precision") in ("high", "medium") else ""
    allowed = switches.value("cudnn_tf32")
    if isinstance(allowed, str):  # as "conv tf32, rnn ieee"
        allowed = f"{'rnn' if call.name == '_cudnn_rnn' else 'conv'} tf32" in allowed
    return "cudnn" if allowed else ""


@functools.lru_cache(maxsize=None)
def _has_tf32(device: torch.device) -> bool:
    override = {"NVIDIA_TF32_OVERRIDE": os.environ.get("NVIDIA_TF32_OVERRIDE")}
    return has_tf32({**environment.platform_facts(device), **override})


@contextlib.contextmanager
def noting_autocast(devices: set[str]) -> Iterator[None]:
    """Add each device type for which autocast is switched on. A dispatch mode cannot see that."""
    enter: Any = torch.autocast.__enter__

    def noted(context: Any) -> Any:
        if context._enabled:
            devices.add(context.device)
        return enter(context)

    with patch.object(torch.autocast, "__enter__", noted):
        yield
