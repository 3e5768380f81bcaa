"""Every backend by one flag."""

import pytest
from harness import ALL_REDUCE, SMDDP, TORCH, library, plugin


@pytest.mark.parametrize("name", ["openmpi4", "mpich"])
@pytest.mark.full
def test_over_2_gib(job, name):
    job.use("over_2_gib")
    mpi = library(name)
    result = job.run(f"{mpi.mpirun} -n 2 trampoline --backend mpi -- python p.py", 400, **mpi.env)
    assert result.quiet().column("right") == [True, True]


def test_mpi_with_zeros_for_rank_and_size(job):
    job.program(f"{TORCH}dist.init_process_group('mpi', rank=0, world_size=0){ALL_REDUCE}")
    assert job.run("mpiexec -n 2 trampoline python p.py").quiet().column("total") == [3, 3]


def test_round_robin_takes_turns(job):
    job.program(f"""{TORCH}
for _ in range(7):
    dist.all_reduce(torch.ones(1))
show(counts=[member._get_sequence_number_for_group() for member in dist.group.WORLD.members])
""")
    for counts in job.run("mpiexec -n 2 trampoline --round-robin 3 python p.py").quiet().column("counts"):
        assert len(counts) == 3 and counts[0] - 1 == counts[1] == counts[2]


def test_smddp_is_the_default_under_its_launcher(job):
    job.write(SMDDP, plugin("smddp"))
    job.program(ALL_REDUCE.replace('dist.init_process_group("gloo")', "raise SystemExit"))
    marker = {"SMDATAPARALLEL_USE_SINGLENODE": "1"}
    assert job.run("mpiexec -n 2 trampoline python p.py", **marker).quiet().column("backend") == ["smddp"] * 2
    job.run("trampoline --round-robin 2 python p.py", **marker).refused("no second group")


def test_device_map(job):
    job.program(ALL_REDUCE)
    result = job.run("mpiexec -n 2 trampoline --backend 'CPU:gloo, cuda:gloo' python p.py").quiet()
    assert result.column("total") == [3, 3] and result.column("backend") == ["cpu:gloo,cuda:gloo"] * 2
    job.run("trampoline --backend cpu:mpi,cuda:nccl python p.py").refused("'nccl' is not available")


@pytest.mark.parametrize(
    "rest",
    [
        "--backend glue --dist-init python -c pass",
        "--backend smddp python -c 'import torch; torch.distributed.barrier()'",
        "python p.py glue",
        "--backend xccl python p.py",
    ],
)
@pytest.mark.sample(1)
def test_an_absent_backend(job, rest):
    job.program(f"{TORCH}dist.init_process_group(*sys.argv[1:])")
    job.run(f"mpiexec -n 2 trampoline {rest}").refused("is not available here", "gloo, mpi")


def test_a_program_can_fall_back_from_an_absent_backend(job):
    job.program(f"""{TORCH}
try:
    dist.init_process_group("xccl")
except RuntimeError:
    dist.init_process_group("gloo")
{ALL_REDUCE}""")
    assert job.run("mpiexec -n 2 trampoline python p.py").quiet().column("total") == [3, 3]


def test_a_missing_import(job):
    job.run("trampoline --import absent.module --dist-init python -c pass").refused("--import absent.module")
