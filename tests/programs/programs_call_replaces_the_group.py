import datetime

import torch
import torch.distributed as dist
from kit import show

dist.barrier()
ours = dist.group.WORLD
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=3))
timeout = dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout.seconds
try:
    dist.init_process_group("gloo")
except ValueError:
    show(replaced=dist.group.WORLD is not ours, timeout=timeout, size=dist.get_world_size())
dist.barrier()
dist.destroy_process_group()
