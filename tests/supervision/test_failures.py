"""One rank fails: the job ends, with that rank's name and status, and nothing is lost.

The harness also checks that no process or file of the wrapper's is left.
"""

import pytest
from harness import FAULTS, LIBRARIES, ROOT, SRUN_MPI, check_summary, failing, library

WAITS = {
    "asleep": ("", "time.sleep(600)"),
    "collective": ("import torch.distributed as dist", "dist.barrier()"),
    "mpi": ("from mpi4py import MPI", "MPI.COMM_WORLD.Barrier()"),
}


@pytest.mark.parametrize(
    "kind, others, culprit",
    [
        (kind, others, 2 * ((row + column) % 2))
        for row, kind in enumerate(FAULTS)
        for column, others in enumerate(WAITS)
    ],
)
@pytest.mark.sample(1)
def test_a_fault_ends_the_job(site, kind, others, culprit):
    fault, status, detail = FAULTS[kind]
    imports, wait = WAITS[others]
    site.program(failing(culprit, fault, wait, imports))
    result = site.run(f"{site.launch} {site.pmi * (others == 'mpi')} trampoline --grace 0.5 -- python p.py")
    # Hydra gives a signal's number where a shell would add 128.
    check_summary(site, result, culprit, status if site.nodes else status % 128, detail)
    assert result.out.count("unflushed") == 3


@pytest.mark.parametrize("name", LIBRARIES)
@pytest.mark.parametrize("kind", FAULTS)
@pytest.mark.sample(2)
def test_a_fault_under_mpirun(cluster, name, kind):
    fault, status, detail = FAULTS[kind]
    cluster.program(failing(2, fault, "MPI.COMM_WORLD.Barrier()", "from mpi4py import MPI"))
    mpi = library(name)
    result = cluster.run(f"{mpi.over_rsh} trampoline --grace 1 -- python p.py", **mpi.env)
    check_summary(cluster, result, 2, result.status or "not 0", detail)


@pytest.mark.parametrize("kind, culprit", [("segfault", 0), ("kill", 2)])
def test_a_crash_under_slurms_pmix(slurm, kind, culprit):
    """Slurm or Open MPI may end the step, and then choose its status."""
    fault, _, detail = FAULTS[kind]
    slurm.program(failing(culprit, fault, "MPI.COMM_WORLD.Barrier()", "from mpi4py import MPI"))
    command = f"{slurm.launch} --mpi=pmix trampoline --grace 1 python p.py"
    result = slurm.run(command, **library("openmpi5").env)
    check_summary(slurm, result, culprit, result.status or "not 0", detail)


@pytest.mark.parametrize("name, more", [("mpich", ""), ("openmpi5", ""), ("mpich", "--kill-on-bad-exit")])
@pytest.mark.sample(1)
def test_a_save_after_a_broken_collective(slurm, name, more):
    slurm.use("save_after_broken_collective")
    result = slurm.run(f"{slurm.launch} {more} --mpi={SRUN_MPI[name]} trampoline python p.py", **library(name).env)
    check_summary(slurm, result, 1, 3, "status 3")
    assert slurm.read("saved0") and slurm.read("saved2")


@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.sample(1)
def test_kill_on_bad_exit_takes_no_output_from_a_slow_reader(slurm, culprit):
    slurm.program(f"""
        if RANK == {culprit}:
            os.write(1, (b"x" * 999 + b"\\n") * 30_000); mark("written"); sys.exit(3)
        time.sleep(600)
    """)
    launch = f"{slurm.launch} -K trampoline --grace 0 --tee 1 python p.py"
    result = slurm.run(f"set -o pipefail; {launch} | (wait_for written; sleep 4; grep -c x)")
    assert (result.status, result.out) == (3, "30000\n"), result.err


def test_the_grace_holds_under_mpiexec(job):
    job.use("save_after_broken_collective")
    check_summary(job, job.run(f"{job.launch} trampoline python p.py"), 1, 3, "status 3")
    assert job.read("saved0") and job.read("saved2")


def test_a_rank_that_closes_its_group_long_before_it_fails(site):
    site.use("close_group_then_fail")
    check_summary(site, site.run(f"{site.launch} trampoline python p.py"), 2, 1, "the real cause")


