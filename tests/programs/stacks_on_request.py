"""Each rank waits in a single call, to open a FIFO, so that its stack is the same whenever it is read."""

import os

from kit import RANK, mark


def odd():
    os.open("told", os.O_RDONLY)


def usual():
    os.open("told", os.O_RDONLY)


mark(f"up{RANK}")
odd() if RANK == 1 else usual()
