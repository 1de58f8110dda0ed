"""The same case many times over: how many results it has, and how far apart they are."""

from __future__ import annotations

import contextlib
import functools
import statistics
import time
from typing import Any, Mapping

import torch

from reprodb.schema import dtypes
from reprodb.schema.calls import Repeats
from reprodb.schema.records import Fingerprint, digest
from reprodb.schema.tensor_ids import LOSS, Kind, TensorId
from reprodb.verdict import bounds
from reprodb.worker import tensors
from reprodb.worker.case.function import FunctionCase
from reprodb.worker.explain.operator_log import OperatorObserver, computes, dense_values, is_random
from reprodb.worker.measure import statistics as measures
from reprodb.worker.probes.operators.second_calls import OperatorRerun
from reprodb.worker.witness import runs as witnessing
from reprodb.worker.witness.call import Call, is_real

_TRIES = 4  # of each operator


def differences(
    first: Mapping[TensorId, torch.Tensor], other: Mapping[TensorId, torch.Tensor]
) -> dict[TensorId, float]:
    """Of each tensor, as a fraction of its norm. It is 1 for one that has no counterpart."""
    sizes = {
        n: Fingerprint("", [t.numel()], "", measures.summarise(t).norm) for n, t in first.items()
    }
    typical, found = bounds.typical_gradient(sizes), dict.fromkeys([*first, *other], 1.0)
    for name, tensor in first.items():
        if name in other and other[name].shape == tensor.shape:
            scale = bounds.scale(name, sizes[name], typical) or 1.0
            apart = measures.distance(tensor, other[name])
            found[name] = 1.0 if apart.unmatched else min(apart.norm / scale, 1e300)
    return found


def _spread(
    first: Mapping[TensorId, torch.Tensor], other: Mapping[TensorId, torch.Tensor]
) -> float:
    return max(differences(first, other).values(), default=0.0)


class _Signs:
    """The elements of the input gradients whose sign is not the same in every run."""

    def __init__(self, first: Mapping[TensorId, torch.Tensor]) -> None:
        self._first = {n: t for n, t in first.items() if n.kind is Kind.INPUT_GRAD and is_real(t)}
        self._flipped = {n: torch.zeros_like(t, dtype=torch.bool) for n, t in self._first.items()}
        self._largest = 0.0

    def add(self, results: Mapping[TensorId, torch.Tensor]) -> None:
        for name, first in self._first.items():
            other = results.get(name)
            if other is not None and other.shape == first.shape:
                flipped = first.sign() != other.sign()
                self._flipped[name] |= flipped
                if flipped.any():
                    sizes = torch.maximum(first.abs(), other.abs())[flipped]
                    self._largest = max(self._largest, sizes.nan_to_num().max().item())

    def summary(self) -> dict[str, Any] | None:
        sizes = [tensor.abs().flatten().cpu().double() for tensor in self._first.values()]
        if not sum(map(len, sizes)):
            return None
        flipped = sum(int(mask.sum()) for mask in self._flipped.values())
        return {
            "flipped": flipped,
            "total": sum(map(len, sizes)),
            "largest": self._largest if flipped else None,
            "typical": torch.cat(sizes).nan_to_num().median().item(),
        }


def repeats(loaded: FunctionCase, runs: int, narrow: Mapping[Any, str] | None = None) -> Repeats:
    """Results are rounded to the dtypes `narrow` first, to see whether a wider run settles them."""
    bits, seconds, losses, spread, finite = [], [], [], 0.0, False
    for index in range(runs):
        with loaded.rebuild() as built:
            started = time.perf_counter()
            results = loaded.rerun(built)
            if loaded.device.type != "cpu":
                getattr(torch, loaded.device.type).synchronize()
            seconds.append(time.perf_counter() - started)
        for name in results:
            if narrow and dtypes.is_float(narrow.get(name, "")):
                results[name] = results[name].to(getattr(torch, narrow[name]))
        bits.append(digest({name: tensors.sha256(tensor) for name, tensor in results.items()}))
        finite = finite or not any(t.isnan().any() for t in results.values() if is_real(t))
        if index == 0:
            first, signs = results, _Signs(results)
        elif bits[-1] != bits[0]:
            spread = max(spread, _spread(first, results))
            signs.add(results)
        if loaded.case.steps:
            losses.append(results[LOSS].tolist())
    return {
        "bits": bits[0],
        "distinct": len(set(bits)),
        "seconds": statistics.median(seconds),
        "difference": spread,
        "signs": signs.summary(),
        "losses": losses,
        "finite": finite,
    }


def witness_spread(loaded: FunctionCase, runs: int) -> float:
    """How far float64 runs are from each other, each following its own native run's draws."""
    run = functools.partial(witnessing.witness, loaded, adopt=False, device=None)
    results = (run(witnessing.observed(loaded))[0] for _ in range(runs))
    first = next(results)
    return max((_spread(first, other) for other in results), default=0.0)


def rounding_spread(loaded: FunctionCase, runs: int) -> float:
    """How far last-bit changes to the start move the results, with ties left to fall freely.

    Taken in float64: in native runs, a fault that strikes at random would excuse itself.
    """
    observer = witnessing.observed(loaded)
    run = functools.partial(witnessing.witness, loaded, observer, adopt=False, device=None)
    plain, _ = run()
    jitters = (witnessing.jitterer(observer.precision, trial) for trial in range(runs))
    return max(_spread(plain, run(jitter=jitter)[0]) for jitter in jitters)


class _Found(Exception):
    """Ends a run that has shown what it was for."""


class _Repeater(OperatorObserver):
    """Runs each operator several times on the same arguments."""

    found: dict[str, Any] | None = None

    def handle(self, call: Call) -> Any:
        if self.found is None and computes(call) and not is_random(call):
            first = self._attempt(call)
            for _ in range(_TRIES - 1):
                if not all(map(tensors.equal_bits, first, self._attempt(call))):
                    index, phase = self.tracer.running()
                    module = self.tracer.calls[index].name if index >= 0 else None
                    self.found = {"name": str(call.func), "module": module, "phase": phase}
                    raise _Found
        return call.run()

    @staticmethod
    def _attempt(call: Call) -> list[torch.Tensor]:
        found = dense_values(OperatorRerun(call).native())
        if "attention" in call.name and "backward" not in call.name:
            return found[:1]
        return found


def unstable_operator(loaded: FunctionCase, runs: int) -> dict[str, Any] | None:
    """The first operator seen to give two results for the same arguments."""
    for _ in range(runs):
        repeater = _Repeater()
        with contextlib.suppress(_Found):
            repeater.watch(loaded)
        if repeater.found:
            return repeater.found
    return None
