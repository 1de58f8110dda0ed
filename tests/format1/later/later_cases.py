"""Cases behind golden/, as commit 0f091be recorded them. Never edit or record these again."""

import os

import torch
from torch import nn

from reprodb import portable_fill

_SCALE = float(os.environ.get("FORMAT1_SCALE", 1))


def _data(key, *shape):
    return portable_fill(torch.empty(shape), key=key)


def scheduled():
    return {
        "model": portable_fill(nn.Linear(4, 2)),
        "batches": [(_data(f"x{n}", 3, 4), _data(f"y{n}", 3, 2)) for n in range(2)],
        "loss": lambda output, target: (output - target).square().mean() * _SCALE,
        "optimizer": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
        "scheduler": lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5),
        "steps": 4,
    }


def dropped():
    return lambda x: x.sin() * _SCALE, _data("x", 4)


def keyed():
    """Its results are named after a home path, and float64 makes it raise."""

    def model(x):
        if x.dtype != torch.float32:
            raise RuntimeError("only float32")
        return {os.environ.get("FORMAT1_HOME", "/home/jane") + "/scans/1.png": x * 2 * _SCALE}

    return model, _data("x", 4)
