import time

import torch.distributed as dist
from kit import RANK, meet

meet()
try:
    assert RANK != 2, "the real cause"
    dist.barrier()
finally:
    dist.destroy_process_group()
    time.sleep(4 * (RANK == 2))
