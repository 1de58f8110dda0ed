"""Autocast to float16, with a GradScaler."""

import torch
import torch.nn.functional as F
from common import groups, network, samples, shuffled, warm_up
from torch.utils.data import DataLoader

torch.manual_seed(0)
model = network()
optimizer = torch.optim.AdamW(groups(model), lr=3e-3)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up)
scaler = torch.amp.GradScaler("cpu", init_scale=1024)
for x, y in DataLoader(samples(), 8, **shuffled()):
    with torch.autocast("cpu", torch.float16):
        loss = F.cross_entropy(model(x), y)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    scaler.step(optimizer)
    scaler.update()
    scheduler.step()
    optimizer.zero_grad()
