"""Accelerate, which saves its state at every step."""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from common import groups, network, samples, shuffled, warm_up
from torch.utils.data import DataLoader

torch.manual_seed(0)
accelerator, model = Accelerator(), network()
optimizer = torch.optim.AdamW(groups(model), lr=3e-3)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up)
loader = DataLoader(samples(), 8, **shuffled())
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
for x, y in loader:
    accelerator.backward(F.cross_entropy(model(x), y))
    accelerator.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    accelerator.save_state("out")
