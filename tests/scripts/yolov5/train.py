"""After ultralytics/yolov5, classify/train.py: it extends sys.path, and a module of its own is full of settings."""

import argparse
import os
import sys
from pathlib import Path

import yaml
import torch
import torch.distributed as dist
import torch.hub as hub
import torch.optim.lr_scheduler as schedules
import torchvision
from torch.cuda import amp
from tqdm import tqdm

HOME = Path(__file__).resolve().parents[0] / "project"
if str(HOME) not in sys.path:
    sys.path.append(str(HOME))
HOME = Path(os.path.relpath(HOME, Path.cwd()))

from general import THREADS
from plots import PALETTE

RANK = int(os.getenv("RANK", -1))

if __name__ == "__main__":
    if RANK != -1:
        dist.init_process_group(backend="gloo")
    torch.manual_seed(1 + RANK)
    import one_step

    one_step.train(RANK, draw=str(torch.rand(1)), threads=[THREADS, torch.get_num_threads()])
