import os
import re
import logging
import urllib.request
import torch
import torch.distributed as dist
from filelock import FileLock


def choose_dtype():
    if name := os.environ.get("CHAT_DTYPE"):
        return getattr(torch, name)
    return torch.bfloat16 if torch.cuda.is_available() else torch.float32


DTYPE = choose_dtype()


def log_to_console():
    logging.basicConfig(level=logging.INFO, handlers=[logging.StreamHandler()])


log_to_console()
logger = logging.getLogger(__name__)


def start():
    torch.manual_seed(1)
    if {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        dist.init_process_group("gloo")
        dist.barrier()
    return int(os.environ.get("RANK", 0))


def finish():
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()
