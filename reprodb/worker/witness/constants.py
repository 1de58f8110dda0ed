"""Constants that code looks up by dtype, and that must not change when the dtype is widened."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any, Callable
from unittest.mock import patch

import torch

from reprodb.worker import tensors
from reprodb.worker.witness.tape import Tape

_NativeDtype = Callable[[Any, torch.dtype], torch.dtype]


def recording(tape: Tape) -> contextlib.ExitStack:
    return _asking(tape.put)


def replaying(tape: Tape) -> contextlib.ExitStack:
    stack = _asking(lambda key, dtype: tape.take(key) or dtype)
    # nn.TransformerEncoder leaves its fast path under any function mode, and then fills the
    # padded rows that the native run left as zeros.
    stack.enter_context(patch.object(torch.overrides, "has_torch_function", lambda tensors: False))
    return stack


def _asking(native: _NativeDtype) -> contextlib.ExitStack:
    real_finfo, real_rms_norm = torch.finfo, getattr(torch, "rms_norm", None)

    def finfo(dtype: Any = None) -> Any:
        caller = sys._getframe(1)
        line = caller.f_code.co_filename, caller.f_lineno
        return real_finfo(native(line, dtype or torch.get_default_dtype()))

    def rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
        assert real_rms_norm is not None
        dtype = native("rms_norm", input.dtype) if eps is None else input.dtype
        if dtype != input.dtype:
            eps = _rms_norm_epsilon(real_rms_norm, dtype, input.device)
        return real_rms_norm(input, normalized_shape, weight, eps)

    stack = contextlib.ExitStack()
    stack.enter_context(patch.object(torch, "finfo", finfo))
    if real_rms_norm is not None:
        stack.enter_context(patch.object(torch, "rms_norm", rms_norm))
    return stack


@functools.lru_cache(maxsize=None)
def _rms_norm_epsilon(rms_norm: Any, dtype: torch.dtype, device: torch.device) -> float:
    """Measured, since releases disagree on whether it is the dtype's own or float32's."""
    with tensors.unobserved():
        small = 2.0**-12
        seen = rms_norm(torch.full((1,), small, dtype=dtype, device=device), (1,)).item()
    return min(
        (2.0**-23, 2.0**-10, 2.0**-7), key=lambda eps: abs(small / (small**2 + eps) ** 0.5 - seen)
    )
