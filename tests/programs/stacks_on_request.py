import os
import time

from kit import RANK, mark


def odd():
    while not os.path.exists("told"):
        time.sleep(0.5)


def usual():
    while not os.path.exists("told"):
        time.sleep(0.5)


mark(f"up{RANK}")
odd() if RANK == 1 else usual()
