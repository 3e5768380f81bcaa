"""The job that startup.py times."""

import torch
import torch.distributed as dist

own_group = not dist.is_initialized()
if own_group:
    dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
assert total.item() == dist.get_world_size() > 1
if own_group:
    dist.destroy_process_group()