def test_sigterm_comes_once_and_leaves_time(site):
    site.use("save_on_signal")
    result = site.run(f"{site.launch} trampoline --grace 0.5 python p.py TERM 143 --fail 1")
    check_summary(site, result, 1, 1, "ZeroDivisionError")
    assert result.column("event") == ["signal", "saved"] * 2


@pytest.mark.parametrize("wait", ["time.sleep(600)", "import ctypes; ctypes.PyDLL(None).sleep(600)"])
def test_a_rank_that_ignores_sigterm_is_killed(site, wait):
    site.program(failing(1, "sys.exit(3)", wait, "signal.signal(signal.SIGTERM, signal.SIG_IGN)"))
    result = site.run(f"{site.launch} trampoline --grace 0 --kill-after 1 python p.py")
    check_summary(site, result, 1, 3, "status 3")
    assert result.out.count("unflushed") == 3


def test_a_wrapper_that_is_pid_1_ends_a_rank_that_holds_the_gil(cluster):
    cluster.program(
        failing(1, "sys.exit(3)", "import ctypes; ctypes.PyDLL(None).sleep(600)", "signal.signal(15, print)")
    )
    result = cluster.run(
        f"{cluster.launch} unshare --fork --pid --mount-proc trampoline --grace 0 --kill-after 1 python p.py"
    )
    check_summary(cluster, result, 1, 3, "status 3")


def test_the_failed_rank_finishes_its_own_shutdown(site):
    saver = "import threading; threading.Thread(target=lambda: (time.sleep(3), mark('saved'))).start(); 1 / 0"
    site.program(failing(2, saver))
    check_summary(site, site.run(f"{site.launch} trampoline --grace 0 python p.py"), 2, 1, "ZeroDivisionError")
    assert site.read("saved")


@pytest.mark.parametrize("name", ["mpich", "openmpi5"])
@pytest.mark.sample(1)
def test_a_failure_while_the_others_wait_in_mpi_finalize(slurm, name):
    slurm.program("meet()\nif RANK == 2:\n    time.sleep(3)\n    sys.exit(3)")
    command = f"{slurm.launch} --mpi={SRUN_MPI[name]} trampoline --grace 0.5 python p.py"
    check_summary(slurm, slurm.run(command, **library(name).env), 2, 3, "status 3")


@pytest.mark.parametrize(
    "way, status, detail",
    [
        ("out_of_descriptors", 1, "OSError"),
        ("out_of_memory", 1, ""),  # there may be no memory left for the traceback
        ("failed_exec", 1, "status 1"),
        ("abort_in_shutdown", 134, "SIGABRT"),
        ("watchdog", 7, "status 7"),
        ("term_to_own_group", 1, "status 1"),
        ("term_to_children", 1, "status 1"),
        ("closed_descriptors", 5, "status 5"),
    ],
)
@pytest.mark.sample(2)
def test_an_odd_way_to_fail(site, way, status, detail):
    site.use("odd_failures")
    command = f"{site.launch} {site.pmi} trampoline --grace 0 --report run.json python p.py {way}"
    check_summary(site, site.run(command), 2, status if site.nodes else status % 128, detail)
    assert (site.report()["outcome"], site.report()["ranks"][2]["status"]) == ("failed", status)


@pytest.mark.parametrize("status", [0, 3])
def test_a_slow_shutdown_without_a_free_descriptor(cluster, status):
    """Python ends a thread that wakes then with pthread_exit, which aborts if it cannot open libgcc."""
    cluster.program(f"""
        import contextlib, os, resource, sys, time
        class Slow:
            def __del__(self, sleep=time.sleep):
                sleep(2)
        slow = Slow()
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with contextlib.suppress(OSError):
            while True:
                os.dup(0)
        sys.exit({status})
    """)
    result = cluster.run("ulimit -c 0; srun -N2 -n2 trampoline python p.py")
    assert result.status == status and "Abort" not in result.err, result.err


def test_a_failure_after_the_coordinators_rank_has_ended(slurm):
    slurm.program("meet(); time.sleep([0, 600, 3][RANK]); sys.exit(3 * (RANK == 2))")
    result = slurm.run("srun -N3 -n3 trampoline --grace 0 --report run.json python p.py")
    assert result.status == 3 and "rank 2 on n03 failed first" in result.said
    assert slurm.report()["outcome"] == "failed"


