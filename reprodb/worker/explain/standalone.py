"""The part of a repro script that is the same in every one. It may import nothing of ours."""

from __future__ import annotations

import base64
import zlib
from typing import Any, Callable

import torch


def load(spec: dict[str, Any]) -> torch.Tensor:
    """A tensor with its recorded bytes and strides, since the layout can choose the kernel."""
    raw = bytearray(zlib.decompress(base64.b64decode(spec["data"])))
    dtype = getattr(torch, spec["dtype"])
    flat = torch.frombuffer(raw, dtype=dtype).clone() if raw else torch.empty(0, dtype=dtype)
    return flat.to(spec["device"]).as_strided(spec["shape"], spec["stride"])


def results(function: Callable[..., Any], inputs: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The outputs, and the gradients of a fixed weighting of them."""
    leaves = {name: load(spec).requires_grad_(spec["grad"]) for name, spec in inputs.items()}
    torch.manual_seed(0)
    written = {name: leaves[name].clone() for name, spec in inputs.items() if spec["written"]}
    outputs = function(**{**leaves, **written})
    found = {f"output {index}": tensor for index, tensor in enumerate(outputs)}
    roots = [tensor for tensor in outputs if tensor.requires_grad]
    counts = [torch.arange(root.numel(), device=root.device).view(root.shape) for root in roots]
    weights = [((n * n % 251 % 16 * 2 - 15) / 16).to(r.dtype) for n, r in zip(counts, roots)]
    if roots:
        torch.autograd.backward(roots, weights)
    found.update({f"gradient of {n}": t.grad for n, t in leaves.items() if t.grad is not None})
    return {name: tensor.detach().cpu() for name, tensor in found.items()}


def gap(ours: torch.Tensor | None, theirs: torch.Tensor) -> tuple[float, str]:
    """The difference as a fraction of the largest value, and in words. Zero is for equal bits."""
    if ours is None or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return float("inf"), "missing, or of another shape or dtype"
    one, other = (torch.cat([t.flatten()] * 2).view(torch.uint8) for t in (ours, theirs))
    if torch.equal(one, other):
        return 0.0, "identical"
    wide = torch.complex128 if ours.is_complex() else torch.float64
    one, other = ours.cpu().to(wide), theirs.cpu().to(wide)
    lost = int((one.isfinite() != other.isfinite()).sum())
    if lost:
        return float("inf"), f"{lost} of {one.numel()} elements are NaN or Inf on one side only"
    apart, size = (t.abs().nan_to_num(0.0, 0.0) for t in (one - other, other))
    largest, scale = apart.max().item(), size.max().item()
    words = f"{int((apart > 0).sum())} of {one.numel()} elements differ, by up to {largest:.3g}"
    return max(largest / (scale or 1), 1e-300), f"{words} (largest value {scale:.3g})"


def report(found: dict[str, torch.Tensor], recorded: dict[str, Any]) -> int:
    """Print how these results compare with each side's. Returns 1 unless they are the first's."""
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    differing = []
    for side, specs in recorded.items():
        print(f"against the {side} results:")
        gaps = {n: gap(found.get(n), load({**s, "device": "cpu"})) for n, s in specs.items()}
        for name, (_, words) in gaps.items():
            print(f"  {name}: {words}")
        differing.append(any(size for size, _ in gaps.values()))
    return 1 if differing[0] else 0
