"""Rank 2 hands its step to a thread, as OpenMP does, and another process takes most of that thread's core."""

import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from kit import RANK


def crowd():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    rival = subprocess.Popen(["sh", "-c", "while :; do :; done"])
    os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 10)
    return rival


def compute():
    end = time.thread_time() + 0.01
    while time.thread_time() < end:
        pass


with ThreadPoolExecutor(1) as pool:
    rival = pool.submit(crowd).result() if RANK == 2 else None
    for _ in range(60):
        pool.submit(compute).result()
        dist.all_reduce(torch.ones(1))
if rival:
    rival.kill()
    rival.wait()