@pytest.mark.parametrize("culprit, others", [(0, "collective"), (2, "asleep")])
@pytest.mark.sample(1)
def test_a_killed_supervisor_takes_its_rank_along(slurm, culprit, others):
    imports, wait = WAITS[others]
    slurm.program(failing(culprit, "os.kill(os.getppid(), 9); time.sleep(600)", wait, imports))
    result = slurm.run(f"{slurm.launch} trampoline --grace 0 python p.py")
    check_summary(slurm, result, culprit, 137, "SIGKILL")
    assert "a likely cause is a lack of memory" in result.said  # as where memory.oom.group kills the whole task


ABORTS = failing(2, "MPI.COMM_WORLD.Abort(5); mark('returned')", "MPI.COMM_WORLD.Barrier()", "from mpi4py import MPI")


@pytest.mark.parametrize("start", ["-N1 -n1 trampoline --nproc-per-node 3", "-N2 -n3 --mpi=pmi2 trampoline"])
def test_mpi_abort(slurm, start):
    slurm.program(ABORTS)
    result = slurm.run(f"srun {start} --grace 1 python p.py")
    assert result.status == 5 and result.said.count("failed first") == 1, result.err
    assert "rank 2 on" in result.said and "MPI_Abort" in result.said and not (slurm.directory / "returned").exists()


def test_the_sigterm_that_follows_an_abort_is_not_the_schedulers(cgroups):
    """Slurm 26.05 answers PMIx's abort with SIGTERM for the step. Here the script does that."""
    cgroups.program("""
        import ctypes
        signal.signal(signal.SIGTERM, lambda *_: RANK == 2 and ctypes.CDLL(None)._exit(5) or sys.exit(143))
        meet(); time.sleep(600)
    """)
    start = f"{cgroups.launch} --mpi=pmi2 trampoline --signal-window 5 --report run.json python p.py"
    result = cgroups.run(f"{start} & wait_for up0 up1 up2; {cgroups.signal('TERM')}; wait $!")
    check_summary(cgroups, result, 2, 5, "status 5")
    assert cgroups.report()["outcome"] == "failed"


def test_a_forked_child_does_not_hide_a_death(site):
    site.program(failing(2, "os.kill(os.getpid(), 9) if os.fork() else time.sleep(600)"))
    check_summary(
        site, site.run(f"{site.launch} trampoline --grace 0 python p.py"), 2, 137 if site.nodes else 9, "SIGKILL"
    )


def test_a_rank_outgrows_its_memory(cgroups):
    cgroups.program("meet(); hoard = []\nwhile RANK == 0:\n    hoard.append(b'x' * 50_000_000)\ntime.sleep(600)")
    result = cgroups.run("srun -N3 -n3 --mem=700 trampoline --grace 0 --report run.json python p.py")
    assert result.status and result.said.count("failed first") == 1 and "rank 0 on n01" in result.said
    assert cgroups.report()["outcome"] == "failed"


def test_a_typed_watch_covers_a_shell_script(site):
    site.write("run.sh", "[ $RANK != 1 ] || exit 3\nsleep 600\ntrue")
    check_summary(site, site.run(f"{site.launch} trampoline --watch --grace 0 sh run.sh"), 1, 3, "status 3")


def test_a_crash_under_python_3_14(job):
    python = ROOT / ".envs" / "python314" / "bin" / "python"
    if not python.exists():
        pytest.skip(f"Python 3.14 is not installed in {python.parent.parent}")
    job.program(failing(1, FAULTS["segfault"][0]))
    check_summary(job, job.run(f"{job.launch} trampoline --grace 0 {python} p.py"), 1, 11, "in fault")


def test_a_script_that_one_node_lacks(cluster):
    cluster.write("here0.py", "")
    result = cluster.run("srun -N2 -n2 sh -c 'exec trampoline python here$SLURM_PROCID.py'")
    assert result.status == 2 and "rank 1 on n02 failed first" in result.said


def test_no_watch(slurm):
    slurm.program("""
        meet()
        show(children=open(f"/proc/self/task/{os.getpid()}/children").read())
        sys.exit(3) if RANK == 1 else time.sleep(2)
        mark(f"saved{RANK}")
    """)
    result = slurm.run(f"{slurm.launch} trampoline --no-watch python p.py")
    assert result.status == 3 and not result.said and result.column("children") == [""] * 3
    assert slurm.read("saved0") and slurm.read("saved2")
