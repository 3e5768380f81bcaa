import os
import subprocess
from collections import defaultdict, deque

import numpy as np
import torch
import torch.distributed as dist
from PIL import ImageFilter, ImageOps


def rank():
    if not dist.is_available() or not dist.is_initialized():
        return 0
    return dist.get_rank()


def join(url):
    dist.init_process_group("gloo", url, rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"]))
    dist.barrier()
