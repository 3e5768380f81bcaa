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


def test_mpi_is_up_before_torch_is_loaded(job):
    job.program("""
        loaded = list(sys.modules)
        import torch.distributed as dist
        first = loaded.index("mpi4py.MPI") < min(loaded.index(name) for name in loaded if name.startswith("torch"))
        show(first=first, mpi=sys.modules["mpi4py.MPI"].Is_initialized(), group=dist.is_initialized())
    """)
    result = job.run(f"mpiexec -n 2 {RUN}").quiet()
    assert result.rows == [{"rank": rank, "first": True, "mpi": True, "group": True} for rank in (0, 1)]


def test_a_clean_end_tears_down_the_group_then_mpi(job):
    job.program("""
        import torch.distributed as dist
        from mpi4py import MPI
        destroy = dist.destroy_process_group
        dist.destroy_process_group = lambda: (destroy(), show(group=dist.is_initialized(), mpi=not MPI.Is_finalized()))
    """)
    # Open MPI fails a job that skips MPI_Finalize.
    mpi = library("openmpi5")
    result = job.run(f"{mpi.mpirun} -n 2 {RUN}", **mpi.env).quiet()
    assert result.rows == [{"rank": rank, "group": False, "mpi": True} for rank in (0, 1)]


def test_both_off_touches_neither(job):
    job.program("show(loaded=[name for name in sys.modules if name.startswith(('torch', 'mpi4py', 'click'))])")
    result = job.run("mpiexec -n 2 trampoline --no-dist-init --no-mpi-init -- python p.py")
    assert result.quiet().column("loaded") == [[], []]


def test_no_mpi_init_leaves_it_to_the_program(cluster):
    cluster.program(USES_MPI)
    command = "trampoline --no-dist-init --no-mpi-init -- python p.py"
    assert cluster.run(f"srun -N2 -n2 --mpi=pmi2 {command}").quiet().column("total") == [3, 3]
    assert cluster.run(f"srun -N2 -n2 {command}").quiet().column("total") == [1, 2]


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


def test_another_librarys_mpirun(job):
    mpi = library("openmpi5")
    job.program(USES_MPI)
    job.run("mpiexec -n 2 trampoline --no-dist-init python p.py", **mpi.env).refused("Open MPI 5", "mpirun")


def test_an_mpi_library_that_does_not_load(job):
    job.program(ALL_REDUCE)
    assert job.run(f"mpiexec -n 2 {RUN}", MPI4PY_LIBMPI="/nowhere.so").quiet().column("total") == [3, 3]


@pytest.mark.parametrize("name", ["openmpi5", "mpich"])
def test_workers_and_subprocesses_do_not_join(job, name):
    job.program("""
        import subprocess, torch, torch.distributed as dist
        from mpi4py import MPI

        class State(torch.utils.data.Dataset):
            def __len__(self): return 1
            def __getitem__(self, _): return MPI.Is_initialized(), dist.is_initialized()

        if __name__ == "__main__":
            (worker,) = torch.utils.data.DataLoader(State(), None, num_workers=1, multiprocessing_context="spawn")
            code = "from mpi4py import MPI; print(MPI.Is_initialized())"
            child = subprocess.check_output([sys.executable, "-c", code])
            show(worker=worker, child=child.decode(), total=MPI.COMM_WORLD.allreduce(1))
    """)
    mpi = library(name)
    result = job.run(f"{mpi.mpirun} -n 2 {RUN}", **mpi.env).quiet()
    assert result.rows == [{"rank": rank, "worker": [False, False], "child": "False\n", "total": 2} for rank in (0, 1)]


@pytest.mark.parametrize("call", ["Init()", "Init_thread(MPI.THREAD_FUNNELED)"])
def test_the_program_calls_init_and_finalize(job, call):
    job.program(f"""
        import mpi4py
        mpi4py.rc.initialize = False
        from mpi4py import MPI
        MPI.{call}
        show(total=MPI.COMM_WORLD.allreduce(1))
        MPI.Finalize()
    """)
    assert job.run("mpiexec -n 2 trampoline --no-dist-init python p.py").quiet().column("total") == [2, 2]


@pytest.mark.parametrize("plugin, name", [("none", "mpich"), ("pmi2", "mpich"), ("pmix", "openmpi5")])
def test_two_wrapper_calls_in_one_task(cluster, plugin, name):
    cluster.program(ALL_REDUCE)
    result = cluster.run(f"srun -N2 -n2 --mpi={plugin} bash -c '{RUN} && {RUN}'", **library(name).env)
    if plugin == "pmix" and result.status:
        assert result.refused("--no-mpi-init").column("total") == [3] * 2
    else:
        assert result.quiet().column("total") == [3] * 4


@pytest.mark.parametrize("name", LIBRARIES)
@pytest.mark.parametrize("leave", ["os._exit(0)", "os.execvp('true', ['true'])"])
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
