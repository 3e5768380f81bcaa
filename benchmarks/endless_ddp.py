"""The job that lost_node.py launches. Rank 0 prints the time at which its first DDP step has ended."""

import itertools
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in itertools.count():
    model(torch.randn(8, 64)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 0 and dist.get_rank() == 0:
        print(time.time(), flush=True)
    time.sleep(0.05)
