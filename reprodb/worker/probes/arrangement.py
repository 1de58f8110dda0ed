"""A case rearranged for a probe: run in smaller batches, padded, or compiled.

The pieces are joined again inside one forward pass. So the result has the case's own names and
shapes, gets the same default weighting, and is witnessed and judged as any other record is.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Callable

import torch

from reprodb.schema.tensor_ids import OUTPUT, TensorId, parse_id
from reprodb.worker.case.build import FunctionBuild
from reprodb.worker.case.flatten import flatten
from reprodb.worker.probes.accumulate.loss import accumulated
from reprodb.worker.probes.batch.layout import Batch
from reprodb.worker.probes.batch.padding import padded


def _unflattened(outputs: dict[TensorId, torch.Tensor]) -> Any:
    """Something that `flatten` gives these names again."""
    return outputs[OUTPUT] if OUTPUT in outputs else {n.path: t for n, t in outputs.items()}


def _joined(batch: Batch, size: int, outputs: dict[str, list[int]] | None) -> Any:
    if not outputs:  # the model may return its first sample's result alone
        return batch.run(0, size)
    parts = [flatten(OUTPUT, batch.run(*piece)) for piece in batch.pieces(size)]
    joined = {}
    for name in map(parse_id, outputs):
        dim, rank = outputs[name]
        shaped = [p[name] if p[name].dim() == rank else p[name].unsqueeze(dim) for p in parts]
        joined[name] = torch.cat(shaped, dim)
    return _unflattened(joined)


def _padded(built: FunctionBuild, pad: Callable[..., Any], shapes: dict[str, list[int]]) -> Any:
    return _unflattened(padded(built, pad, shapes))


def arrange(
    built: FunctionBuild,
    *,
    size: int = 0,
    outputs: dict[str, list[int]] | None = None,
    reduction: str = "",
    only: int | None = None,
    pad_to: dict[str, list[int]] | None = None,
    compiled: bool = False,
) -> None:
    """Make a build run `size` samples at a time, or padded and cropped to the shapes `pad_to`.

    With a `reduction`, the pieces' own losses are added up, or `only` one is taken. Otherwise
    `outputs` are joined along their batch dimensions, and the loss is set aside. Training stops at
    the first gradient.
    """

    case, forward = built.case, built.forward
    changes: dict[str, Any] = {"steps": 0, "optimizer": None, "fail_on": ()}
    if reduction:
        mean = reduction == "mean"
        forward = functools.partial(accumulated, built, Batch(built), case.loss, size, mean, only)
        changes.update(loss=lambda total: total, predictions=None)
    elif pad_to is not None and case.pad is not None:
        forward, changes["loss"] = functools.partial(_padded, built, case.pad, pad_to), None
    elif size:
        forward, changes["loss"] = functools.partial(_joined, Batch(built), size, outputs), None
    if compiled:
        changes.update(model=torch.compile(case.model))
    built.case = dataclasses.replace(case, **changes)
    built.forward = forward  # type: ignore[method-assign]
