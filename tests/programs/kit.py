"""What the tests' programs share. The harness copies it beside each."""

import json
import os
import time

RANK = int(os.environ.get("RANK", -1))


def show(**fields):
    """Print one JSON line, in one write."""
    os.write(1, json.dumps({"rank": RANK, **fields}).encode() + b"\n")


def mark(name):
    with open(name, "w") as file:
        file.write(str(os.getpid()))


def wait_for(*names):
    for name in names:
        while not os.access(name, os.F_OK):  # os.path.exists would show in a rank's stack now and then
            time.sleep(0.02)


def meet():
    mark(f"up{RANK}")
    wait_for(*(f"up{rank}" for rank in range(int(os.environ["WORLD_SIZE"]))))


def pollfd(fifo):
    """Opens a FIFO as a `struct pollfd`. libc's poll on it lasts until a script writes, or any signal is handled."""
    import ctypes
    import select

    return (ctypes.c_int * 2)(os.open(fifo, os.O_RDWR), select.POLLIN)


def published():
    words = ("RANK", "SIZE", "MASTER", "RUN_ID", "IFNAME", "PROCID", "STEP_NUM_TASKS", "NODENAME")
    return {name: value for name, value in os.environ.items() if any(word in name for word in words)}
