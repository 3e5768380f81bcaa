"""Steps, time shares and stalls: what counts as progress, and what a job says without it."""

import re

import pytest
from harness import PROGRAMS, TORCH

HANGS = f"python {PROGRAMS}/loader_hangs.py"
HANG = "waiting for data: loader_hangs.py:20 in __getitem__"
OPTIMIZER = f"{TORCH}optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])\n"
SPAWNS = f"""{TORCH}
def work(_, rank):
    dist.init_process_group("gloo", f"file://{{os.getcwd()}}/store", rank=rank, world_size=2)
    for step in range(9):
        time.sleep(600 if sys.argv[1:] and (rank, step) == (1, 2) else 1)
        dist.all_reduce(torch.ones(1))
    time.sleep(0.5)  # gloo's threads abort a process that exits while they still hold the last tensor
    dist.destroy_process_group()
if __name__ == "__main__":
    dist.barrier()
    torch.multiprocessing.spawn(work, (RANK,))
    time.sleep(RANK)
    dist.barrier()
"""


def ask_until(pattern, flags=""):
    return f"until trampoline status {flags} >text && grep -q '{pattern}' text; do sleep 0.2; done"


@pytest.mark.parametrize("workers", [2, 0])
@pytest.mark.sample(1)
def test_status_and_the_warning_for_a_stuck_loader(cluster, workers):
    result = cluster.run(f"""
        srun -N3 -n3 trampoline --stall-warning 4 {HANGS} {workers} 2>err & wait_for up0 up1 up2
        wait_for_text __getitem__ err; {ask_until("__getitem__")}; trampoline status --json >json
        sleep 6; touch go; wait $!; status=$?; cat err >&2; exit $status
    """).ok()
    text, fields = cluster.read("text"), cluster.report("json")
    assert result.said.count("no progress for 0:00:0") == 1 and re.search(rf"1 +n02 +{HANG}", result.said)
    assert re.search(rf"(?m)^1 +n02 +program +20 .*{HANG}", text) and "step 20, " in text and "steps a second" in text
    assert ("rank 1's loader worker:" in text) == bool(workers)
    assert fields["steps"] == 20 and fields["steps_per_second"] > 1 and fields["seconds_since_step"] > 3


@pytest.mark.parametrize(
    "program",
    [
        SPAWNS,
        f"{OPTIMIZER}for _ in range(8):\n    time.sleep(1); optimizer.step()",
        f"{TORCH}for _ in torch.utils.data.DataLoader(range(8)):\n    time.sleep(1)",
        f"{TORCH}dist.barrier(); end = time.monotonic() + 8\nwhile time.monotonic() < end: pass",
        f"{TORCH}import subprocess; from concurrent.futures import ThreadPoolExecutor as Pool\n"
        "Pool(1).submit(lambda: [subprocess.run(['sleep', '1']) for _ in range(8)]).result()",
    ],
    ids=["children", "steps", "batches", "computes", "a thread's children"],
)
@pytest.mark.sample(2)
def test_work_without_collectives_is_no_stall(cluster, program):
    cluster.program(program)
    cluster.run("srun -N2 -n2 trampoline --stall-timeout 4 --stall-warning 4 --grace 0 python p.py").quiet()


def test_a_rank_that_has_had_sigstop(cluster):
    cluster.use("steps")
    line = "trampoline --stall-timeout 3 --grace 0 --kill-after 0 python p.py stopped 1"
    result = cluster.run(f"srun -N3 -n3 {line}")
    assert result.status == 124 and "rank 1 is stopped; ranks 0,2 are in all_reduce" in result.said, result.err


@pytest.mark.parametrize(
    "program, shown",
    [
        (f"{OPTIMIZER}optimizer.step(); time.sleep(600)", "are in <module>"),
        (f"{TORCH}next(iter(torch.utils.data.DataLoader([0], collate_fn=lambda _: wait_for('go'))))", "for data"),
        (SPAWNS, "rank 1 is in work; rank 0 is in all_reduce"),
    ],
    ids=["asleep", "loader", "children"],
)
@pytest.mark.sample(1)
def test_a_stall_in_which_no_rank_waits_in_a_collective(cluster, program, shown):
    cluster.program(program)
    result = cluster.run("srun -N2 -n2 trampoline --stall-timeout 4 --grace 0 python p.py hangs")
    assert result.status == 124 and shown in result.said, result.err


@pytest.mark.full
@pytest.mark.parametrize("step, said", [(0.1, True), (3, False)])
def test_only_many_usual_steps_are_a_hang(cluster, step, said):
    cluster.program(f"{OPTIMIZER}for _ in range(3):\n    time.sleep({step}); optimizer.step()\nmeet(); time.sleep(600)")
    result = cluster.run("srun -N2 -n2 trampoline python p.py & wait_for up0 up1; sleep 23; scancel 1; wait $!")
    assert ("had made no progress for 0:00:2" in result.said) == said, result.err


def test_python_below_a_script(cluster):
    cluster.write("run.sh", f"{HANGS} 1; exit $?")
    result = cluster.run(f"""
        srun -N3 -n3 trampoline --watch --grace 0 -- bash run.sh & wait_for up0 up1 up2
        {ask_until("__getitem__")}; kill -KILL $(<up2); wait $!
    """)
    assert re.search(rf"(?m)^1 +n02 .*{HANG}", cluster.read("text")) and "loader_hangs.py:29" in cluster.read("text")
    assert "failed first" in result.said and re.search(rf"1 +n02 +{HANG}", result.said), result.err


@pytest.mark.full
def test_status_of_ranks_that_work_in_children(cluster):
    cluster.program(SPAWNS)
    cluster.run(f"srun -N2 -n2 trampoline python p.py hangs & {ask_until('> all_reduce (in')}; scancel 1; wait")
    assert re.search(r"(?m)^1 .*p.py:8 in work \(in a child process\)", cluster.read("text")), cluster.read("text")


@pytest.mark.parametrize(
    "flags, arguments",
    [
        ("", "0.07 0.02 0 plain"),
        ("", "0.01 0.02 0.07 ddp"),
        ("", "0.09 0.03 0 worker"),
        ("", "0.05 0.08 0 worker"),
        ("", "0.02 0.02 0.05 python"),
        ("", "0 0.02 0.08 recv"),
        ("--backend mpi", "0.02 0.02 0.06 plain"),
    ],
)
@pytest.mark.sample(2)
def test_time_shares(cluster, flags, arguments):
    cluster.use("known_shares")
    result = cluster.run(f"srun -N2 -n2 --mpi=pmi2 trampoline {flags} --report run.json python p.py {arguments}").ok()
    report = cluster.report()
    seconds = {name: sum(result.column(name)) for name in ("data", "communication", "compute")}
    true = {name: spent / sum(seconds.values()) for name, spent in seconds.items()}
    assert report["steps"] == 70 and report["time_shares"] == pytest.approx(true, abs=0.1)
    assert result.said.count("waited for data") == (report["time_shares"]["data"] > 0.5)


def test_a_loaders_traceback_is_the_programs_own(job):
    job.write("p.py", "import torch\nlist(torch.utils.data.DataLoader([0], collate_fn=lambda _: 1 / 0))")
    alone, wrapped = (job.run(f"{start} python p.py").err for start in ("", "trampoline --watch"))
    assert wrapped.startswith(alone)
