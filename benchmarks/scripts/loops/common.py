"""The model, data and parameter groups that the loops in this folder share."""

import torch
from torch import nn
from torch.utils.data import TensorDataset


def network():
    layers = nn.Linear(16, 48), nn.LayerNorm(48), nn.ReLU(), nn.Linear(48, 48), nn.GELU()
    return nn.Sequential(*layers, nn.Linear(48, 4))


def samples():
    x = torch.randn(256, 16)
    return TensorDataset(x, (x[:, :4] + x[:, 4:8]).argmax(1))


def groups(model):
    """Weight decay is for matrices, and not for norms and biases."""
    matrices = [p for p in model.parameters() if p.dim() > 1]
    others = [p for p in model.parameters() if p.dim() <= 1]
    return [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]


def warm_up(step):
    return min(1.0, (step + 1) / 4)


def shuffled():
    return {"shuffle": True, "generator": torch.Generator().manual_seed(7)}
