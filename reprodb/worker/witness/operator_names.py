"""What a record says of one ATen call, so that the atlas can be asked about it."""

from __future__ import annotations

import linecache
import sys
from typing import Any

import torch

from reprodb.schema import dtypes
from reprodb.schema.case_names import variant
from reprodb.worker import tensors
from reprodb.worker.witness.call import Call

# Like views, these work nothing out. Many calls of them are reprodb's own.
_IDLE = frozenset(
    """_local_scalar_dense _unsafe_view clone copy empty empty_like empty_strided equal fill full
    full_like is_same_size lift_fresh_copy new_empty new_empty_strided new_full new_ones new_zeros
    ones ones_like resize scalar_tensor set unsafe_split unsafe_split_with_sizes zero zeros
    zeros_like""".split()
)
# Functions that torch may take apart before any mode sees them, by an operator that they then call.
_COMPOSITES = {"_softmax": "scaled_dot_product_attention", "rsqrt": "rms_norm"}
_DISPATCHERS = ("reprodb.worker.", "torch._compile", "torch._dynamo.", "torch._ops")


def of(call: Call, result: Any) -> list[str]:
    """As in "addmm@bfloat16". An operator on integers has no dtype."""
    name, library = call.name, call.func.namespace
    if name in _IDLE or library in ("prim", "profiler") or _is_view(call):
        return []
    names = [name if library == "aten" else f"{library}::{name}"]
    if name in _COMPOSITES and f"{_COMPOSITES[name]}(" in _calling_line():
        names.append(_COMPOSITES[name])
    dtype = _first_float((*call.args, result))
    return [variant(each, dtype) for each in names]


def _is_view(call: Call) -> bool:
    return bool(call.func.is_view or torch.Tag.inplace_view in call.func.tags)


def _first_float(values: Any) -> str | None:
    for value in values:
        if isinstance(value, torch.Tensor):
            if value.is_floating_point() or value.is_complex():
                return dtypes.real(tensors.dtype_name(value))
        elif isinstance(value, (list, tuple)) and (found := _first_float(value[:1])):
            return found
    return None


def _calling_line() -> str:
    """A function mode would know for sure, but it turns off torch's fast paths and moves bits."""
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_DISPATCHERS):
        frame = frame.f_back
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
