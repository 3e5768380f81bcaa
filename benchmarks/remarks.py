"""How often the wrapper says anything of a healthy job. Jobs of several kinds run a few at a time.

The limits on stalls are a sixtieth of the default warning's, so that a short job can reach them.

Usage: python benchmarks/remarks.py
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

KINDS = (
    "computes",
    "jitters",
    "loads",
    "loads in workers",
    "saves",
    "evaluates",
    "alone",
    "spawns",
    "cancelled",
    "sweep",
)
STEPS, STEP = 200, 0.06
LIMITS = ("--stall-warning=10", "--stall-timeout=10")


def load(_: object) -> int:
    time.sleep(STEP / 4)
    return 0


def in_a_child(_: int) -> None:
    for _ in range(STEPS):
        time.sleep(STEP)


def be_rank(kind: str) -> None:
    """A step that sleeps stands for one on a GPU."""
    import torch
    import torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel
    from torch.utils.data import DataLoader
    from transformer import stepper, transformer

    if kind == "spawns":
        dist.barrier()
        torch.multiprocessing.spawn(in_a_child)
        return dist.barrier()
    width, layers = (128, 2) if kind == "computes" else (8, 1)
    model = transformer(width, layers)
    step = stepper(model if kind == "alone" else DistributedDataParallel(model), width)
    indexes: list[int] = list(range(STEPS))
    batches = DataLoader(indexes, collate_fn=load, num_workers=int(kind == "loads in workers"))
    for index, _ in enumerate(batches if kind.startswith("loads") else indexes):
        time.sleep({"computes": 0, "jitters": STEP * random.uniform(0.5, 1.5)}.get(kind, STEP))
        step()
        if index % 50 == 49 and dist.get_rank() == 0:
            print(flush=True)
            time.sleep(1 if kind == "saves" else 0)
    if kind == "evaluates":
        for _ in batches:
            time.sleep(STEP)


def remarks(kind: str) -> list[str]:
    """The wrapper's lines. A sweep's table is no remark."""
    flags = ["--nproc-per-node=1" if kind == "alone" else "--nproc-per-node=2", *LIMITS]
    if kind == "sweep":
        flags.append("--independent")
    with tempfile.TemporaryDirectory() as directory:
        command = ["trampoline", *flags, __file__, "--rank", kind]
        env, pipe = {**os.environ, "HOME": directory}, subprocess.PIPE  # these records would push out the user's own
        with subprocess.Popen(command, cwd=directory, env=env, stdout=pipe, stderr=pipe, text=True) as job:
            if kind == "cancelled" and job.stdout and job.stdout.readline():
                job.send_signal(signal.SIGTERM)
            lines = job.communicate(timeout=600)[1].splitlines()
    if job.returncode and kind != "cancelled":
        lines.append(f"trampoline: status {job.returncode}")
    said = [line for line in lines if line.startswith("trampoline: ")]
    return said[4:] if kind == "sweep" and "2 of 2 trials" in said[0] else said


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=100)
    parser.add_argument("--at-once", type=int, default=3, metavar="JOBS")
    args = parser.parse_args()

    kinds = [KINDS[index % len(KINDS)] for index in range(args.jobs)]
    remarked: Counter[str] = Counter()
    with ThreadPoolExecutor(args.at_once) as pool:
        for kind, lines in zip(kinds, pool.map(remarks, kinds), strict=True):
            if lines:
                remarked[kind] += 1
                print(kind, *lines, sep="\n  ", flush=True)
    print(f"healthy jobs with a remark: {remarked.total()} of {len(kinds)}", *remarked.items())


if __name__ == "__main__":
    be_rank(sys.argv[2]) if sys.argv[1:2] == ["--rank"] else main()
