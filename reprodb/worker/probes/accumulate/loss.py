"""A case's own loss, taken of a few samples at a time and added up."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch.overrides import TorchFunctionMode

from reprodb.errors import CaseError
from reprodb.worker.case import batch_dims
from reprodb.worker.case.build import FunctionBuild
from reprodb.worker.containers import mapped_call
from reprodb.worker.probes.batch.layout import Batch

_ARITHMETIC = frozenset("add sub rsub mul div truediv rdiv true_divide pow".split())


class _Targets(TorchFunctionMode):
    """Shows a loss only these samples of the per-sample tensors that it holds, such as labels."""

    def __init__(self, dims: dict[int, int], total: int, start: int, count: int) -> None:
        super().__init__()
        self._dims, self._total, self._piece = dims, total, (start, count)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        operands = [value for value in args if isinstance(value, torch.Tensor)]
        name = getattr(func, "__name__", "").strip("_")
        arithmetic = name in _ARITHMETIC
        # A vector broadcasts along the last dimension, so there it weighs features, not samples.
        features = arithmetic and any(t.dim() > 1 and t.shape[-1] == self._total for t in operands)

        def piece(value: Any) -> Any:
            dim = self._dims.get(id(value))
            whole = dim is None or (features and value.dim() == 1)
            return value if whole else value.narrow(dim, *self._piece)

        args, kwargs = mapped_call(piece, args, kwargs)
        if arithmetic or name.endswith("_loss"):
            self._require_split(args)
        return func(*args, **kwargs)

    def _require_split(self, args: Sequence[Any]) -> None:
        """Broadcasting would silently set each sample against every target."""
        shapes = [t.shape for t in args[:2] if isinstance(t, torch.Tensor) and t.dim()]
        if self._piece[1] == 1 < self._total and len(shapes) == 2:
            one, other = sorted(shapes)
            if one[1:] == other[1:] and (one[0], other[0]) == (1, self._total):
                raise CaseError(
                    "It holds values for the whole batch that cannot be split. Keep its targets "
                    "in tensors that have one row per sample."
                )


def accumulated(
    built: FunctionBuild, batch: Batch, loss: Any, size: int, mean: bool, only: int | None
) -> Any:
    inputs = built.inputs()
    dims = {id(inputs[name]): dim for name, dim in batch.dims.items()}
    usual = next(iter(batch.dims.values()))
    for tensor in built.contents.constants().values():
        if (dim := batch_dims.find([tensor.shape], (usual, 0), [batch.size])) is not None:
            dims.setdefault(id(tensor), dim)
    total: Any = 0
    pieces = batch.pieces(size)
    if only is not None:
        pieces = [pieces[only]]
    for start, count in pieces:
        output = batch.run(start, count)
        with _Targets(dims, batch.size, start, count):
            part = loss(output)
        if mean and count < batch.size:
            part = part * (count / batch.size)
        total = total + part
    return total
