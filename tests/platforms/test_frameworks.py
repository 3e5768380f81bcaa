"""Training frameworks, unchanged and with default options, on two nodes."""

import pytest
from harness import library, platform


def run(cluster, script):
    cluster.use("frameworks")
    return cluster.run(f"export PATH={platform('frameworks')}/bin:$PATH; {script}", 600, **library("mpich").env).ok()


def check(result, ranks, timeout=7200):
    assert result.column("rank") == list(range(ranks)) and result.column("size") == [ranks] * ranks, result.err
    assert result.column("timeout") == [timeout] * ranks and len(set(map(str, result.column("weights")))) == 1


@pytest.mark.parametrize(
    "name",
    [
        "accelerate",
        "trainer",
        "lightning 2 1",
        "hydra",
        *(pytest.param(name, marks=pytest.mark.full) for name in ("fabric 2 1", "deepspeed")),
    ],
)
@pytest.mark.sample(2)
def test_under_srun(cluster, name):
    result = run(cluster, f"srun -N2 --ntasks-per-node=1 trampoline -- python p.py {name}")
    check(result, 2, 1800 if name == "trainer" else 7200)  # on CPUs, Trainer drops ddp_timeout itself
    assert not result.said


@pytest.mark.parametrize("name", ["fabric", "lightning"])
@pytest.mark.full
def test_lightning_starts_its_own_workers(cluster, name):
    """Lightning leaves Slurm's variables alone in a job named bash."""
    check(run(cluster, f"srun -N2 -n2 -J bash trampoline -- python p.py {name} 2 2"), 4)


def test_submitit(cluster):
    check(run(cluster, "python p.py submitit"), 2)


@pytest.mark.full
def test_accelerates_own_launcher(cluster):
    cluster.write("show.sh", "env | grep -v '^_' | sort")
    line = "accelerate launch --cpu --no_python sh show.sh"
    wrapped = run(cluster, f"{line} >alone; trampoline -- {line}")
    assert wrapped.out == cluster.read("alone") and wrapped.said.count("starts its own ranks") == 1


@pytest.mark.parametrize(
    "line, warning",
    [
        ("--nproc-per-node 1 --max-requeues 2 --resume-args=--resume p.py trainer", ":"),
        ("--nproc-per-node 1 --max-requeues 2 p.py lightning", ":"),
        ("--max-requeues 2 p.py lightning", "scancel --signal=USR1 1"),
        ("--nproc-per-node 1 p.py lightning", "scancel --signal=USR1 1"),
    ],
    ids=["trainer", "lightning", "lightning-per-rank", "lightning-by-itself"],
)
@pytest.mark.full
def test_a_time_limit(cluster, line, warning):
    """The first two meet a real one. The second run begins where the first has ended."""
    cluster.use("long_frameworks")
    script = f"""
        export PATH={platform("frameworks")}/bin:$PATH
        sbatch -Q -N2 --ntasks-per-node=1 -t2 -o out -e err --open-mode=append \\
          --wrap 'srun env PYTHON_EXEC=python trampoline {line}'
        wait_for up0 up1; sleep 1; {warning}; run_again 1; wait_for_job JobState=COMPLETED
        scontrol show job 1 >job; grep '^{{"' out; cat err >&2
    """
    rows = cluster.run(script, 600).ok().rows
    first, second = ([row["step"] for row in rows if row["is_requeued"] == flag] for flag in (False, True))
    assert len(second) == 5 and second[0] > 2 and "Restarts=1" in cluster.read("job")
    assert "--max-requeues" not in line or second[0] >= first[-1]  # Trainer may save in the middle of a step


@pytest.mark.parametrize("name", ["accelerate", "trainer", "lightning 1 1", "deepspeed"])
@pytest.mark.sample(1)
def test_the_trials_of_a_sweep_do_not_merge(cluster, name):
    """Each framework looks for a world of its own accord: in torch's variables, in MPI's and in Slurm's."""
    result = run(cluster, f"srun -N2 --ntasks-per-node=1 --mpi=pmi2 trampoline --independent -- python p.py {name}")
    assert result.column("size") == [1, 1] and len(set(map(str, result.column("weights")))) == 2
    assert "2 of 2 trials" in result.said


@pytest.mark.full
def test_jax_is_no_stall(cluster):
    cluster.write(
        "sums.py",
        """
        import os, time, jax
        from jax.experimental import multihost_utils
        address = "{MASTER_ADDR}:{MASTER_PORT}".format(**os.environ)
        jax.distributed.initialize(address, 2, int(os.environ["RANK"]))
        for _ in range(12):
            time.sleep(1)
            ranks = multihost_utils.process_allgather(jax.process_index())
        print(ranks.sum())
        """,
    )
    result = run(cluster, "srun -N2 -n2 trampoline --stall-timeout 4 --stall-warning 4 --grace 0 python sums.py")
    assert result.out.split()[-2:] == ["1", "1"] and not result.said
