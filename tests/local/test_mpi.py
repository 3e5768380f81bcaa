"""MPI starts first, or not at all, and is held to the launcher's numbers."""

import pytest
from harness import ALL_REDUCE, BIN, library

RUN = "trampoline -- python p.py"
USES_MPI = """
from mpi4py import MPI
show(total=MPI.COMM_WORLD.allreduce(RANK + 1))
"""


def test_mpi_is_up_before_torch_is_loaded(job):
    job.program("""
        mpi = sys.modules["mpi4py.MPI"].Is_initialized()
        first = "torch" not in sys.modules
        import torch.distributed as dist
        show(first=first, mpi=mpi, group=dist.is_initialized())
    """)
    result = job.run(f"mpiexec -n 2 {RUN}").quiet()
    assert result.rows == [{"rank": rank, "first": True, "mpi": True, "group": True} for rank in (0, 1)]


def test_a_clean_end_tears_down_the_group_then_mpi(job):
    job.program("""
        import torch.distributed as dist
        from mpi4py import MPI
        dist.barrier()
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


def test_another_librarys_mpirun(job):
    mpi = library("openmpi5")
    job.program(USES_MPI)
    job.run("mpiexec -n 2 trampoline --no-dist-init python p.py", **mpi.env).refused("Open MPI 5", "mpirun")


def test_an_mpi_library_that_does_not_load(job):
    job.program(ALL_REDUCE)
    assert job.run(f"mpiexec -n 2 {RUN}", MPI4PY_LIBMPI="/nowhere.so").quiet().column("total") == [3, 3]


@pytest.mark.parametrize("name", ["openmpi5", "mpich"])
@pytest.mark.sample(1)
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


@pytest.mark.parametrize("flag", ["-I", "-E"])
def test_a_misfit_where_python_ignores_variables(job, flag):
    result = job.run(
        f"{library('openmpi4').mpirun} -n 2 {BIN}/trampoline {BIN}/python {flag} -c 'from mpi4py import MPI'"
    )
    assert result.status and "--no-mpi-init" in result.said


@pytest.mark.parametrize("start", ["mpiexec -n 2 trampoline --grace 0", "trampoline --nproc-per-node 2"])
def test_mpi4py_after_a_re_exec(job, start):
    job.program("""
        if not sys.argv[1:]:
            os.execv(sys.executable, [sys.executable, "p.py", "again"])
        from mpi4py import MPI
        show(size=MPI.COMM_WORLD.size)
    """)
    result = job.run(f"{start} --no-dist-init python p.py")
    if "mpiexec" in start:
        assert result.status and "--no-mpi-init" in result.said
    else:
        assert result.quiet().column("size") == [2, 2]


def test_a_preloaded_library_sees_mpi_finalize(job):
    job.write(
        "tool.c",
        r"""
        #include <unistd.h>
        int PMPI_Finalize();
        int MPI_Finalize() { write(1, "seen\n", 5); return PMPI_Finalize(); }
        """,
    )
    job.run(f"cc -shared -fPIC -o tool.so tool.c {BIN.parent}/lib/libmpi.so.12 -Wl,-rpath,{BIN.parent}/lib").ok()
    result = job.run("mpiexec -n 2 trampoline --no-dist-init env LD_PRELOAD=./tool.so python -c pass")
    assert result.quiet().out == "seen\n" * 2


def test_mpi4pys_own_thread_setting(job):
    job.program("from mpi4py import MPI; show(single=MPI.Query_thread() == MPI.THREAD_SINGLE)")
    result = job.run("mpiexec -n 2 trampoline --no-dist-init python p.py", MPI4PY_RC_THREADS="0")
    assert result.quiet().column("single") == [True, True]
