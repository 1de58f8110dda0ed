"""The same case many times over: how many results it has, and how far apart they are."""

from __future__ import annotations

import functools
import statistics
import time
from typing import Any, Mapping

import torch

from reprodb import dtypes
from reprodb.capture import statistics as measures
from reprodb.capture import tensors
from reprodb.capture.subject import Subject
from reprodb.capture.witness import runs as witnessing
from reprodb.capture.witness.call import is_real
from reprodb.capture.witness.modes import Observer
from reprodb.records import digest


def _spread(first: Mapping[str, torch.Tensor], other: Mapping[str, torch.Tensor]) -> float:
    """The largest difference of any tensor, as a fraction of its norm."""
    if {n: t.shape for n, t in first.items()} != {n: t.shape for n, t in other.items()}:
        return 1.0
    norms = {name: measures.summarise(tensor).norm for name, tensor in first.items()}
    sizes = [n / first[name].numel() ** 0.5 for name, n in norms.items() if n and "grad." in name]
    worst = 0.0
    for name, tensor in first.items():
        # A gradient that is truly zero is all rounding, so it borrows its neighbours' scale.
        typical = statistics.median(sizes) if sizes and name.startswith("grad.") else 0.0
        scale = max(norms[name], typical * tensor.numel() ** 0.5) or 1.0
        apart = measures.distance(tensor, other[name])
        worst = max(worst, 1.0 if apart.unmatched else min(apart.norm / scale, 1e300))
    return worst


class _Signs:
    """The elements of the input gradients whose sign is not the same in every run."""

    def __init__(self, first: Mapping[str, torch.Tensor]) -> None:
        self._first = {n: t for n, t in first.items() if n.startswith("grad.input.") and is_real(t)}
        self._flipped = {n: torch.zeros_like(t, dtype=torch.bool) for n, t in self._first.items()}
        self._largest = 0.0

    def add(self, results: Mapping[str, torch.Tensor]) -> None:
        for name, first in self._first.items():
            other = results.get(name)
            if other is not None and other.shape == first.shape:
                flipped = first.sign() != other.sign()
                self._flipped[name] |= flipped
                if flipped.any():
                    sizes = torch.maximum(first.abs(), other.abs())[flipped]
                    self._largest = max(self._largest, sizes.nan_to_num().max().item())

    def summary(self) -> dict[str, Any] | None:
        sizes = [tensor.abs().flatten().double().cpu() for tensor in self._first.values()]
        if not sum(map(len, sizes)):
            return None
        flipped = sum(int(mask.sum()) for mask in self._flipped.values())
        return {
            "flipped": flipped,
            "total": sum(map(len, sizes)),
            "largest": self._largest if flipped else None,
            "typical": torch.cat(sizes).nan_to_num().median().item(),
        }


def repeats(subject: Subject, runs: int, narrow: dict[str, str] | None = None) -> dict[str, Any]:
    """Results are rounded to the dtypes `narrow` first, to see whether a wider run settles them."""
    bits, seconds, losses, spread, finite = [], [], [], 0.0, False
    for index in range(runs):
        with subject.rebuild() as instance:
            started = time.perf_counter()
            results = subject.rerun(instance)
            if subject.device.type != "cpu":
                getattr(torch, subject.device.type).synchronize()
            seconds.append(time.perf_counter() - started)
        for name, dtype in (narrow or {}).items():
            if name in results and dtypes.is_float(dtype):
                results[name] = results[name].to(getattr(torch, dtype))
        bits.append(digest({name: tensors.sha256(tensor) for name, tensor in results.items()}))
        finite = finite or not any(t.isnan().any() for t in results.values() if is_real(t))
        if index == 0:
            first, signs = results, _Signs(results)
        elif bits[-1] != bits[0]:
            spread = max(spread, _spread(first, results))
            signs.add(results)
        if subject.case.steps:
            losses.append(results["loss"].double().tolist())
    return {
        "bits": bits[0],
        "distinct": len(set(bits)),
        "seconds": statistics.median(seconds),
        "difference": spread,
        "signs": signs.summary(),
        "losses": losses,
        "finite": finite,
    }


def _observed(subject: Subject) -> Observer:
    observer = Observer()
    with subject.rebuild() as instance:
        subject.rerun(instance, observer.watching())
    return observer


def witness_spread(subject: Subject, runs: int) -> float:
    """How far float64 runs are from each other, each following its own native run's draws."""
    first, spread = None, 0.0
    for _ in range(runs):
        results, _ = witnessing.witness(subject, _observed(subject), adopt=False, device=None)
        if first is None:
            first = results
        else:
            spread = max(spread, _spread(first, results))
    return spread


def rounding_spread(subject: Subject, runs: int) -> float:
    """How far last-bit changes to the start move the results, with ties left to fall freely.

    Taken in float64: in native runs, a fault that strikes at random would excuse itself.
    """
    observer = _observed(subject)
    run = functools.partial(witnessing.witness, subject, observer, adopt=False, device=None)
    plain, _ = run()
    jitters = (witnessing.jitterer(observer.precision, trial) for trial in range(runs))
    return max(_spread(plain, run(jitter=jitter)[0]) for jitter in jitters)


def jittered_losses(subject: Subject, runs: int) -> list[float]:
    """The final loss after last-bit changes to the start, such as another machine would make."""
    observer = _observed(subject)
    return [witnessing.jittered(subject, observer, n)["loss"][-1].item() for n in range(runs)]
