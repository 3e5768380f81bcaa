import os

import torch
import torch.distributed as dist
from kit import RANK, show


class Shard(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield dist.get_rank(), sorted(os.sched_getaffinity(0))


((rank, cpus),) = torch.utils.data.DataLoader(Shard(), None, num_workers=1, multiprocessing_context="fork")
show(right=rank == RANK and cpus == sorted(os.sched_getaffinity(os.getppid())))
