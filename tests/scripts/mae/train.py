"""After facebookresearch/mae, main_pretrain.py: TensorBoard, a check of timm's version, and the usual rank helpers."""

import argparse
import datetime
import json
import numpy as np
import os
import time
from pathlib import Path

import torch
import torch.backends.cudnn as cudnn
from torch.utils.tensorboard import SummaryWriter
import torchvision.transforms as transforms
import torchvision.datasets as datasets

import timm

assert timm.__version__ >= "0.3"
import timm.optim as optimizers

import util.misc as misc


def main():
    before = misc.rank()
    misc.join()
    np.random.seed(misc.rank())
    import one_step

    one_step.train(misc.rank(), before=before, draw=np.random.rand())


if __name__ == "__main__":
    main()
