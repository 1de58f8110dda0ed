"""A plain loop: argparse, a DataLoader's workers, a log, checkpoints, and any number of ranks."""

import argparse
import os
from pathlib import Path

import torch
import torch.nn.functional as F
from common import groups, network, samples, shuffled, warm_up
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=3e-3)
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--out", type=Path, default="out")


def main(args):
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    torch.manual_seed(0)
    model = network()
    if ranks > 1:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    loader = DataLoader(samples(), args.batch, num_workers=args.workers, **shuffled())
    optimizer = torch.optim.AdamW(groups(model), lr=args.lr)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up)
    args.out.mkdir(exist_ok=True)
    for _ in range(1000):
        for index, (x, y) in enumerate(loader, 1):
            loss = F.cross_entropy(model(x[rank::ranks]), y[rank::ranks]) / args.accumulate
            loss.backward()
            if index % args.accumulate:
                continue
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            if rank == 0:
                with open(args.out / "log.txt", "a") as log:
                    print(loss.item(), file=log)
                torch.save(model.state_dict(), args.out / "last.pt")


if __name__ == "__main__":
    main(parser.parse_args())
