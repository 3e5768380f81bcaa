"""After huggingface/pytorch-image-models, train.py: optional imports in `try`, and timm's own set-up of the group."""

import argparse
import time
import yaml
import os
import logging
from collections import OrderedDict
from contextlib import suppress
from datetime import datetime

import torch
import torch.nn as nn
import torchvision.utils
from torch.nn.parallel import DistributedDataParallel

from timm import utils
from timm.data import create_dataset, create_loader, Mixup
from timm.models import create_model, resume_checkpoint
from timm.loss import *
from timm.optim import create_optimizer_v2
from timm.scheduler import create_scheduler

try:
    from apex import amp

    with_apex = True
except ImportError:
    with_apex = False

with_autocast = False
try:
    if getattr(torch.cuda.amp, "autocast", None):
        with_autocast = True
except AttributeError:
    pass

try:
    import wandb

    with_wandb = True
except ImportError:
    with_wandb = False

torch.backends.cudnn.benchmark = True
log = logging.getLogger("train")
parser = argparse.ArgumentParser()
parser.add_argument("--device", default="cpu")


def main():
    utils.setup_default_logging()
    args = parser.parse_args()
    utils.init_distributed_device(args)
    utils.random_seed(3, args.rank)
    import one_step

    one_step.train(args.rank, draw=torch.rand(1).item(), found=[with_apex, with_autocast, with_wandb])


if __name__ == "__main__":
    main()
