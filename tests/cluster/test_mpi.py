"""MPI starts first, or not at all, and is held to the launcher's numbers."""

import pytest
from harness import ALL_REDUCE, LIBRARIES, SRUN_MPI, library

RUN = "trampoline -- python p.py"
TITLES = {"openmpi4": "Open MPI 4", "openmpi5": "Open MPI 5", "mpich": "MPICH 5"}
USES_MPI = """
from mpi4py import MPI
show(total=MPI.COMM_WORLD.allreduce(RANK + 1))
"""

pairs = pytest.mark.parametrize("name, plugin", [(n, p) for n in LIBRARIES for p in ("none", "pmi2", "pmix")])


@pairs
@pytest.mark.sample(2)
def test_torch_only_program(cluster, name, plugin):
    cluster.program(f"{ALL_REDUCE}assert ('mpi4py.MPI' in sys.modules) == {plugin == SRUN_MPI[name]}")
    result = cluster.run(f"srun -N2 -n2 --mpi={plugin} {RUN}", **library(name).env)
    assert result.quiet().column("total") == [3, 3]


@pairs
def test_mpi4py_program(cluster, name, plugin):
    cluster.program(USES_MPI)
    result = cluster.run(f"srun -N2 -n2 --mpi={plugin} {RUN}", **library(name).env)
    if plugin == SRUN_MPI[name]:
        assert result.quiet().column("total") == [3, 3]
    else:
        result.refused(TITLES[name], f"--mpi={SRUN_MPI[name]}", "--no-mpi-init")
        assert result.rows == []


def test_no_mpi_init_leaves_it_to_the_program(cluster):
    cluster.program(USES_MPI)
    command = "trampoline --no-dist-init --no-mpi-init -- python p.py"
    assert cluster.run(f"srun -N2 -n2 --mpi=pmi2 {command}").quiet().column("total") == [3, 3]
    assert cluster.run(f"srun -N2 -n2 {command}").quiet().column("total") == [1, 2]


@pytest.mark.parametrize("command", ["python p.py", "--nproc-per-node 1 p.py", "--watch sh -c 'python p.py'"])
def test_an_address_longer_than_slurms_pmi_line(cluster, command):
    """UCX puts every interface into a rank's address."""
    cluster.program(USES_MPI)
    result = cluster.run(f"""
        for nic in {{1..20}}; do for node in 1 2; do
          ip link add to-$node-$nic up master switch type veth peer name eth$nic netns n0$node
          ip -n n0$node link set eth$nic up
          ip -n n0$node address add 10.77.$nic.1$node/24 dev eth$nic
        done; done
        srun -N2 -n2 --mpi=pmi2 trampoline --no-dist-init {command}
    """)
    assert result.quiet().column("total") == [3, 3]


def test_mpi_starts_with_no_room_for_a_supervisor(cluster):
    cluster.use("at_the_process_limit")
    cluster.write("mpi.py", f"from kit import *{USES_MPI}")
    result = cluster.run("srun -N2 -n2 --mpi=pmi2 python p.py --no-dist-init python mpi.py").ok()
    assert result.column("total") == [3, 3] and "runs unwatched" in result.said


@pytest.mark.parametrize("name", LIBRARIES)
@pytest.mark.parametrize("flags", ["", "--no-watch"])
def test_required_mpi_that_cannot_start(cluster, name, flags):
    cluster.program("show()")
    result = cluster.run(f"srun -N2 -n2 trampoline {flags} --mpi-init -- python p.py", **library(name).env)
    assert result.refused(TITLES[name], f"--mpi={SRUN_MPI[name]}", "--no-mpi-init").rows == []


def test_a_misfit_is_not_swallowed(cluster):
    cluster.program("""
        try:
            from mpi4py import MPI
        except Exception:
            pass
        show()
    """)
    assert cluster.run("srun -N2 -n2 trampoline --no-dist-init python p.py").refused("MPI sees 1 rank").rows == []


@pytest.mark.parametrize("plugin, name", [("none", "mpich"), ("pmi2", "mpich"), ("pmix", "openmpi5")])
@pytest.mark.sample(1)
def test_two_wrapper_calls_in_one_task(cluster, plugin, name):
    cluster.program(ALL_REDUCE)
    result = cluster.run(f"srun -N2 -n2 --mpi={plugin} bash -c '{RUN} && {RUN}'", **library(name).env)
    if plugin == "pmix" and result.status:
        assert result.refused("--no-mpi-init").column("total") == [3] * 2
    else:
        assert result.quiet().column("total") == [3] * 4


@pytest.mark.parametrize("name", LIBRARIES)
@pytest.mark.parametrize("leave", ["os._exit(0)", "os.execvp('true', ['true'])"])
@pytest.mark.sample(3)
def test_a_rank_leaves_abruptly_while_rank_0_saves(cluster, name, leave):
    cluster.program(f"""
        if RANK:
            {leave}
        time.sleep(3)
        mark("saved")
    """)
    mpi = library(name)
    cluster.run(f"{mpi.over_rsh} trampoline --no-dist-init --grace 0 -- python p.py", **mpi.env).quiet()
    assert cluster.read("saved")
