"""The state of a training run where it was stopped, and over the steps after. What differs?"""

from __future__ import annotations

import hashlib
from typing import Any, Iterator, Sequence

import numpy as np
import torch

from reprodb.schema.calls import Resumption, Unrestored
from reprodb.schema.tensor_ids import Kind
from reprodb.worker import tensors
from reprodb.worker.build import Build
from reprodb.worker.measure import statistics
from reprodb.worker.process import random_state
from reprodb.worker.script.loop import parameters_of

_TRAINED = ("weight", "buffer", "average")
_KINDS = {Kind.PARAM: "weight", Kind.BUFFER: "buffer", Kind.CONSTANT: "attribute"}


def _digest(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return tensors.sha256(value.detach().to_dense())
    if isinstance(value, np.ndarray):
        return hashlib.sha256(value.tobytes()).hexdigest()
    return [*map(_digest, value)] if isinstance(value, (list, tuple)) else value


class Trail:
    """Call `begin` before the first step after the stop, and `stepped` after each."""

    def __init__(self, built: Build, optimizers: Any, schedulers: Any, scalers: Any) -> None:
        self._built = built
        self._optimizers, self._schedulers, self._scalers = optimizers, schedulers, scalers
        self.before: dict[tuple[str, str], Any] = {}
        self.after: dict[tuple[str, str], Any] = {}
        self.steps: list[dict[str, Any]] = []
        self.weights: dict[str, torch.Tensor] = {}

    def _state(self) -> Iterator[tuple[tuple[str, str], Any]]:
        for held, tensor in self._built.state_after_run().items():
            if held.kind in _KINDS:
                kind = "average" if self._built.is_average(held) else _KINDS[held.kind]
                yield (kind, held.path), _digest(tensor)
        for path, module in self._built.contents.modules().items():
            for key, value in vars(module).items():
                if type(value) in (bool, int, float):
                    yield ("attribute", f"{path}.{key}".lstrip(".")), repr(value)
        for optimizer in self._optimizers:
            states = [optimizer.state.get(p, {}) for p in parameters_of(optimizer)]
            for key in sorted({key for state in states for key in state}):
                name = f"{type(optimizer).__name__}'s {key}"
                yield ("optimizer", name), [_digest(state.get(key)) for state in states]
        for scheduler in self._schedulers:
            for key, value in vars(scheduler).items():
                if type(value) in (int, float) and not key.startswith("_"):
                    yield ("scheduler", f"{type(scheduler).__name__}'s {key}"), value
        for key, value in (item for s in self._scalers for item in s.state_dict().items()):
            yield ("scaler", key.strip("_")), value
        for name, state in random_state.read().items():
            yield ("generator", name), _digest(state)

    def _snapshot(self) -> dict[tuple[str, str], Any]:
        found: dict[tuple[str, str], Any] = {}
        with tensors.unobserved():
            for key, value in self._state():
                found.setdefault(key, []).append(value)
        return found

    def begin(self) -> None:
        self.before = self._snapshot()

    def stepped(self, loss: float, rates: Sequence[float], batch: Sequence[str]) -> None:
        self.after = self._snapshot()
        state = {key: own for key, own in self.after.items() if key[0] in _TRAINED}
        self.steps.append({"loss": repr(loss), "rates": rates, "batch": batch, "state": state})
        with tensors.unobserved():
            self.weights = {
                n: p.detach().clone() for n, p in self._built.contents.parameters().items()
            }


def compared(unbroken: Trail, resumed: Trail, stop: int) -> Resumption:
    pairs = list(zip(unbroken.steps, resumed.steps))
    parted = (step for step, pair in enumerate(pairs, stop + 1) if _apart(*pair))
    gaps = (
        statistics.distance(old, resumed.weights[name]).norm / (statistics.summarise(old).norm or 1)
        for name, old in unbroken.weights.items()
        if name in resumed.weights and resumed.weights[name].shape == old.shape
    )
    difference = min(max(gaps, default=0.0), 1e300)
    return {
        "rate_moved": len({repr(step["rates"]) for step in unbroken.steps}) > 1,
        "stop": stop,
        "steps": len(pairs),
        "first_step": next(parted, None),
        "unrestored": _unrestored(unbroken, resumed),
        "rates_differ": any(one["rates"] != other["rates"] for one, other in pairs),
        "batches_differ": any(one["batch"] != other["batch"] for one, other in pairs),
        "difference": difference,
    }


def _apart(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """What only one run holds, such as the checkpoint that it loaded, does not count."""
    moved = any(other["state"].get(key, own) != own for key, own in one["state"].items())
    return moved or any(one[key] != other[key] for key in ("loss", "rates"))


def _unrestored(unbroken: Trail, resumed: Trail) -> list[Unrestored]:
    return [
        {
            "kind": key[0],
            "name": key[1],
            "exists": key in resumed.before,
            "advances": before != unbroken.after.get(key),
            "rejoins": unbroken.after.get(key) == resumed.after.get(key),
        }
        for key, before in unbroken.before.items()
        if before != resumed.before.get(key)
    ]
