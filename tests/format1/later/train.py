"""The script behind golden/train, as commit 0f091be recorded it. Never edit or record it again."""

import os
import sys

import torch
from torch import nn

from reprodb import portable_fill

assert sys.argv[1:] == ["$NAME", "${lr}", "$$", "--password=made-up", "/home/jane/runs"]
scale = float(os.environ.get("FORMAT1_SCALE", 1))
model = portable_fill(nn.Linear(4, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(100):
    loss = model(portable_fill(torch.empty(3, 4), key=str(step))).square().mean() * scale
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
