import multiprocessing
import os
import sys
import warnings

import torch.distributed as dist
from kit import RANK, show

warnings.simplefilter("ignore", DeprecationWarning)  # Python 3.12 warns of any fork beside threads


def work(rank):
    inherited = dist.get_rank() if dist.is_initialized() else None
    if rank == 0 or not dist.is_initialized():
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store{RANK}", rank=rank, world_size=3)
    dist.barrier()
    show(inherited=inherited, size=dist.get_world_size())


workers = [multiprocessing.get_context("fork").Process(target=work, args=(rank,)) for rank in range(3)]
[worker.start() for worker in workers], [worker.join() for worker in workers]
if os.fork() == 0:
    sys.exit()
assert os.wait()[1] == 0
dist.barrier()
