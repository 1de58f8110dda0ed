"""The operators that torch tests itself with, on its own sample inputs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db

from benchmarks.outside.bugs import Built

_DTYPES = (torch.float32, torch.complex64, torch.float64, torch.int64, torch.bfloat16, torch.bool)
ENTRIES = {op.full_name: op for op in op_db}
UNDEFINED = dict.fromkeys(
    "empty empty_like empty_permuted empty_strided new_empty new_empty_strided".split(),
    "it returns uninitialised memory",
)


def samples(entry: str) -> Iterator[Built]:
    op = ENTRIES[entry]
    dtype = next((each for each in _DTYPES if each in op.supported_dtypes("cpu")), None)
    if dtype is None:
        raise NotImplementedError("it does not run on the CPU")
    gradients = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    # `op.sample_inputs` gives the same samples, but searches the stack for a test on each call.
    for sample in op.sample_inputs_func(op, "cpu", dtype, gradients):
        yield call, {"args": (sample.input, *sample.args), "kwargs": sample.kwargs}
