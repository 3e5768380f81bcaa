"""Failures whose first sign is not their cause."""

import pytest
from harness import TORCH


@pytest.mark.parametrize("odd", [1, 0])
@pytest.mark.sample(1)
def test_gloo_aborts_on_tensors_of_different_sizes(cluster, odd):
    cluster.program(f"{TORCH}def reduce():\n    dist.all_reduce(torch.ones(8 if RANK == {odd} else 800))\nreduce()")
    result = cluster.run("srun -N2 -n2 trampoline --log-dir logs --grace 0 python p.py")
    assert "SIGABRT" in result.said and "line 5 in reduce" in result.said, result.err
    assert "op.preamble.length" in result.err and f"rank-{odd}.err" in result.said, result.err


def test_the_kernel_kills_a_loader_worker(cgroups):
    cgroups.program(f"""{TORCH}
def load(_):
    return [b"x" * 10_000_000 + bytes([n]) for n in range(200 * RANK)]
list(torch.utils.data.DataLoader([0], collate_fn=load, num_workers=1))
""")
    result = cgroups.run("srun -N2 -n2 --mem=700 trampoline --grace 0 python p.py")
    assert "rank 1 on n02 failed first: a child process of it ran out of memory" in result.said, result.err
    assert "the limit is 700 MiB" in result.said and "--mem" in result.said


@pytest.mark.parametrize("start", ["-n4 trampoline python", "-n2 trampoline --nproc-per-node 2"])
@pytest.mark.sample(1)
def test_every_rank_has_the_same_typo(cluster, start):
    cluster.program("meet(); time.sleep(0.15 * RANK); pritn(RANK)")
    result = cluster.run(f"srun -N2 {start} p.py")
    assert result.status == 1 and result.said.count("all 4 ranks raised") == 1, result.err
    assert "failed first" not in result.said and result.said.count("NameError") == 1


@pytest.mark.full
def test_a_typo_that_one_rank_reaches_much_later(cluster):
    cluster.program("meet(); time.sleep(4 * RANK); pritn(RANK)")
    said = cluster.run("srun -N2 -n2 trampoline python p.py").said
    assert "rank 0 on n01 failed first" in said and said.count("all 2 ranks raised") == 1


def test_survivors_that_regroup_are_told_of_no_watch(cluster):
    cluster.program(f"""{TORCH}
meet()
if RANK == 2:
    os.kill(os.getpid(), 9)
dist.init_process_group("gloo", f"file://{{os.getcwd()}}/store", rank=RANK, world_size=2)
while True:
    dist.barrier(); time.sleep(0.1)
""")
    result = cluster.run("srun -N3 -n3 trampoline --grace 5 --report run.json python p.py")
    assert result.said.count("--no-watch") == 1 and "--no-watch" in cluster.report()["failure"]["summary"], result.err


def test_an_arrays_tasks_get_their_own_files(cluster):
    cluster.program("print('task', os.environ['SLURM_ARRAY_TASK_ID'], RANK)")
    cluster.run("""
        line='trampoline --report run-%A_%2a-%j.json --log-dir logs/%x python p.py'
        sbatch -Q -W -N2 -J sweep --array 3-4 --wrap "srun $line"
    """).quiet()
    assert [cluster.report(name)["job"] for name in ("run-1_03-2.json", "run-1_04-1.json")] == ["2", "1"]
    (log,) = cluster.directory.glob("logs/sweep/*-job1_3/rank-1.out")
    assert log.read_text() == "task 3 1\n" and "-job2-" in log.parent.name
    assert cluster.read("slurm-1_3.out") == "task 3 0\n"
