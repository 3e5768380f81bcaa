"""The wrapper's group, and programs that make their own."""

import pytest
from harness import ALL_REDUCE, BARE

RUN = "mpiexec -n 2 trampoline -- python p.py"
TORCH = "import datetime, torch, torch.distributed as dist\n"


def test_the_programs_call_replaces_the_group(job):
    job.use("programs_call_replaces_the_group")
    assert job.run(RUN).quiet().rows == [{"rank": rank, "replaced": True, "timeout": 3, "size": 2} for rank in (0, 1)]


def test_own_store_and_a_world_of_one(job):
    job.program(f"""{TORCH}
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
show(size=dist.get_world_size())
""")
    assert job.run(RUN).quiet().column("size") == [1, 1]


@pytest.mark.parametrize("flags, seconds", [("", 1800), ("--timeout 2m", 120)])
def test_timeout(job, flags, seconds):
    job.program(f"""{TORCH}
show(timeout=dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout.seconds)
""")
    assert job.run(f"trampoline {flags} python p.py").quiet().column("timeout") == [seconds]


@pytest.mark.parametrize("flags", ["", "--no-dist-init"])
def test_backend_wins_with_one_notice(job, flags):
    job.program(f"""{TORCH}
dist.init_process_group(backend="nccl")
assert dist.get_backend(dist.new_group(backend="nccl")) == "gloo"
{ALL_REDUCE}""")
    result = job.run(f"mpiexec -n 2 trampoline {flags} --backend GLOO -- python p.py").ok()
    assert result.column("backend") == ["gloo"] * 2
    assert result.err == "trampoline: the program asks for the backend nccl, and gets gloo (--backend).\n"


def test_forked_workers_make_their_own_group(job):
    job.use("forked_workers_make_their_own_group")
    result = job.run(RUN).quiet()
    assert result.column("forgot") == [True] * 6 and result.column("size") == [3] * 6


def test_forked_loader_workers_know_their_rank_and_have_the_tasks_cpus(job):
    job.use("forked_loader_workers")
    assert job.run(RUN, OMP_PROC_BIND="close").quiet().column("right") == [True, True]


@pytest.mark.parametrize("name", ["CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"])
def test_a_setting_that_comes_too_late(job, name):
    job.program(f"os.environ['{name}'] = '7'; os.environ['{name}'] = '8'")
    said = job.run(RUN).ok().said
    assert said.count(name) == 1 and "--no-dist-init" in said
    job.run(f"mpiexec -n 2 {BARE} python p.py").quiet()
