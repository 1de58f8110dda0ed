"""Two optimizers: a GAN."""

import torch
import torch.nn.functional as F
from common import groups, network, samples, shuffled, warm_up
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
critic, generator = network(), nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 16))
optimizer = torch.optim.AdamW(groups(critic), lr=3e-3)
other = torch.optim.Adam(generator.parameters(), lr=1e-3)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up)
for real, _ in DataLoader(samples(), 8, **shuffled()):
    fake = generator(torch.randn(8, 8))
    optimizer.zero_grad()
    (F.softplus(-critic(real)) + F.softplus(critic(fake.detach()))).mean().backward()
    torch.nn.utils.clip_grad_norm_(critic.parameters(), 0.5)
    optimizer.step()
    scheduler.step()

    other.zero_grad()
    F.softplus(-critic(fake)).mean().backward()
    other.step()
