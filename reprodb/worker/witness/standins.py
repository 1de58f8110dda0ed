"""Operators that have no float64 kernel, spelled out with ones that do."""

from __future__ import annotations

from typing import Any, Callable

import torch

from reprodb.worker.containers import mapped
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


def _single(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.is_floating_point() else value


def _fused_optimizer(call: Call) -> Any:
    """CUDA's kernels read these as float32, whatever their dtype."""
    counters = ("state_steps", "lr", "grad_scale", "found_inf")
    return call.with_arguments(lambda value: mapped(_single, value), *counters).run()


def _unscale(call: Call) -> None:
    """`found_inf` is left to the Follower, since it is the native run that overflows."""
    gradients, _, inverse = call.args
    for gradient in gradients:
        gradient.mul_(inverse.reshape(()))


def _update_scale(call: Call) -> Any:
    narrow = call.with_arguments(_single, "self", "found_inf")
    return call.args[0].copy_(narrow.run())


UNSCALE = "_amp_foreach_non_finite_check_and_unscale"
OPERATORS: dict[str, Callable[[Call], Any]] = {
    "_grouped_mm": _grouped_mm,
    UNSCALE: _unscale,
    "_amp_update_scale": _update_scale,
    **{f"_fused_{name}": _fused_optimizer for name in ("adagrad", "adam", "adamw", "sgd")},
}
