import os

import torch.distributed as dist
from torch.distributed import _functional_collectives as collectives


def maybe_join():
    rank, size = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if size > 1:
        dist.init_process_group(backend="gloo", rank=rank, world_size=size)
        return rank
