"""--independent."""

import re

import pytest
from harness import TORCH, library

TRIAL = f"""{TORCH}
trial = int(os.environ["TRAMPOLINE_TRIAL"])
if trial % 2:
    dist.init_process_group("gloo")
dist.all_reduce(total := torch.tensor([trial]))
show(rank=trial, total=total.item(), world=[dist.get_rank(), dist.get_world_size(), os.environ["TRAMPOLINE_TRIALS"]])
mark(f"up{{trial}}")
wait_for("up0", "up1", "up2", "up3")
if trial == 1:
    sys.exit(3)
time.sleep(2)
if trial == 2:
    os.kill(os.getpid(), 9)
if trial == 3:
    raise ValueError("bad rate")
time.sleep(2)
mark("finished")
"""


@pytest.mark.parametrize(
    "start", ["srun -N2 -n4 -K trampoline", "srun -N2 -n2 trampoline --nproc-per-node 2", "mpiexec -n 4 trampoline"]
)
@pytest.mark.sample(1)
def test_a_failure_stops_no_other_trial(cluster, start):
    cluster.program(TRIAL)
    result = cluster.run(f"{start} --independent --grace 0 --report run.json python p.py", MASTER_PORT="29500")
    assert result.status == 3 and cluster.read("finished"), result.err
    assert result.column("total") == [0, 1, 2, 3] and result.column("world") == [[0, 1, "4"]] * 4
    results = re.findall(r"(?m)^\d .*\} +(.*)", result.said)
    assert "1 of 4 trials" in result.said and results == ["ok", "status 3", "SIGKILL", "status 1: ValueError: bad rate"]
    assert '"rank": 2' in cluster.read("trampoline-logs/latest/rank-2.out")
    report = cluster.report()
    assert (report["outcome"], report["failure"]["rank"]) == ("failed", 1)
    assert [rank["status"] for rank in report["ranks"]] == [0, 3, 137, 1]


@pytest.mark.parametrize("name, srun", [("mpich", "pmi2"), ("mpich", ""), ("openmpi5", "pmix"), ("openmpi5", "")])
@pytest.mark.sample(1)
def test_a_trial_is_alone_in_mpi_too(cluster, name, srun):
    mpi = library(name)
    cluster.program("from mpi4py import MPI; show(size=MPI.COMM_WORLD.size)")
    start = f"srun -N2 -n3 --mpi={srun}" if srun else mpi.over_rsh
    assert cluster.run(f"{start} trampoline --independent python p.py", **mpi.env).ok().column("size") == [1] * 3


def test_any_command_and_the_loss_of_a_task(cluster):
    cluster.write("run.sh", "echo $PPID >up$SLURM_PROCID; until [ -e go ]; do sleep 0.1; done; touch done$SLURM_PROCID")
    result = cluster.run("""
        srun -N3 -n3 trampoline --independent --grace 0 sh run.sh & wait_for up0 up1 up2
        kill -KILL $(<up1); sleep 2; touch go; wait $!
    """)
    assert sorted(path.name for path in cluster.directory.glob("done*")) == ["done0", "done2"]
    assert result.status == 137 and "2 of 3 trials" in result.said


@pytest.mark.full
def test_the_loss_of_the_coordinators_task(cluster):
    cluster.program("mark(f'up{os.environ[\"SLURM_PROCID\"]}'); wait_for('go'); show()")
    result = cluster.run("""
        srun -N3 -n3 trampoline --independent --grace 0 python p.py & wait_for up0 up1 up2
        kill -KILL $(ps -o ppid= $(<up0)); sleep 3; touch go; wait $!
    """)
    assert len(result.rows) == 2 and "no table of results follows" in result.said


@pytest.mark.full
def test_a_sweep_that_slurm_ends(cgroups):
    cgroups.program("trial = os.environ['TRAMPOLINE_TRIAL']; mark(f'up{trial}'); time.sleep(600 * int(trial))")
    cgroups.run("""
        sbatch -Q -N2 --wrap 'srun trampoline --independent --report run.json python p.py'
        wait_for up0 up1; sleep 1; scancel 1; while squeue -h | grep -q .; do sleep 0.2; done
    """).quiet()
    assert "1 of 2 trials" in cgroups.read("slurm-1.out") and cgroups.report()["outcome"] == "signalled"


@pytest.mark.parametrize("rest", ["--max-restarts 1 true", "--no-watch true", "check"])
@pytest.mark.sample(1)
def test_what_a_sweep_rules_out(job, rest):
    job.run(f"trampoline --independent {rest}").refused("--independent", "leave out", status=2)
