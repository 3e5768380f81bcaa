"""Threads, cores and GPUs."""

import os

import pytest
from harness import BARE

from trampoline.plan import cpus, gpus

DRY = "trampoline --dry-run"
CPUS = sorted(os.sched_getaffinity(0))


@pytest.mark.parametrize("how", ["cores", "gpu"])
def test_real_affinity(cluster, how):
    if len(CPUS) < 2:
        pytest.skip("needs two CPUs")
    cluster.program("show(cpus=sorted(os.sched_getaffinity(0)), threads=int(os.environ['OMP_NUM_THREADS']))")
    result = cluster.run(f"srun -N2 -n3 {BARE} --bind {how} python p.py", CUDA_VISIBLE_DEVICES="").ok()
    first, second, alone = result.column("cpus")
    assert sorted(first + second) == alone == CPUS
    assert result.column("threads") == [len(first), len(second), len(CPUS)]
    assert result.said.count("found no GPU") == (how == "gpu")
    result = cluster.run(f"srun -N1 -n2 taskset -c {CPUS[-1]} {BARE} --bind {how} python p.py").ok()
    assert result.column("cpus") == [CPUS[-1:]] * 2


def test_threads(cluster):
    def threads(flags, **variables):
        return cluster.run(f"srun -N2 -n3 {flags} {DRY} true", **variables).quiet().variable("OMP_NUM_THREADS")

    usable = min(len(CPUS), cpus.quota() or len(CPUS))
    assert threads("") == [str(max(1, usable // 2))] * 2 + [str(usable)]
    assert threads("-c 5") == ["5"] * 3
    assert threads("-c 5", OMP_NUM_THREADS="3") == ["3"] * 3


@pytest.mark.parametrize(
    "mask, devices, virtual",
    [
        ("$SLURM_LOCALID", [0, 0, 0, 0], ["0", "1", "2", "3"]),
        ("0", [0, 0, 0, 0], ["0"] * 4),
        ("$((SLURM_LOCALID / 2 * 2)),$((SLURM_LOCALID / 2 * 2 + 1))", [0, 1, 0, 1], ["0", "1", "2", "3"]),
        ("$((SLURM_LOCALID % 2 * 2)),$((SLURM_LOCALID % 2 * 2 + 1))", [0, 0, 1, 1], ["0", "2", "1", "3"]),
        ("GPU-a,MIG-b/1/0", [0, 1, 0, 1], ["GPU-a", "MIG-b/1/0"] * 2),
        ("", [None] * 4, [None] * 4),
        ("-1", [None] * 4, [None] * 4),
    ],
)
@pytest.mark.sample(3)
def test_masks(cluster, mask, devices, virtual):
    start = f"srun -N1 -n4 bash -c 'CUDA_VISIBLE_DEVICES={mask} {DRY}"
    result = cluster.run(f"{start} true'").quiet()
    assert result.column("gpu") == devices and result.variable("LOCAL_RANK") == ["0", "1", "2", "3"]
    assert result.variable(gpus.CUDA) == [None] * 4
    result = cluster.run(f"{start} --virtual-local-rank true'").quiet()
    assert result.variable(gpus.CUDA) == virtual and result.variable("LOCAL_RANK") == ["0"] * 4
