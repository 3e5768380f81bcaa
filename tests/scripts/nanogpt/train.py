"""After karpathy/nanoGPT, train.py: settings as globals, and the rank from the environment."""

import os
import time
import math
import pickle
from contextlib import nullcontext

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.distributed import init_process_group, destroy_process_group

from model import Network, Shape

layers = 12
accumulation = 5 * 8
precision = "bfloat16" if torch.cuda.is_available() else "float32"

rank = int(os.environ.get("RANK", -1))
if rank >= 0:
    init_process_group(backend="gloo")
torch.manual_seed(7 + rank)
torch.backends.cudnn.allow_tf32 = True

import one_step

one_step.train(rank, draw=torch.rand(1).item(), precision=precision)
destroy_process_group()
