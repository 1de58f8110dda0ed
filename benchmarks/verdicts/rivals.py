"""The rules that people use today. Each says whether one tensor passes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from reprodb.schema.records import Record

_BY_HAND = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2, "autocast": 5e-2}


def tensors(record: Record) -> dict[str, Tensor]:
    return {
        name: torch.from_numpy(record.arrays[f"values/{name}"].view(np.uint8).copy())
        .view(getattr(torch, fingerprint.dtype))
        .reshape(fingerprint.shape)
        for name, fingerprint in record.tensors.items()
    }


def assert_close(golden: Tensor, actual: Tensor, wide: Tensor | None, precision: str) -> bool:
    try:
        torch.testing.assert_close(actual, golden)
    except AssertionError:
        return False
    return True


def regressions(golden: Tensor, actual: Tensor, wide: Tensor | None, precision: str) -> bool:
    """pytest-regressions applies numpy.isclose with its defaults."""
    return bool(np.isclose(actual.double().numpy(), golden.double().numpy(), equal_nan=True).all())


def by_hand(golden: Tensor, actual: Tensor, wide: Tensor | None, precision: str) -> bool:
    bound = _BY_HAND[precision]
    return torch.allclose(actual, golden, rtol=bound, atol=bound)


def dynamo_same(golden: Tensor, actual: Tensor, wide: Tensor | None, precision: str) -> bool:
    from torch._dynamo.utils import same

    return bool(same(golden, actual, wide, log_error=lambda *arguments: None))


RULES: dict[str, Callable[[Tensor, Tensor, Tensor | None, str], bool]] = {
    "assert_close": assert_close,
    "pytest-regressions": regressions,
    "hand-set": by_hand,
    "dynamo same": dynamo_same,
}


def verdicts(
    golden: dict[str, Tensor], actual: dict[str, Tensor], wide: dict[str, Tensor], precision: str
) -> dict[str, bool]:
    def layout(found: dict[str, Tensor]) -> object:
        return {name: (tensor.shape, tensor.dtype) for name, tensor in found.items()}

    return {
        label: layout(golden) == layout(actual)
        and all(rule(golden[name], actual[name], wide.get(name), precision) for name in golden)
        for label, rule in RULES.items()
    }
