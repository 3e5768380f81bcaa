"""Many healthy launches in mixed layouts, with every core loaded. Any word, status, hang or leftover is a fault.

Usage: slurm/cluster -N 3 python benchmarks/soak.py
"""

import argparse
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LAUNCHERS = {  # each with its number of ranks
    "srun -N1 -n2": 2,
    "srun -N2 -n2": 2,
    "srun -N2 -n3": 3,
    "srun -N3 -n3": 3,
    "srun -N2 -n3 --distribution=cyclic": 3,
    "srun -N3 -n5 --distribution=plane=2": 5,
    "srun -N2 -n3 --mpi=pmi2": 3,
    "mpiexec -launcher rsh -launcher-exec {rsh} -hosts n01:2,n02:1 -n 3": 3,
}
OPTIONS = ("", "--stall-timeout=10m", "--bind=cores", "--rdzv-backend=file", "--round-robin=2")
STARTS = {  # the wrapper's option, and what the program does
    "--dist-init": "import torch, torch.distributed as d; t = torch.ones(1); d.all_reduce(t); size = int(t)",
    "--no-dist-init": "size = os.environ['WORLD_SIZE']",
}
ENDINGS = (
    "",
    "os._exit(0)",
    "time.sleep(3 if rank else 0)",  # the hub has to move
    "time.sleep(0 if rank else 2)",
    "time.sleep(0.9 + rank / 10 if rank else 0)",  # the others end while it moves
)
PROGRAM = """
import os, time
rank = int(os.environ["RANK"])
{start}
os.write(1, f"{{size}}\\n".encode())
{ending}
"""
LIMIT = 300  # seconds for one launch


def spin() -> None:
    while True:
        pass


def leftovers(folder: str) -> list[str]:
    """The cluster has a PID namespace of its own, so its process list holds no other job."""
    for _ in range(50):
        lines = subprocess.check_output(["ps", "-eo", "stat=,comm=,args="], text=True).splitlines()
        found = [line for line in lines if "trampoline" in line and "soak.py" not in line and line[0] != "Z"]
        if not found:
            break
        time.sleep(0.1)
    return found + os.listdir(folder)


def faults(command: list[str], size: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        env = {**os.environ, "HOME": folder}
        try:
            result = subprocess.run(
                command, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=LIMIT
            )
        except subprocess.TimeoutExpired:
            return [f"still running after {LIMIT} s"]
        checks = {
            f"status {result.returncode}": result.returncode,
            f"printed {result.stdout!r}": result.stdout != f"{size}\n" * size,
            f"said {result.stderr!r}": result.stderr,
        }
        return [fault for fault, found in checks.items() if found] + [f"left {one}" for one in leftovers(folder)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--launches", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    for _ in os.sched_getaffinity(0):
        multiprocessing.Process(target=spin, daemon=True).start()
    pick, rsh = random.Random(args.seed).choice, Path(os.environ["CLUSTER_DIR"], "bin", "node-rsh")
    bad = 0
    for index in range(args.launches):
        launcher, start, option, ending = pick([*LAUNCHERS]), pick([*STARTS]), pick(OPTIONS), pick(ENDINGS)
        words = f"{launcher.format(rsh=rsh)} trampoline {start} {option}".split()
        program = PROGRAM.format(start=STARTS[start], ending=ending)
        found = faults([*words, sys.executable, "-c", program], LAUNCHERS[launcher])
        bad += bool(found)
        print(f"{index + 1}: {launcher} {start} {option} {ending}: {'; '.join(found) or 'ok'}", flush=True)
    print(f"{bad} of {args.launches} launches had a fault")
    sys.exit(bool(bad))


if __name__ == "__main__":
    main()
