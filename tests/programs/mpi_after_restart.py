"""Sums over mpi4py and over torch's group. Rank 1 crashes in the first attempt."""

import os
import subprocess
import sys

import torch
import torch.distributed as dist
from kit import RANK, show
from mpi4py import MPI

total = torch.tensor([RANK + 1])
dist.all_reduce(total)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and RANK == 1:
    os.abort()
child = [sys.executable, "-c", "import os; print('PMI_FD' in os.environ)"]
show(
    sums=[MPI.COMM_WORLD.allreduce(RANK + 1), total.item()],
    on_node=MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED).size,
    inherited=subprocess.check_output(child, text=True).strip(),
)
