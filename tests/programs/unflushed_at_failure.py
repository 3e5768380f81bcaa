"""Rank 1 raises in the first attempt, with text in the buffer of every kind of file."""

import atexit
import ctypes
import gzip
import os
import threading
from pathlib import Path

import torch
from kit import RANK


def unflushed(name):
    file = open(name, "w")  # noqa: SIM115
    file.write("kept")
    return file


def fail():
    local = unflushed("local")
    raise ValueError(local)


if RANK == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    kept = unflushed("global")
    held = unflushed("held")
    torch.nn.modules.module.register_module_forward_hook(lambda *_: held)  # torch now holds this module's globals
    packed = gzip.open("packed", "wt")  # noqa: SIM115
    packed.write("kept")
    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    libc.fputs(b"kept", ctypes.c_void_p(libc.fopen(b"native", b"w")))
    atexit.register(Path("atexit").write_text, "kept")
    threading.Timer(1, Path("thread").write_text, ["kept"]).start()
    fail()
