"""The job that against_torchrun.py measures. Rank 0 prints the time of each event."""

import os
import sys
import time

import torch
import torch.distributed as dist


def note(event: str) -> None:
    os.write(1, f"{event} {time.time()}\n".encode())


def step() -> None:
    optimizer.zero_grad()
    model(torch.randn(8, 16)).sum().backward()
    optimizer.step()


dist.init_process_group("gloo")
rank = dist.get_rank()
if sys.argv[1] == "memory":
    dist.barrier()
    if rank == 0:
        note("group")
        sys.stdin.readline()
    dist.barrier()
    sys.exit()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 16))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
step()
dist.barrier()
if rank == 0:
    note("step")
if sys.argv[1] == "crash" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    if rank == 1:
        time.sleep(0.5)
        note("crash")
        raise RuntimeError("a crash")
    step()
dist.destroy_process_group()
