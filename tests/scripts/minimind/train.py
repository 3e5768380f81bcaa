"""After jingyaogong/minimind, train_pretrain.py: sys.path comes before any library, and transformers in its modules."""

import os
import sys

sys.path.append(os.path.abspath(os.path.join(os.path.dirname(__file__), "project")))

import datasets
import argparse
import warnings
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from network import Shape
from helpers import is_first, join

warnings.filterwarnings("ignore")

if __name__ == "__main__":
    was_first = is_first()
    join()
    rank = dist.get_rank() if dist.is_initialized() else 0
    torch.manual_seed(4 + rank)
    import one_step

    one_step.train(rank, first=[was_first, is_first()], draw=torch.rand(1).item())
    if dist.is_initialized():
        dist.destroy_process_group()
