"""Along which dimension a tensor holds its samples. Probes and ranks both ask."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Iterable, Sequence

from reprodb.schema.tensor_ids import Kind, TensorId


def stated(batch_dim: int | Mapping[str, int | None] | None, name: TensorId) -> int | None:
    """By the case's `batch_dim`. In a mapping, what is no input follows the first that is named."""
    if not isinstance(batch_dim, Mapping):
        return batch_dim
    usual = next((dim for dim in batch_dim.values() if dim is not None), None)
    return batch_dim.get(name, None if name.kind is Kind.INPUT else usual)


def find(
    shapes: Sequence[Sequence[int]], dims: Iterable[int | None], samples: list[int] | None = None
) -> int | None:
    """The first of `dims` that all the shapes have, with these numbers of `samples` if given."""
    valid = (d for d in dims if d is not None and all(-len(s) <= d < len(s) for s in shapes))
    return next((dim for dim in valid if samples in (None, [s[dim] for s in shapes])), None)
