"""Several ranks in one task, and --max-restarts."""

import pytest
import torch
from harness import FAULTS, failing

ATTEMPT = 'int(os.environ["TORCHELASTIC_RESTART_COUNT"])'


@pytest.fixture
def two_tasks(site):
    return "srun -N2 --ntasks-per-node=1" if site.nodes else "mpiexec -n 2"


def test_a_killed_rank_restarts_and_reaches_the_same_weights(cgroups):
    cgroups.use("resume")
    line = "srun -N3 --ntasks-per-node=1 trampoline --nproc-per-node 2 --max-restarts 3 --report run.json p.py"
    result = cgroups.run(f"{line} && mv checkpoint.pt unbroken.pt && {line} kill", timeout=300).ok()
    assert result.out == "began at step 0\nbegan at step 10\n"
    assert result.said.count("failed first") == 1 and "rank 3 on n02" in result.said and "restart 1 of 3" in result.said
    torch.testing.assert_close(*(torch.load(cgroups.directory / name)[1] for name in ("unbroken.pt", "checkpoint.pt")))
    report = cgroups.report()
    assert (report["outcome"], report["failure"], report["world_size"], len(report["ranks"])) == ("ok", None, 6, 6)
    assert [attempt["failure"] and attempt["failure"]["rank"] for attempt in report["attempts"]] == [3, None]


@pytest.mark.parametrize("kind", ["exception", "segfault"])
def test_a_fault_among_a_tasks_ranks(site, two_tasks, kind):
    fault, status, detail = FAULTS[kind]
    site.program(failing(3, fault))
    result = site.run(f"{two_tasks} trampoline --nproc-per-node 2 --grace 0 p.py")
    assert result.status == (status if site.nodes else status % 128) and result.said.count("failed first") == 1
    assert f"rank 3 on {site.hosts[2]} failed first" in result.said and detail in result.said


def test_one_task_for_each_rank_restarts_until_the_limit(site):
    site.program(f"print({ATTEMPT}); RANK == 1 and (time.sleep(0.5), sys.exit(3))")
    result = site.run(f"{site.launch} trampoline --max-restarts 2 --log-dir logs --report run.json python p.py")
    assert result.status == 3 and result.said.count("failed first") == 3 and result.said.count("restarting") == 2
    assert result.said.endswith("no restart: the job has had 2 restarts (--max-restarts).")
    report = site.report()
    assert report["outcome"] == "failed" and [one["failure"]["rank"] for one in report["attempts"]] == [1] * 3
    places = (report["run"], f"{report['run']}/attempt-1", "latest")
    assert [site.read(f"logs/{place}/rank-2.out") for place in places] == ["0\n", "1\n", "2\n"]


def test_the_old_attempts_descendants_are_gone_first(site, two_tasks):
    site.use("leave_children")
    result = site.run(f"{two_tasks} trampoline --nproc-per-node 2 --max-restarts 1 --grace 0 --kill-after 1 p.py").ok()
    assert [(row["old"], row["alive"]) for row in result.rows] == [(12, [])] * 4


def test_a_stall_restarts(job):
    job.program(f"import torch.distributed as dist\ntime.sleep(600 * (RANK > {ATTEMPT})); dist.barrier(); show()")
    result = job.run("trampoline --nproc-per-node 2 --max-restarts 1 --stall-timeout 2 --grace 0 p.py").ok()
    assert len(result.rows) == 2 and result.said.count("no rank has completed") == 1


def test_no_restart_after_the_schedulers_signal(site, two_tasks):
    site.use("save_on_signal")
    start = f"{two_tasks} trampoline --nproc-per-node 2 --max-restarts 3 --grace 0 --report run.json p.py USR1 99"
    result = site.run(f"{start} & wait_for up0 up1 up2 up3; {site.signal('USR1')}; wait $!")
    assert result.status == 99 and not result.said and result.column("event") == ["signal", "saved"] * 4
    (attempt,) = site.report()["attempts"]
    assert (site.report()["outcome"], attempt["failure"], attempt["reason"]) == ("signalled", None, "signalled")


def test_a_signal_in_the_grace_calls_the_restart_off(job):
    job.program(failing(1, "sys.exit(3)"))
    start = "trampoline --nproc-per-node 2 --max-restarts 3 --grace 60 p.py 2>err"
    result = job.run(f"{start} & until grep -qs restarting err; do sleep 0.02; done; kill $!; wait $!")
    assert result.status == 3 and result.out.count("unflushed") == 2
    assert job.read("err").endswith("no restart: the job has had a signal from outside.\n")


@pytest.mark.parametrize(
    "start, on_node",
    [
        ("srun -N2 --ntasks-per-node=1 trampoline --nproc-per-node 2", 2),
        ("srun -N2 --ntasks-per-node=2 --mpi=pmi2 trampoline --backend mpi", 2),
        ("mpiexec -n 1 trampoline --nproc-per-node 4 --backend mpi --no-preload", 4),
    ],
)
@pytest.mark.sample(1)
def test_mpi_without_mpirun_and_after_a_restart(cluster, start, on_node):
    cluster.use("mpi_after_restart")
    result = cluster.run(f"{start} --max-restarts 1 --grace 0 python p.py", timeout=240).ok()
    assert [(row["sums"], row["on_node"], row["inherited"]) for row in result.rows] == [
        ([10, 10], on_node, "False")
    ] * 4


def test_a_rank_that_raises_before_a_restart_loses_no_output(job):
    job.use("unflushed_at_failure")
    assert "C handler of rank 1" in job.run("trampoline --nproc-per-node 2 --max-restarts 1 p.py").ok().out
    for rank in (0, 1):
        names = ("global", "local", "held", "native", "atexit", "thread")
        assert [job.read(f"{rank}/{name}") for name in names] == ["kept"] * 6
        assert job.run(f"zcat <{rank}/packed").quiet().out == "kept"
