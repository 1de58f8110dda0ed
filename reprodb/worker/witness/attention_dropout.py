"""Fused attention keeps its dropout mask to itself, and the witness needs it."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator
from unittest.mock import patch

import torch

from reprodb.worker.witness.call import Call

_FUSED = frozenset(
    f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")
)


def drops(call: Call) -> bool:
    return call.name in _FUSED and call.argument("dropout_p") > 0 and not call.args[0].is_nested


def mask_shape(call: Call) -> torch.Size:
    query, key = call.args[:2]
    return torch.Size((*query.shape[:-1], key.shape[-2]))


def dropout_mask(call: Call, rewind: Callable[[], Any]) -> torch.Tensor:
    """Ask the kernel itself, since its mask depends on shapes and the generator alone.

    With equal scores and one-hot values, each element of the output is one attention weight, which
    is zero if it was dropped. `rewind` puts the generator back to where it stood before the call.
    """
    value = call.args[2]
    length, width = value.shape[-2:]
    blank = call.with_arguments(_zeros, "query", "key", "attn_bias")
    parts = []
    for start in range(0, length, width):
        one_hot = torch.zeros_like(value)
        one_hot[..., start : start + width, :].diagonal(0, -2, -1).fill_(1)
        rewind()
        parts.append(blank.replacing(2, one_hot).run()[0][..., : length - start] != 0)
    return torch.cat(parts, -1)


def _zeros(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """With the same strides, since a bias has to stay aligned."""
    if tensor is None:
        return None
    extent = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    return tensor.new_zeros(extent).as_strided(tensor.shape, tensor.stride())


@contextlib.contextmanager
def with_math_kernel() -> Iterator[None]:
    """No fused kernel takes float64, so a model that insists on one would have no witness."""
    switch, before = torch._C._set_sdp_use_math, torch.backends.cuda.math_sdp_enabled()
    switch(True)
    try:
        with patch.object(torch._C, "_set_sdp_use_math", lambda enabled: None):
            yield
    finally:
        switch(before)
