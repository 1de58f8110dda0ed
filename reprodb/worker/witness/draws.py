"""Random numbers. The same seed gives other values in float64, so the native ones are replayed."""

from __future__ import annotations

import hashlib
from typing import Any, Callable

import numpy as np
import torch

from reprodb.schema import sketch
from reprodb.worker import statistics
from reprodb.worker.witness.call import Call
from reprodb.worker.witness.tape import Tape

OPERATORS = frozenset(
    """bernoulli binomial cauchy exponential geometric log_normal multinomial native_dropout
    normal poisson rand rand_like randint randint_like randn randn_like random randperm uniform
    _sample_dirichlet _standard_gamma""".split()
)


class Draws:
    def __init__(self) -> None:
        self.tape = Tape()
        self.dropout = False
        self.sketch = np.zeros(sketch.SIZE)  # of all the values drawn, to compare two records by
        self._calls = hashlib.sha256()
        self._count = 0

    @property
    def digest(self) -> str:
        return self._calls.hexdigest()[:16] if self._count else ""

    def record(self, call: Call) -> Any:
        if _has_tensor_moments(call):
            return _scaled_normal(call, self.record)
        result = call.run()
        drawn = result[1] if call.name == "native_dropout" else result
        self.tape.put((call.name, drawn.shape), drawn.clone())
        self.dropout |= str(call.func) in ("aten.native_dropout.default", "aten.bernoulli_.float")
        # Values that depend on the model's own results say nothing about the seed.
        if not _has_tensor_parameters(call):
            numbers = [value for value in call.args if isinstance(value, (int, float))]
            self._calls.update(repr((call.name, list(drawn.shape), numbers)).encode())
            self.sketch += np.resize(statistics.summarise(drawn).sketch, sketch.SIZE)
            self._count += 1
        return result

    def replay(self, call: Call) -> Any:
        if _has_tensor_moments(call):
            return _scaled_normal(call, self.replay)
        result = call.run()
        drawn = result[1] if call.name == "native_dropout" else result
        recorded = self.tape.take((call.name, drawn.shape))
        # Gamma samples vary smoothly with the model's results, whose rounding they would carry.
        if recorded is not None and call.name not in ("_sample_dirichlet", "_standard_gamma"):
            drawn.copy_(recorded)
            if call.name == "native_dropout" and call.argument("train") is not False:
                kept = 1 - call.argument("p")
                result[0].copy_(call.args[0] * drawn / (kept or 1))
        return result


def _has_tensor_parameters(call: Call) -> bool:
    first_is_a_shape = call.in_place or call.name.endswith(("_like", "dropout"))
    return any(isinstance(value, torch.Tensor) for value in call.args[first_is_a_shape:])


def _has_tensor_moments(call: Call) -> bool:
    return call.name == "normal" and _has_tensor_parameters(call) and "out" not in call.kwargs


def _scaled_normal(call: Call, draw: Callable[[Call], Any]) -> torch.Tensor:
    """normal(mean, std) as ATen computes it, so that only the draw itself is replayed."""
    mean, std = call.argument("mean"), call.argument("std")
    blank = torch.empty_like(mean + std, memory_format=torch.contiguous_format)
    generator = {"generator": call.kwargs.get("generator")}
    values: torch.Tensor = draw(Call(torch.ops.aten.normal_.default, (blank,), generator))
    return values.mul_(std).add_(mean)
