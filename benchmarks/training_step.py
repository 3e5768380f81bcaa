"""A DDP step and an FSDP2 step of a small transformer, on the mpi backend and on gloo.

The test cluster's nodes share their cores, so first export OMP_NUM_THREADS=1.

Usage: slurm/cluster -N 2 srun -N2 --mpi=pmi2 trampoline --backend mpi -- python benchmarks/training_step.py
"""

import statistics
from typing import Any

import torch.distributed as dist
from timing import Times, paired
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformer import milliseconds, stepper, transformer

ROUNDS, STEPS = 20, 5


def ddp(group: Any) -> Any:
    return DistributedDataParallel(transformer(), process_group=group, bucket_cap_mb=4)


def fsdp2(group: Any) -> Any:
    model, mesh = transformer(), DeviceMesh.from_group(group, "cpu")
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def main() -> None:
    if dist.get_backend() != "mpi":
        raise SystemExit(__doc__)
    groups = {"gloo": dist.new_group(backend="gloo"), "mpi": dist.group.WORLD}
    for wrap in (ddp, fsdp2):
        steps = {name: stepper(wrap(group)) for name, group in groups.items()}
        times: Times = {name: [] for name in groups}
        for index in range(ROUNDS):
            for name in sorted(groups, reverse=index % 2 == 1):
                times[name].append(milliseconds(steps[name], STEPS))
        if dist.get_rank() == 0:
            medians = "".join(f"{name} {statistics.median(own):.0f} ms, " for name, own in times.items())
            print(f"{wrap.__name__:6}{medians}mpi over gloo {paired(times['mpi'], times['gloo'])}")


if __name__ == "__main__":
    main()
