"""After karpathy/nanochat, scripts/base_train.py: a variable first, wandb before torch, and a busy common module."""

import os

os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
import gc
import json
import time
import argparse
from dataclasses import asdict
from contextlib import contextmanager

import wandb
import torch
import torch.distributed as dist

from chat.model import Shape
from chat.loader import read_rows
from chat.common import DTYPE, finish, start

rank = start()

import one_step

one_step.train(rank, dtype=str(DTYPE), allocator=os.environ["PYTORCH_ALLOC_CONF"], draw=torch.rand(1).item())
finish()
