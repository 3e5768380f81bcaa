"""After pytorch/examples, tensor_parallel_example.py: it has no init, and takes its rank from a mesh."""

import os
import torch
import torch.nn as nn

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import logging

logging.basicConfig(level=logging.INFO)
logger = logging.getLogger(__name__)

mesh = init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),))
torch.manual_seed(0)
layer = parallelize_module(nn.Linear(2, 8), mesh, ColwiseParallel())

import one_step

one_step.train(mesh.get_rank(), part=layer.weight.to_local().tolist())
