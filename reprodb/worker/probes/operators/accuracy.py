"""How far a result is from float64's. Repro scripts hold this, so it imports nothing of ours."""

from __future__ import annotations

import math

import torch

_BLOCK = 2**16  # elements, which stay in the cache


def worst_error(result: torch.Tensor, exact: torch.Tensor) -> float:
    """Of any element x, as a fraction of |x| + rms(x). Infinite for a NaN that `exact` lacks.

    Elements whose exact value the result's dtype cannot hold are left out. If all are zero, the
    error is absolute.
    """
    result, exact, typical = _lined_up(result, exact)
    worst = 0.0
    for ours, theirs in zip(result.split(_BLOCK), exact.split(_BLOCK)) if len(exact) else ():
        apart = ours.to(theirs.dtype, copy=True).sub_(theirs).abs_()
        if not apart.max().item() <= worst * typical:  # most blocks end here
            error = apart.div_(theirs.abs().add_(typical)).max().item()
            worst = max(worst, math.inf if math.isnan(error) else error)
    return worst


def errors_by_piece(
    result: torch.Tensor, exact: torch.Tensor, dtype: torch.dtype, size: int
) -> torch.Tensor:
    """`worst_error` of each run of `size` elements, for a result that was meant to have `dtype`."""
    result, exact, typical = _lined_up(result, exact, dtype)
    errors = (result.to(exact.dtype) - exact).abs_().div_(exact.abs().add_(typical))
    errors = errors.nan_to_num_(math.inf, math.inf)
    whole = max(len(errors) // size, 1) - 1  # the last piece takes what is left over
    last = torch.cat([errors[whole * size :], errors.new_zeros(1)]).amax(0, keepdim=True)
    return torch.cat([errors[: whole * size].view(whole, size).amax(1), last])


def _lined_up(
    result: torch.Tensor, exact: torch.Tensor, dtype: torch.dtype | None = None
) -> tuple[torch.Tensor, torch.Tensor, float]:
    """The elements to compare, and their typical size."""
    limits = torch.finfo(dtype or result.dtype)
    if exact.is_complex():
        result, exact = (torch.view_as_real(t.resolve_conj()) for t in (result, exact))
    result, exact = result.to(exact.device).reshape(-1), exact.reshape(-1)
    norm = exact.norm().item()
    if not norm < limits.max:
        held = exact.abs() < limits.max
        result, exact = result[held], exact[held]
        norm = exact.norm().item()
    # Numbers below the smallest normal one have fewer digits, and some kernels flush them to zero.
    least = limits.tiny / (1 if limits.dtype == "float16" else limits.eps)
    return result, exact, max(norm / math.sqrt(len(exact)), least) if norm else 1.0
