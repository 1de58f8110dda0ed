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
    if exact.is_complex():
        result, exact = (torch.view_as_real(t.resolve_conj()) for t in (result, exact))
    limits = torch.finfo(result.dtype)
    result, exact = result.to(exact.device).reshape(-1), exact.reshape(-1)
    norm = exact.norm().item()
    if not norm < limits.max:
        held = exact.abs() < limits.max
        result, exact = result[held], exact[held]
        norm = exact.norm().item()
    # Numbers below the smallest normal one have fewer digits, and some kernels flush them to zero.
    least = limits.tiny / (1 if result.dtype == torch.float16 else limits.eps)
    typical, worst = max(norm / math.sqrt(len(exact)), least) if norm else 1.0, 0.0
    for ours, theirs in zip(result.split(_BLOCK), exact.split(_BLOCK)) if len(exact) else ():
        apart = ours.to(theirs.dtype, copy=True).sub_(theirs).abs_()
        if not apart.max().item() <= worst * typical:  # most blocks end here
            error = apart.div_(theirs.abs().add_(typical)).max().item()
            worst = max(worst, math.inf if math.isnan(error) else error)
    return worst
