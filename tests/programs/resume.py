"""Trains with DDP from the last checkpoint. With an argument, rank 3 is killed in the first attempt."""

import os
import signal
import sys

import torch
import torch.distributed as dist
from kit import RANK

dist.init_process_group("gloo")
torch.manual_seed(0)
network = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(network.parameters(), lr=0.05, momentum=0.9)
first = 0
if os.path.exists("checkpoint.pt"):
    first, weights, momenta = torch.load("checkpoint.pt")
    network.load_state_dict(weights)
    optimizer.load_state_dict(momenta)
model = torch.nn.parallel.DistributedDataParallel(network)
for step in range(first, 20):
    if step == 12 and RANK == 3 and sys.argv[1:] and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os.kill(os.getpid(), signal.SIGKILL)
    inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(100 * step + RANK))
    optimizer.zero_grad()
    (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()
    if step % 5 == 4 and RANK == 0:
        torch.save((step + 1, network.state_dict(), optimizer.state_dict()), "draft.pt")
        os.replace("draft.pt", "checkpoint.pt")
if RANK == 0:
    print("began at step", first)
