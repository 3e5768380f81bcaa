"""Trains with DDP. It saves every five steps and on SIGTERM, and resumes only with --resume.

While a file such as `hold-7` exists, it stays at that step, and goes on with its collectives.
"""

import argparse
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from kit import RANK, mark

parser = argparse.ArgumentParser()
parser.add_argument("--resume")
args = parser.parse_args()

warnings = []
signal.signal(signal.SIGTERM, lambda *_: warnings.append(True))
dist.init_process_group("gloo")
torch.manual_seed(0)
network = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(network.parameters(), lr=0.05, momentum=0.9)
first = 0
if args.resume:
    first, weights, momenta = torch.load("checkpoint.pt")
    network.load_state_dict(weights)
    optimizer.load_state_dict(momenta)
model = torch.nn.parallel.DistributedDataParallel(network)


def save(step):
    if RANK == 0:
        torch.save((step, network.state_dict(), optimizer.state_dict()), "draft.pt")
        os.replace("draft.pt", "checkpoint.pt")


def anyone(flag):
    votes = torch.tensor([int(flag)])
    dist.all_reduce(votes)
    return bool(votes)


if RANK == 0:
    print("began at step", first, flush=True)
for step in range(first, 40):
    while not (is_warned := anyone(bool(warnings))) and anyone(os.path.exists(f"hold-{step}")):
        mark(f"held-{step}-{RANK}")
        time.sleep(0.2)
    if is_warned:
        save(step)
        sys.exit(0)
    inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(100 * step + RANK))
    optimizer.zero_grad()
    (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()
    if step % 5 == 4:
        save(step + 1)
