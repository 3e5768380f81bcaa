"""The mpi backend's all_reduce, against gloo's and against the floor.

The floor is mpi4py's own Allreduce on the same memory, plus torch's front end on a group that does nothing.

Usage: mpiexec -n 2 trampoline --backend mpi -- python benchmarks/all_reduce.py
"""

import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from mpi4py import MPI
from timing import Times, paired

CALLS = {8: 200, 1 << 20: 40, 1 << 24: 5}  # in a round, by size in bytes


class Done(dist.Work):
    def wait(self, timeout: object = None) -> bool:
        return True


class Idle(dist.ProcessGroup):
    done = Done()

    def allreduce(self, tensors: Any, opts: Any) -> Done:
        return self.done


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
    gloo, idle = dist.new_group(backend="gloo"), Idle(dist.get_rank(), dist.get_world_size())
    lines = [f"{'bytes':>9}{'gloo us':>10}{'mpi us':>10}{'floor us':>10}   {'gloo over mpi':26}mpi over floor"]
    for size, calls in CALLS.items():
        tensor = torch.zeros(size // 4)
        ways: dict[str, Callable[[], object]] = {
            "gloo": partial(dist.all_reduce, tensor, group=gloo),
            "mpi": partial(dist.all_reduce, tensor, group=dist.group.WORLD),
            "mpi4py": partial(MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE, tensor.numpy()),
            "idle": partial(dist.all_reduce, tensor, group=idle),
        }
        times: Times = {name: [] for name in ways}
        for order in list(itertools.permutations(ways)) * 2:
            for name in order:
                times[name].append(microseconds(ways[name], calls))
        floor = [bare + front for bare, front in zip(times["mpi4py"], times["idle"], strict=True)]
        medians = "{:10.1f}{:10.1f}{:10.1f}".format(*map(statistics.median, (times["gloo"], times["mpi"], floor)))
        lines.append(f"{size:9}{medians}   {paired(times['gloo'], times['mpi']):26}{paired(times['mpi'], floor)}")
    if dist.get_rank() == 0:
        print("\n".join(lines))


if __name__ == "__main__":
    main()
