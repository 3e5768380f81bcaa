"""The mpi backend's all_reduce, against gloo's and against mpi4py's own on the same memory.

Usage: mpiexec -n 2 trampoline --backend mpi -- python benchmarks/all_reduce.py
"""

import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from mpi4py import MPI
from timing import Times, paired

CALLS = {8: 200, 1 << 20: 40, 1 << 24: 5}  # in a round, by size in bytes


def microseconds(call: Callable[[], object], calls: int) -> float:
    call()
    MPI.COMM_WORLD.Barrier()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls * 1e6


def main() -> None:
    if dist.get_backend() != "mpi":
        raise SystemExit(__doc__)
    gloo = dist.new_group(backend="gloo")
    lines = [f"{'bytes':>9}{'gloo us':>10}{'mpi us':>10}{'mpi4py us':>11}   {'gloo over mpi':26}mpi over mpi4py"]
    for size, calls in CALLS.items():
        tensor = torch.zeros(size // 4)
        ways: dict[str, Callable[[], object]] = {
            "gloo": partial(dist.all_reduce, tensor, group=gloo),
            "mpi": partial(dist.all_reduce, tensor),
            "mpi4py": partial(MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE, tensor.numpy()),
        }
        times: Times = {name: [] for name in ways}
        for order in list(itertools.permutations(ways)) * 5:
            for name in order:
                times[name].append(microseconds(ways[name], calls))
        medians = "{:10.1f}{:10.1f}{:11.1f}".format(*map(statistics.median, times.values()))
        ratios = paired(times["gloo"], times["mpi"]), paired(times["mpi"], times["mpi4py"])
        lines.append(f"{size:9}{medians}   {ratios[0]:26}{ratios[1]}")
    if dist.get_rank() == 0:
        print("\n".join(lines))


if __name__ == "__main__":
    main()
