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
