"""A training loop in which one rank does what the argument says."""

import ctypes
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from kit import RANK, mark, pollfd, wait_for

WAY, ODD = sys.argv[1], int(sys.argv[2])


def load_batch(step):
    if step == 3 and WAY in ("stuck", "gil", "stopped", "differs"):
        mark(f"up{RANK}")
    if (step, RANK) != (3, ODD):
        return
    if WAY == "stuck":
        wait_for("go")
    elif WAY == "gil":
        assert ctypes.PyDLL(None).poll(pollfd("told"), 1, -1) == 1, "the wait was cut short"
    elif WAY == "stopped":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif WAY == "differs":
        dist.broadcast(torch.ones(1), 0)


def pause(step):
    slow = RANK == ODD and {"slow": 0.05, "saves": 0.5 * (step % 10 == 9)}.get(WAY, 0)
    return 0.05 + slow


for step in range(100 if WAY in ("slow", "saves") else 6):
    load_batch(step)
    time.sleep(pause(step))
    dist.all_reduce(torch.ones(1))
if WAY == "slow":
    mark(f"up{RANK}")
    wait_for("go")
