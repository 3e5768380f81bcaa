"""Fit a small network with DistributedDataParallel.

    srun trampoline -- python examples/train.py

The wrapper has made the process group, so there is no set-up here. Any number of ranks ends
with the weights that one process would reach.
"""

import argparse

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

SAMPLES = 240


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--save", metavar="FILE", help="where rank 0 saves the weights")
    args = parser.parse_args()

    distributed = dist.is_initialized()
    rank, size = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else torch.device("cpu")

    torch.manual_seed(0)
    inputs = torch.randn(SAMPLES, 8)
    targets = torch.sin(inputs @ torch.randn(8, 1) / 2)
    inputs, targets = inputs[rank::size].to(device), targets[rank::size].to(device)
    network = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)).to(device)
    model = DistributedDataParallel(network) if distributed else network
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.8)

    for step in range(1, args.steps + 1):
        # DDP averages over the ranks. With this scale, that is the mean over all samples, however they divide.
        loss = (model(inputs) - targets).square().sum() * size / SAMPLES
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == 1 or step % 10 == 0:
            total = loss.detach() / size
            if distributed:
                dist.all_reduce(total)
            if rank == 0:
                print(f"step {step:3}  loss {total.item():.4f}  ranks {size}")

    if args.save and rank == 0:
        torch.save(network.state_dict(), args.save)


if __name__ == "__main__":
    main()
