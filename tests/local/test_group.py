"""The wrapper's group, and programs that make their own."""

import pytest
from harness import ALL_REDUCE, BARE

RUN = "mpiexec -n 2 trampoline -- python p.py"
TORCH = "import datetime, torch, torch.distributed as dist\n"


def test_the_programs_call_replaces_the_group(job):
    job.use("programs_call_replaces_the_group")
    assert job.run(RUN).quiet().rows == [{"rank": rank, "replaced": True, "timeout": 3, "size": 2} for rank in (0, 1)]


def test_destroying_the_group_ends_its_threads(job):
    """One that frees a tensor while Python shuts down aborts the process."""
    job.program(f"""{TORCH}
import pathlib
def workers():
    return sum("gloo_runloop" in path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm"))
dist.all_reduce(torch.ones(1))
before = workers()
dist.destroy_process_group()
time.sleep(0.5)
show(ended=before > workers() == 0)
""")
    assert job.run(RUN).quiet().column("ended") == [True, True]


@pytest.mark.parametrize("flags", ["", "--no-watch", "--backend mpi"])
@pytest.mark.parametrize("case, status", [("leave 0", 0), ("leave 3", 3), ("free_model_last", 0)])
@pytest.mark.sample(1)
def test_a_late_worker_gets_to_finish(job, flags, case, status):
    job.use("late_worker")
    result = job.run(f"mpiexec -n 2 trampoline {flags} -- python p.py {case}", timeout=60)
    assert result.status == status, result.err
    assert result.column("by_worker") == [True]


def test_own_store_and_a_world_of_one(job):
    job.program(f"""{TORCH}
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
show(size=dist.get_world_size())
""")
    assert job.run(RUN).quiet().column("size") == [1, 1]


@pytest.mark.parametrize("flags, seconds", [("", 1800), ("--timeout 2m", 120)])
@pytest.mark.sample(1)
def test_timeout(job, flags, seconds):
    job.program(f"""{TORCH}
show(timeout=dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout.seconds)
""")
    assert job.run(f"trampoline {flags} python p.py").quiet().column("timeout") == [seconds]


@pytest.mark.parametrize("flags", ["", "--no-dist-init"])
@pytest.mark.sample(1)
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
    assert result.column("inherited") == [None] * 6 and result.column("size") == [3] * 6


def test_forked_loader_workers_know_their_rank_and_have_the_tasks_cpus(job):
    job.use("forked_loader_workers")
    assert job.run(RUN, OMP_PROC_BIND="close").quiet().column("right") == [True, True]


SHOW_GROUP = """
timeout = dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout.seconds
show(timeout=timeout, size=dist.get_world_size(), env={"WORLD_SIZE": os.environ["WORLD_SIZE"]})
"""


@pytest.mark.parametrize(
    "flags, before, arguments, seconds",
    [
        ("", "", "timeout=datetime.timedelta(hours=2)", 7200),
        ("", "", "'gloo', f'file://{os.getcwd()}/store', datetime.timedelta(hours=2), 2, RANK", 7200),
        ("--dist-init", "", "timeout=datetime.timedelta(hours=2)", 1800),
        ("--timeout 2m", "", "timeout=datetime.timedelta(minutes=30)", 120),
        ("", "dist.barrier()", "timeout=datetime.timedelta(hours=2)", 1800),
    ],
)
@pytest.mark.sample(1)
def test_a_guarded_init(job, flags, before, arguments, seconds):
    job.program(f"{TORCH}{before}\nif not dist.is_initialized():\n    dist.init_process_group({arguments}){SHOW_GROUP}")
    assert job.run(f"mpiexec -n 2 trampoline {flags} python p.py").quiet().column("timeout") == [seconds] * 2


def test_a_guarded_init_gets_its_backend(job):
    job.program(f"{TORCH}if not dist.is_initialized():\n    dist.init_process_group('mpi'){ALL_REDUCE}")
    assert job.run(RUN).quiet().column("backend") == ["mpi"] * 2


def test_a_guarded_init_that_cannot_work_is_skipped_under_dist_init(job):
    job.program(f"{TORCH}if not dist.is_initialized():\n    dist.init_process_group('nccl'){SHOW_GROUP}")
    job.run(RUN).refused("'nccl' is not available")
    assert job.run("mpiexec -n 2 trampoline --dist-init python p.py").quiet().column("size") == [2, 2]


@pytest.mark.parametrize("start", [RUN, "trampoline --nproc-per-node 2 p.py"])
@pytest.mark.sample(1)
def test_settings_above_the_import_of_torch(job, start):
    job.program(f"""
found = os.environ.get("TORCH_DISTRIBUTED_DEBUG")
os.environ["TORCH_DISTRIBUTED_DEBUG"] = "INFO"
os.environ.setdefault("TORCH_LOGS", "+dtensor")
{TORCH}import logging
show(seen=[found, dist.get_debug_level().name, logging.getLogger("torch.distributed.tensor").level])
""")
    result = job.run(start).ok()
    assert result.column("seen") == [[None, "INFO", 10]] * 2 and not result.said


def test_a_torch_told_to_do_without_libuv(job):
    job.program(f"""{TORCH}dist.barrier()
show(threads=[open(f"/proc/self/task/{{tid}}/comm").read() for tid in os.listdir("/proc/self/task")])
""")
    assert "pt_tcpstore\n" in job.run(RUN, USE_LIBUV="0").quiet().rows[0]["threads"]


def test_a_world_size_that_is_not_the_launchers(job):
    said = job.run(f"mpiexec -n 2 {BARE} true", WORLD_SIZE="4").ok().said
    assert said.count("WORLD_SIZE is 4, but the launcher started 2 ranks") == 1
