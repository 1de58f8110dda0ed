"""The layers that torch tests itself with. One that has two modes is an entry in each."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.testing._internal.common_modules import module_db

from benchmarks.outside.bugs import Built

ENTRIES = {
    layer.name + (".train" if training else ""): (layer, training)
    for layer in module_db
    for training in ((False, True) if layer.train_and_eval_differ else (False,))
}


def samples(entry: str) -> Iterator[Built]:
    layer, training = ENTRIES[entry]
    for sample in layer.module_inputs_func(
        layer, device="cpu", dtype=torch.float32, requires_grad=True, training=training
    ):
        made, given = sample.constructor_input, sample.forward_input
        if given is not None:
            module = layer.module_cls(*made.args, **made.kwargs).float().train(training)
            yield _called(module), {"args": given.args, "kwargs": given.kwargs}


def _called(module: torch.nn.Module) -> object:
    return lambda args, kwargs: module(*args, **kwargs)
