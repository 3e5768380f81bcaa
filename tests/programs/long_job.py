"""Stands for a training without torch. Each rank says where it runs, and works until the file `finish` exists.

It holds a lock on its rank, so a second live process with the same rank shows.
"""

import argparse
import fcntl
import os
import signal
import socket
import sys
import time

from kit import RANK, mark, show

parser = argparse.ArgumentParser()
parser.add_argument("--resume")
parser.add_argument("--on", help="save on this signal, and then exit")
parser.add_argument("--status", type=int, default=0)
args = parser.parse_args()

host, size = socket.gethostname(), int(os.environ["WORLD_SIZE"])
restarts, requeues = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ.get("SLURM_RESTART_COUNT", 0))


def save(*_):
    with open(f"saved-{requeues}-{RANK}", "a", buffering=1) as file:
        for _ in range(1 if RANK else 4):
            time.sleep(0.5)
            file.write("part\n")
    sys.exit(args.status)


if args.on:
    signal.signal(signal.Signals[f"SIG{args.on}"], save)
with open(f"lock-{RANK}", "w") as lock:
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    slurms_rank, master = os.environ.get("SLURM_PROCID"), os.environ["MASTER_ADDR"]
    show(
        host=host,
        size=size,
        restarts=restarts,
        requeues=requeues,
        resume=args.resume,
        procid=slurms_rank,
        master=master,
    )
    mark(f"up-{requeues}-{restarts}-{size}-{RANK}")
    while not os.path.exists("finish"):
        if os.path.exists(f"crash-{host}"):
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.05)
