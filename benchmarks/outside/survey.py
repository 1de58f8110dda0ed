"""What plain PyTorch says of each entry: whether it runs, and which bugs change its results.

This is a program of its own, since it runs in the source's interpreter. It never uses reprodb.
"""

from __future__ import annotations

import fnmatch
import importlib
import itertools
import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from benchmarks.outside.bugs import Built, planted
from benchmarks.outside.edits import BUGS, SOUND, Row, Scales
from benchmarks.outside.sources import SOURCES

_SAMPLES_TRIED = 24  # a case builds every sample before its own, so a late one is slow
_ENOUGH_ELEMENTS = 64

Results = tuple[list[torch.Tensor], list[torch.Tensor]]  # outputs and gradients


def _seed() -> None:
    """As reprodb does before it builds a case, so that both see the same values."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _leaves(roots: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    pending, seen = [root.grad_fn for root in roots], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


def _run(built: Built) -> Results:
    model, inputs = built
    with torch.random.fork_rng([]):  # later samples must not depend on this run
        returned = model(**inputs) if isinstance(inputs, dict) else model(*inputs)
        numbers = [x for x in tree_leaves(returned) if isinstance(x, (int, float, complex))]
        outputs = [tensor.to_dense() for tensor in _tensors(returned)]
        roots = [tensor.clone() for tensor in outputs if tensor.requires_grad]
        weights = [torch.randn_like(root) for root in roots]
        leaves = list(_leaves(roots))
        found = torch.autograd.grad(roots, leaves, weights, allow_unused=True) if leaves else ()
    gradients = [gradient.to_dense().clone() for gradient in found if gradient is not None]
    return [tensor.detach() for tensor in outputs] + [*map(torch.tensor, numbers)], gradients


def _merit(inputs: Any, results: Results) -> tuple[int, ...]:
    """Prefer a sample that is not empty, then finite, not all zeros, and not tiny."""
    outputs, gradients = results
    given = _tensors(inputs)
    return (
        any(tensor.numel() for tensor in outputs),
        all(tensor.numel() for tensor in given),
        all(bool(tensor.isfinite().all()) for tensor in (*outputs, *gradients)),
        any(bool((tensor != 0).any()) for tensor in outputs),
        any(bool((tensor != 0).any()) for tensor in gradients),
        min(sum(tensor.numel() for tensor in (*given, *outputs)), _ENOUGH_ELEMENTS),
    )


def _best_sample(source: ModuleType, entry: str) -> int:
    merits, problem = {}, Exception("it has no sample")
    _seed()
    for index, built in enumerate(itertools.islice(source.samples(entry), _SAMPLES_TRIED)):
        try:
            merits[index] = _merit(built[1], _run(built))
        except Exception as error:
            problem = error
    if not merits:
        raise problem
    return max(merits, key=merits.__getitem__)


def _same(ones: list[torch.Tensor], others: list[torch.Tensor]) -> bool:
    return all(
        bool(((one == other) | (one.isnan() & other.isnan())).all())
        for one, other in zip(ones, others, strict=True)
    )


def _effects(source: ModuleType, entry: str, sample: int) -> dict[str, bool]:
    def results(scales: Scales) -> Results:
        _seed()
        return _run(planted(source, entry, sample, *scales))

    outputs, gradients = results(SOUND)
    effects = {}
    for bug, scales in BUGS.items():
        new_outputs, new_gradients = results(scales)
        if scales.output == 1 and not _same(outputs, new_outputs):
            raise ValueError("its outputs differ between two runs")
        effects[bug] = not (_same(outputs, new_outputs) and _same(gradients, new_gradients))
    return effects


def _in_brief(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]


def examine(source: ModuleType, entry: str) -> Row:
    if reason := getattr(source, "UNDEFINED", {}).get(entry):
        return {"not_a_case": reason}
    try:
        sample = _best_sample(source, entry)
        return {"sample": sample, "effects": _effects(source, entry, sample)}
    except Exception as error:
        return {"not_a_case": _in_brief(error)}


def main(done: dict[str, list[str]], patterns: list[str], answer: str) -> None:
    """`done` names the sources, and the entries of each to leave out."""
    rows = []
    for name, left_out in done.items():
        source = importlib.import_module(f"benchmarks.outside.sources.{SOURCES[name].module}")
        rows += [
            {"source": name, "entry": entry, **examine(source, entry)}
            for entry in source.ENTRIES
            if entry not in left_out and any(fnmatch.fnmatchcase(entry, p) for p in patterns)
        ]
    Path(answer).write_text(json.dumps(rows))


if __name__ == "__main__":
    main(**json.load(sys.stdin))
