"""Spending a record's size budget: which tensors are kept whole, and what is kept of decisions."""

from __future__ import annotations

from typing import Collection, Iterable, Mapping

import numpy as np
import torch

from reprodb.case import Case
from reprodb.errors import CaseError, suggest
from reprodb.schema import sketch
from reprodb.worker import statistics, tensors
from reprodb.worker.witness.call import is_real

_MAX_PREDICTIONS = 2**16
_MAX_SIGNS = 2**22


def _size(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def is_tiny(tensor: torch.Tensor) -> bool:
    """Kept whatever the budget, since a sketch of it would be no smaller."""
    return tensor.numel() * (2 if tensor.is_complex() else 1) <= sketch.SIZE


def _fitting(candidates: Iterable[tuple[str, torch.Tensor]], room: float) -> dict[str, int]:
    chosen = {}
    for name, tensor in candidates:
        if is_tiny(tensor) or _size(tensor) <= room:
            chosen[name] = _size(tensor)
            room -= _size(tensor)
    return chosen


def choose(
    state: Mapping[str, torch.Tensor], results: Mapping[str, torch.Tensor], room: float
) -> tuple[Collection[str], Collection[str]]:
    """The names of the state and of the results to keep whole.

    State comes first if it all fits, as it can then be replayed. Otherwise its small parts get
    half the room: beside pretrained weights, the input is what a seed fails to fix.
    """
    room -= sum(_size(t) for t in (*state.values(), *results.values()) if is_tiny(t))
    large = {name: tensor for name, tensor in state.items() if not is_tiny(tensor)}
    kept: Collection[str] = large
    if sum(map(_size, large.values())) > room:
        others = [(name, t) for name, t in large.items() if not name.startswith("param.")]
        kept = _fitting(others, room / 2)
    room -= sum(_size(state[name]) for name in kept)

    def priority(item: tuple[str, torch.Tensor]) -> tuple[bool, int]:
        return not item[0].startswith(("output", "loss", "grad.input.")), _size(item[1])

    ranked = sorted(((n, t) for n, t in results.items() if not is_tiny(t)), key=priority)
    return (
        {*kept, *(name for name, tensor in state.items() if is_tiny(tensor))},
        {*_fitting(ranked, room), *(name for name, tensor in results.items() if is_tiny(tensor))},
    )


def prediction_name(case: Case, results: Mapping[str, torch.Tensor]) -> str | None:
    """The output whose argmax is the model's prediction."""
    scores = [
        name
        for name, tensor in results.items()
        if name.startswith("output")
        and is_real(tensor)
        and -tensor.dim() <= case.class_dim < tensor.dim()
        and tensor.shape[case.class_dim] > 1
    ]
    if case.predictions is None:
        return next((name for name in scores if "logits" in name), scores[0] if scores else None)
    if case.predictions not in scores:
        raise CaseError(
            f'"predictions" names {case.predictions!r}, which is not a float output with classes '
            f"along dimension {case.class_dim}. {suggest(str(case.predictions), scores)}"
        )
    return case.predictions


def predictions(scores: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each argmax, and its lead over the runner-up."""
    rows = scores.movedim(dim, -1).reshape(-1, scores.shape[dim]).cpu()
    rows = rows if rows.dtype == torch.float64 else rows.float()
    best = rows.topk(2).values
    return rows.argmax(1), (best[:, 0] - best[:, 1]).nan_to_num()


def decisions(case: Case, results: Mapping[str, torch.Tensor]) -> dict[str, np.ndarray]:
    """Predictions and input-gradient signs. Very many are kept only if a case fails on them."""
    arrays = {}
    name = prediction_name(case, results)
    if name is not None:
        count = results[name].numel() // results[name].shape[case.class_dim]
        if count <= _MAX_PREDICTIONS or "argmax" in case.fail_on:
            classes, margins = predictions(results[name], case.class_dim)
            arrays[f"argmax/{name}"] = tensors.to_numpy(classes.int())
            arrays[f"margin/{name}"] = tensors.to_numpy(margins.float())
    room = float("inf") if "sign" in case.fail_on else _MAX_SIGNS
    for name, gradient in results.items():
        if name.startswith("grad.input.") and is_real(gradient) and gradient.numel() <= room:
            room -= gradient.numel()
            line = statistics.reals(gradient)
            sides = torch.cat([line > 0, line < 0]).cpu().numpy()
            arrays[f"signs/{name}"] = np.packbits(sides)
    return arrays
