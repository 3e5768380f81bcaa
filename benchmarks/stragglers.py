"""How often a healthy job is said to have a straggler, and how small a lag is found. Jobs run several at a time.

Usage: python benchmarks/stragglers.py
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

STEPS, STEP = 100, 0.05
HEALTHY = ("computes", "waits", "jitters", "saves")
LAGS = (0.005, 0.01, 0.015, 0.02, 0.03, 0.05)


def be_rank(kind: str, lag: float) -> None:
    """A step that waits stands for one on a GPU. Rank 1 has the lag, and rank 0 saves the checkpoints."""
    import torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel
    from transformer import stepper, transformer

    width, layers = (128, 4) if kind == "computes" else (8, 1)
    step, rank = stepper(DistributedDataParallel(transformer(width, layers)), width), dist.get_rank()
    for index in range(STEPS * (2 if kind == "computes" else 1)):
        pause = {"computes": 0, "jitters": STEP * random.uniform(0.5, 1.5)}.get(kind, STEP)
        time.sleep(pause + lag * (rank == 1) + 0.5 * (kind == "saves" and rank == 0 and index % 20 == 19))
        step()


def straggler(kind: str, lag: float = 0) -> int | None:
    with tempfile.TemporaryDirectory() as directory:
        report = Path(directory, "run.json")
        ranks = "2" if kind == "computes" else "3"
        command = ["trampoline", "--nproc-per-node", ranks, "--report", str(report), __file__, "--rank", kind, str(lag)]
        subprocess.run(command, check=True, capture_output=True, timeout=600)
        found = json.loads(report.read_text())["straggler"]
    return int(found["rank"]) if found else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--healthy", type=int, default=100, metavar="JOBS")
    parser.add_argument("--lagging", type=int, default=4, metavar="JOBS", help="for each lag")
    parser.add_argument("--at-once", type=int, default=3, metavar="JOBS")
    args = parser.parse_args()

    with ThreadPoolExecutor(args.at_once) as pool:
        kinds = [HEALTHY[index % len(HEALTHY)] for index in range(args.healthy)]
        blamed = [kind for kind, rank in zip(kinds, pool.map(straggler, kinds), strict=True) if rank is not None]
        print(f"healthy jobs with a straggler: {len(blamed)} of {len(kinds)}", *blamed, flush=True)
        for lag in LAGS:
            found = list(pool.map(straggler, ["waits"] * args.lagging, [lag] * args.lagging))
            print(f"a lag of {lag * 1e3:.0f} ms on {STEP * 1e3:.0f}: rank 1 named in {found.count(1)} of {len(found)}")


if __name__ == "__main__":
    be_rank(sys.argv[2], float(sys.argv[3])) if sys.argv[1:2] == ["--rank"] else main()
