import builtins
import os
from collections import defaultdict, deque

import torch
import torch.distributed as dist


def is_up():
    return dist.is_available() and dist.is_initialized()


def rank():
    return dist.get_rank() if is_up() else 0


def join():
    place = {name: int(os.environ[name.upper()]) for name in ("rank", "world_size")}
    torch.distributed.init_process_group(backend="gloo", init_method="env://", **place)
    torch.distributed.barrier()
