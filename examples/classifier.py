import torch
from torch import nn


def classifier():
    hidden = nn.Linear(24, 32), nn.LayerNorm(32, eps=1e-5), nn.GELU()
    model = nn.Sequential(*hidden, nn.Linear(32, 5))
    return {"model": model.eval(), "inputs": (torch.randn(16, 24, requires_grad=True),)}
