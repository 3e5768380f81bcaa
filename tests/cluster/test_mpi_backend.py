"""The mpi backend, and the groups built on it, against gloo. LONG=20000 sets the differential test's calls."""

import os

import pytest
from harness import SRUN_MPI, library

GROUPS = [
    ("mpich", "--backend mpi"),
    ("openmpi5", "--backend mpi"),
    ("ucc", "--backend ucc"),
    ("mpich", "--backend mpi --round-robin 2"),
    ("mpich", "--backend cpu:mpi,cuda:gloo"),
]


def srun(cluster, name, ranks, rest, timeout=400):
    return cluster.run(f"srun -N2 -n{ranks} --mpi={SRUN_MPI[name]} trampoline {rest}", timeout, **library(name).env)


@pytest.mark.parametrize("name, flags", GROUPS)
@pytest.mark.sample(1)
def test_random_calls(cluster, name, flags):
    cluster.use("differential")
    calls = int(os.environ.get("LONG", 240))
    assert (
        srun(cluster, name, 3, f"{flags} python p.py 0 {calls}", 400 + calls / 5).quiet().rows[0]["compared"] == calls
    )


@pytest.mark.parametrize("name, flags", GROUPS[:4])
@pytest.mark.sample(1)
def test_odd_calls(cluster, name, flags):
    cluster.use("odd_calls")
    ways = "threads conjugates short_forms wrong_calls progress_in_the_background waiting_takes_no_core timeouts"
    assert srun(cluster, name, 2, f"{flags} python p.py {ways}").quiet().column("right") == [True, True]


@pytest.mark.full
def test_memory_stays_flat(job):
    job.use("odd_calls")
    assert (
        job.run("mpiexec -n 2 trampoline --backend mpi python p.py memory", 900).quiet().column("right") == [True] * 2
    )


@pytest.mark.full
def test_torchs_features_give_gloos_numbers(cluster):
    def numbers(backend):
        paths = sorted(cluster.directory.glob(f"{backend}-*.txt"))
        found = {path.name.partition("-")[2]: list(map(float, path.read_text().split())) for path in paths}
        for path in paths:
            path.unlink()
        return found

    cluster.use("torch_features")
    srun(cluster, "mpich", 2, "python p.py").ok()
    expected = numbers("gloo")
    assert len(expected) == 16 and expected["profiler-0.txt"] == [2]
    for name, flags in (GROUPS[0], GROUPS[2], GROUPS[4], ("mpich", "--backend gloo --round-robin 2")):
        srun(cluster, name, 2, f"{flags} python p.py").ok()
        assert numbers(flags.split()[1]) == {key: pytest.approx(one, abs=2e-3) for key, one in expected.items()}, flags
