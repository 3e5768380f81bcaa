"""Intel MPI and MVAPICH, under their own mpiexec and under the supervisor's PMI."""

import pytest
from harness import ALL_REDUCE, check_conformance, check_summary, check_two_launches, failing, platform

RSH = "$CLUSTER_DIR/bin/node-rsh"
STARTS = {
    "intel": f"-bootstrap rsh -bootstrap-exec {RSH} -hosts n01,n02 -ppn 2 -n 3",
    "mvapich": f"-launcher rsh -launcher-exec {RSH} -hosts n01:2,n02:1 -n 3",
}


@pytest.fixture(params=STARTS)
def mpi(request):
    """The line that starts three ranks, and its variables."""
    prefix = platform(request.param)
    env = {"MPI4PY_LIBMPI": f"{prefix}/lib/libmpi.so.12", "LD_LIBRARY_PATH": f"{prefix}/lib"}
    if request.param == "intel":
        env |= {"I_MPI_ROOT": str(prefix), "FI_PROVIDER_PATH": f"{prefix}/lib/libfabric"}
    return f"{prefix}/bin/mpiexec.hydra {STARTS[request.param]}", env


@pytest.mark.sample(1)
def test_the_mpi_backend(cluster, mpi):
    start, env = mpi
    check_conformance(
        lambda command: cluster.run(f"{start} trampoline --backend mpi {command}", 240, **env), "mpi", "cpu"
    )


@pytest.mark.full
def test_two_launches_at_once(cluster, mpi):
    check_two_launches(cluster, mpi[0], **mpi[1])


def test_a_failure(cluster, mpi):
    cluster.program(failing(2, "sys.exit(3)"))
    result = cluster.run(f"{mpi[0]} trampoline --no-dist-init --grace 0 python p.py", **mpi[1])
    check_summary(cluster, result, 2, 3, "status 3")


@pytest.mark.sample(1)
def test_without_its_mpiexec(cluster, mpi):
    cluster.program(ALL_REDUCE)
    result = cluster.run("srun -N2 -n2 trampoline --nproc-per-node 2 --backend mpi p.py", 240, **mpi[1])
    assert result.quiet().column("total") == [10] * 4
