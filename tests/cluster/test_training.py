"""The example trains to the same weights under every launcher, and from every kind of installation."""

import shutil
import subprocess
import sys

import pytest
from harness import BIN, LIBRARIES, ROOT, SRUN_MPI, TRAIN, library

TRAINING = f"trampoline -- {BIN}/python {TRAIN} --save weights.pt"


def test_srun(cluster, check_weights):
    check_weights(cluster, cluster.run(f"srun -N2 -n3 {TRAINING}").quiet().out, 3)


@pytest.mark.parametrize("name", LIBRARIES)
@pytest.mark.sample(1)
def test_mpirun_in_sbatch(cluster, check_weights, name):
    mpi = library(name)
    cluster.run(f"sbatch -W -N2 -n3 -o out -e err --wrap '{mpi.mpirun} -n 3 {TRAINING}'", **mpi.env).ok()
    assert cluster.read("err") == ""
    check_weights(cluster, cluster.read("out"), 3)


@pytest.mark.parametrize("name", LIBRARIES)
@pytest.mark.full
def test_mpirun_outside_slurm(cluster, check_weights, name):
    mpi = library(name)
    check_weights(cluster, cluster.run(f"{mpi.over_rsh} {TRAINING}", **mpi.env).quiet().out, 3)


@pytest.mark.parametrize(
    "name, flags",
    [
        ("mpich", "--backend mpi"),
        ("openmpi5", "--backend mpi"),
        ("ucc", "--backend ucc"),
        ("mpich", "--round-robin 3"),
    ],
)
@pytest.mark.full
def test_other_backends(cluster, check_weights, name, flags):
    command = f"srun -N2 -n3 --mpi={SRUN_MPI[name]} {TRAINING.replace(' -- ', f' {flags} -- ')}"
    check_weights(cluster, cluster.run(command, **library(name).env).quiet().out, 3)


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.full
def test_installed_elsewhere(job, cluster, check_weights, source):
    """The wrapper's environment has no torch, and has PyPI's own `trampoline`, installed last."""
    leave_out = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    shutil.copytree(ROOT, job.directory / "source", ignore=leave_out)
    prepare, target = {
        "wheel": ([f"{sys.executable} -m build --wheel --outdir ../dist"], "dist/*.whl"),
        "git": (
            ["git init -q", "git add .", "git -c user.name=test -c user.email=test@example.invalid commit -qm test"],
            "git+file://$PWD/source",
        ),
    }[source]
    install = f"""
        (cd source && {" && ".join(prepare)}) && rm -rf source/build
        {sys.executable} -m venv own && own/bin/pip install -q {target} && own/bin/pip install -q trampoline
        own/bin/pip install -q --target elsewhere trampoline && rm -rf source
    """
    subprocess.run(["bash", "-ec", install], cwd=job.directory, check=True, timeout=600)

    for rest, ranks in (("-- python", 2), ("--nproc-per-node 2", 4)):
        command = f"srun -N2 -n2 own/bin/trampoline {rest} {TRAIN} --save weights.pt"
        check_weights(cluster, cluster.run(command).quiet().out, ranks)
    assert "ok: all_reduce" in cluster.run("srun -N2 -n2 own/bin/trampoline check").ok().out
    borrowed = str(next(BIN.parent.glob("lib/*/site-packages")))  # as a module file offers torch
    assert job.run("own/bin/trampoline --dry-run -m a", PYTHONPATH=borrowed).column("interpreter") == [f"{BIN}/python3"]
    theirs = "own/bin/python -c 'import trampoline; print(trampoline.trampoline.__name__)'"
    assert job.run(f"own/bin/python -m trampoline --no-dist-init -- {theirs}").quiet().out == "trampoline\n"
    hidden = job.run(f"own/bin/trampoline --no-dist-init -- {theirs}", PYTHONPATH="elsewhere")
    assert hidden.quiet().out == "trampoline\n"
    assert job.run("mpiexec -n 2 own/bin/trampoline -- own/bin/python -c 'print(1)'").quiet().out == "1\n1\n"
    job.run("own/bin/trampoline --dist-init -- own/bin/python -c pass").refused("needs torch")
    job.run("own/bin/trampoline --backend gloo -- own/bin/python -c pass").refused("needs torch")
    job.run("own/bin/trampoline --mpi-init -- own/bin/python -c pass").refused("install mpi4py")
