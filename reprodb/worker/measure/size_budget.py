"""Spending a record's size budget: which tensors are kept whole."""

from __future__ import annotations

from typing import Collection, Iterable, Mapping

import torch

from reprodb.schema import sketch
from reprodb.schema.tensor_ids import Kind, TensorId


def _size(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def is_tiny(tensor: torch.Tensor) -> bool:
    """Kept whatever the budget, since a sketch of it would be no smaller."""
    return tensor.numel() * (2 if tensor.is_complex() else 1) <= sketch.SIZE


def _fitting(
    candidates: Iterable[tuple[TensorId, torch.Tensor]], room: float
) -> dict[TensorId, int]:
    chosen = {}
    for name, tensor in candidates:
        if is_tiny(tensor) or _size(tensor) <= room:
            chosen[name] = _size(tensor)
            room -= _size(tensor)
    return chosen


def choose(
    state: Mapping[TensorId, torch.Tensor], results: Mapping[TensorId, torch.Tensor], room: float
) -> tuple[Collection[TensorId], Collection[TensorId]]:
    """The names of the state and of the results to keep whole.

    State comes first if it all fits, as it can then be replayed. Otherwise its small parts get
    half the room: beside pretrained weights, the input is what a seed fails to fix.
    """
    room -= sum(_size(t) for t in (*state.values(), *results.values()) if is_tiny(t))
    large = {name: tensor for name, tensor in state.items() if not is_tiny(tensor)}
    kept: Collection[TensorId] = large
    if sum(map(_size, large.values())) > room:
        others = [(name, t) for name, t in large.items() if name.kind is not Kind.PARAM]
        kept = _fitting(others, room / 2)
    room -= sum(_size(state[name]) for name in kept)

    def priority(item: tuple[TensorId, torch.Tensor]) -> tuple[bool, int]:
        return item[0].kind not in (Kind.OUTPUT, Kind.LOSS, Kind.INPUT_GRAD), _size(item[1])

    ranked = sorted(((n, t) for n, t in results.items() if not is_tiny(t)), key=priority)
    return (
        {*kept, *(name for name, tensor in state.items() if is_tiny(tensor))},
        {*_fitting(ranked, room), *(name for name, tensor in results.items() if is_tiny(tensor))},
    )
