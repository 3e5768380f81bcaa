import time

import torch
import torch.distributed as dist
from kit import RANK

while True:
    time.sleep(0.1)
    if RANK:
        dist.all_reduce(torch.ones(1), async_op=True)
