import os

import torch
import torch.distributed as dist
import torchvision
from packaging import version

if version.parse(torchvision.__version__) < version.parse("0.7"):
    from torchvision.ops import misc


def rank():
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def join():
    if "RANK" in os.environ:
        torch.distributed.init_process_group(backend="gloo", init_method="env://")
