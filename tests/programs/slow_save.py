"""Rank 1 raises, and a save is in flight. The arguments say where, in what way, and for how many seconds."""

import os
import subprocess
import sys
import threading
import time

from kit import RANK, mark, meet, wait_for

where, way, seconds = sys.argv[1], sys.argv[2], int(sys.argv[3])


def save():
    if way == "shards":
        for index in range(seconds):
            with open(f"shard{index}", "wb") as file:
                file.write(bytes(10_000))
            mark("saving")
            time.sleep(1)
    else:
        with open("train.log" if way == "log" else "checkpoint", "wb", buffering=0) as file:
            mark("saving")
            for _ in range(seconds):
                file.write(b"x")
                time.sleep(1)
    mark("saved")


if where == "here":
    save()
    sys.exit()
meet()
if RANK == 1:
    if where == "thread":
        threading.Thread(target=save).start()
    elif where == "child":
        subprocess.Popen([sys.executable, __file__, "here", *sys.argv[2:]])
    wait_for("saving")
    raise ValueError("bad batch")
if RANK == 2 and where == "peer":
    save()
    os._exit(0)
if RANK == 0 and where == "peer":  # as the rank that writes a distributed checkpoint's index
    wait_for("saved")
    mark("index")
time.sleep(600 if where == "peer" else 0)
