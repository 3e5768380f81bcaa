"""After facebookresearch/DiT, train.py: settings between the imports, and diffusers after its own modules."""

import torch

torch.backends.cuda.matmul.allow_tf32 = True
torch.backends.cudnn.allow_tf32 = True
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader
from torch.utils.data.distributed import DistributedSampler
from torchvision.datasets import ImageFolder
from torchvision import transforms
import numpy as np
from collections import OrderedDict
from PIL import Image
from copy import deepcopy
from glob import glob
from time import time
import argparse
import logging
import os

from models import SIZES
from diffusion import Target
from diffusers.models import AutoencoderKL


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(5 * dist.get_world_size() + rank)
    import one_step

    one_step.train(rank, draw=torch.rand(1).item(), tf32=torch.backends.cuda.matmul.allow_tf32)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
