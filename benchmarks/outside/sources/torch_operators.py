"""The operators that torch tests itself with, on its own sample inputs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db

from benchmarks.outside.bugs import Built

ENTRIES = {op.full_name: op for op in op_db if torch.float32 in op.supported_dtypes("cpu")}
UNDEFINED = dict.fromkeys(
    "empty empty_like empty_permuted empty_strided new_empty new_empty_strided".split(),
    "it returns uninitialised memory",
)


def samples(entry: str) -> Iterator[Built]:
    op = ENTRIES[entry]
    gradients = op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    # `op.sample_inputs` gives the same samples, but searches the stack for a test on each call.
    for sample in op.sample_inputs_func(op, "cpu", torch.float32, gradients):
        yield call, {"args": (sample.input, *sample.args), "kwargs": sample.kwargs}
