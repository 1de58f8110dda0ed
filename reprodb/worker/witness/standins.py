"""Operators that have no float64 kernel, spelled out with ones that do."""

from __future__ import annotations

from typing import Any, Callable

import torch

from reprodb.worker.witness.call import Call


def _grouped_mm(call: Call) -> torch.Tensor:
    """One product for each expert. `offs` cuts whichever operands have no dimension of groups."""
    left, right = call.args[:2]
    if call.argument("bias") is not None:
        raise NotImplementedError("a grouped product with a bias has no float64 form")
    if (offsets := call.argument("offs")) is None:
        return torch.bmm(left, right)
    ends = offsets.tolist()
    spans = [slice(start, end) for start, end in zip([0, *ends], ends)]
    if left.dim() == right.dim():
        return torch.stack([left[:, span] @ right[span] for span in spans])
    result: torch.Tensor = left.new_zeros(left.shape[-2], right.shape[-1])
    for group, span in enumerate(spans):
        if left.dim() == 2:
            result[span] = left[span] @ right[group]
        else:
            result[:, span] = left[group] @ right[:, span]
    return result


OPERATORS: dict[str, Callable[[Call], Any]] = {"_grouped_mm": _grouped_mm}
