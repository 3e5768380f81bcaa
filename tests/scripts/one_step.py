"""What follows each script's beginning: one DDP step on the rank's shard, and a line of JSON with the result.

With BENCHMARK set, rank 0 then waits for a line on standard input, and rank 1 crashes in the first attempt.
"""

import json
import os
import sys
import time

import torch
import torch.distributed as dist


def say(**fields):
    os.write(1, b"\n" + json.dumps(fields).encode() + b"\n")


def train(rank, **seen):
    """`rank` is what the script takes its rank to be. `seen` has whatever else must be as under torchrun."""
    data = torch.rand(64, 4, generator=torch.Generator().manual_seed(0))
    batch = next(iter(torch.utils.data.DataLoader(data[rank :: dist.get_world_size()], batch_size=8)))
    layer = torch.nn.Linear(4, 1, bias=False)
    torch.nn.init.ones_(layer.weight)
    model = torch.nn.parallel.DistributedDataParallel(layer)
    optimizer = torch.optim.AdamW(model.parameters())
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    dist.barrier()
    if "BENCHMARK" not in os.environ:
        say(rank=dist.get_rank(), shard=rank, loss=loss.item(), gradient=layer.weight.grad.tolist(), **seen)
        return
    if dist.get_rank() == 0:
        say(event="step", time=time.time())
        sys.stdin.readline()
    dist.barrier()
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        if dist.get_rank() == 1:
            say(event="crash", time=time.time())
            raise RuntimeError("a crash")
        model(batch).sum().backward()
