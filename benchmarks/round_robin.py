"""What --round-robin does to the time of an all_reduce between two nodes.

Usage: slurm/cluster -N 2 python benchmarks/round_robin.py
"""

import argparse
import json
import statistics
import subprocess
from collections import defaultdict

from timing import paired

GROUPS = (1, 2, 4)


def bench(backend: str, groups: int, blocking: int) -> dict[int, float]:
    """Microseconds for one call, by size in bytes."""
    options = f"--backend {backend} --round-robin {groups} --z {blocking} --b 1K --e 1M --f 1024 --n 100 --json"
    command = ["srun", "--nodes=2", "--ntasks-per-node=1", "trampoline", "bench", *options.split()]
    rows = map(json.loads, subprocess.check_output(command, text=True, timeout=600).splitlines())
    return {row["bytes"]: row["p50_us"] for row in rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="gloo")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    print(f"{'calls':10}{'bytes':>8}{'1 group':>11}   " + "".join(f"{f'{n} over 1':22}" for n in GROUPS[1:]))
    for blocking, calls in ((1, "blocking"), (0, "in flight")):
        times: dict[int, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        for groups in GROUPS * args.rounds:
            for size, microseconds in bench(args.backend, groups, blocking).items():
                times[size][groups].append(microseconds)
        for size, by_groups in times.items():
            ratios = "".join(f"{paired(by_groups[groups], by_groups[1]):22}" for groups in GROUPS[1:])
            print(f"{calls:10}{size:8}{statistics.median(by_groups[1]):8.0f} us   {ratios}", flush=True)


if __name__ == "__main__":
    main()
