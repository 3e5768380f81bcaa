"""A training with a known split of its time. It prints the split that it has measured itself.

Arguments: the seconds of a step for data, for compute and, on rank 1 alone, for more compute; and a variant.
"""

import sys
import time

import torch
import torch.distributed as dist
from kit import RANK, show
from torch.utils.data import DataLoader

DATA, COMPUTE, LAG = map(float, sys.argv[1:4])
VARIANT = sys.argv[4]
STEPS = 70


def load(batch):
    time.sleep(DATA)
    return torch.ones(1)


def compute():
    seconds = COMPUTE + LAG * (RANK == 1)
    if VARIANT == "python":
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            pass
    else:
        time.sleep(seconds)


layer = torch.nn.Linear(1, 1)
model = torch.nn.parallel.DistributedDataParallel(layer) if VARIANT == "ddp" else layer
optimizers = [torch.optim.SGD([parameter], lr=0.1) for parameter in layer.parameters()]
loader = iter(DataLoader(range(STEPS), collate_fn=load, num_workers=int(VARIANT == "worker")))
spent = dict.fromkeys(["data", "communication", "compute"], 0)
for step in range(STEPS):
    times = [time.monotonic()]
    batch = next(loader)
    times.append(time.monotonic())
    compute()
    loss = model(batch).sum()
    times.append(time.monotonic())
    if VARIANT == "ddp":
        loss.backward()
    elif VARIANT == "recv":
        dist.send(batch, 0) if RANK else dist.recv(batch, 1)
    elif dist.get_world_size() > 1:
        dist.all_reduce(batch)
    times.append(time.monotonic())
    for optimizer in optimizers:
        optimizer.step()
    for name, start, end in zip(["data", "compute", "communication"], times, times[1:], strict=False):
        spent[name] += (end - start) * (step > 0)
show(**spent)
