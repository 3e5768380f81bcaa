"""One rank fails: the job ends, with that rank's name and status, and nothing is lost.

The `cluster` fixture also checks that no process or file of the wrapper's is left.
"""

import pytest
from harness import BARE, LIBRARIES, SRUN_MPI, library

SRUN = "srun -N2 -n3"
HOSTS = ["n01", "n01", "n02"]
FAULTS = {
    "exception": ("raise ValueError('bad batch')", 1, "ValueError: bad batch"),
    "exit": ("sys.exit(3)", 3, "exited with status 3"),
    "segfault": ("import ctypes; ctypes.string_at(0)", 139, "in fault"),
    "kill": ("os.kill(os.getpid(), 9)", 137, "SIGKILL"),
}
WAITS = {
    "asleep": ("", "time.sleep(600)", f"{SRUN} {BARE}"),
    "collective": ("import torch.distributed as dist", "dist.barrier()", f"{SRUN} trampoline"),
    "mpi": ("from mpi4py import MPI", "MPI.COMM_WORLD.Barrier()", f"{SRUN} --mpi=pmi2 trampoline --no-dist-init"),
}


def failing(culprit, fault, wait="time.sleep(600)", imports=""):
    return f"""
        {imports}
        def fault():
            {fault}
        print("unflushed", RANK)
        meet()
        if RANK == {culprit}:
            time.sleep(0.2)
            fault()
        {wait}
    """


def check_summary(result, culprit, status, detail):
    assert result.said.count("failed first") == 1, result.err
    assert f"rank {culprit} on {HOSTS[culprit]} failed first" in result.said
    assert detail in result.said and "by peer" not in result.said
    assert result.status == status


@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize("others", WAITS)
@pytest.mark.parametrize("kind", FAULTS)
def test_a_fault_ends_the_step(cluster, kind, others, culprit):
    fault, status, detail = FAULTS[kind]
    imports, wait, start = WAITS[others]
    cluster.program(failing(culprit, fault, wait, imports))
    result = cluster.run(f"{start} --grace 0.5 -- python p.py")
    check_summary(result, culprit, status, detail)
    assert all(f"unflushed {rank}" in result.out for rank in range(3) if rank != culprit)


@pytest.mark.parametrize("name", LIBRARIES)
@pytest.mark.parametrize("kind", FAULTS)
def test_a_fault_under_mpirun(cluster, name, kind):
    fault, _, detail = FAULTS[kind]
    cluster.program(failing(2, fault, "MPI.COMM_WORLD.Barrier()", "from mpi4py import MPI"))
    mpi = library(name)
    result = cluster.run(f"{mpi.over_rsh} trampoline --no-dist-init --grace 1 -- python p.py", **mpi.env)
    check_summary(result, 2, result.status or "not 0", detail)


@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize("kind", ["segfault", "kill"])
def test_a_crash_under_slurms_pmix(cluster, kind, culprit):
    """Slurm or Open MPI may end the step, and then choose its status."""
    fault, _, detail = FAULTS[kind]
    cluster.program(failing(culprit, fault, "MPI.COMM_WORLD.Barrier()", "from mpi4py import MPI"))
    result = cluster.run(
        f"{SRUN} --mpi=pmix trampoline --no-dist-init --grace 1 python p.py", **library("openmpi5").env
    )
    check_summary(result, culprit, result.status or "not 0", detail)


@pytest.mark.parametrize("name", ["mpich", "openmpi5"])
def test_a_save_after_a_broken_collective(cluster, name):
    cluster.program("""
        import torch.distributed as dist
        if RANK == 1:
            sys.exit(3)
        try:
            dist.barrier()
        except RuntimeError:
            time.sleep(4)
            mark(f"saved{RANK}")
            raise
    """)
    result = cluster.run(f"{SRUN} --mpi={SRUN_MPI[name]} trampoline python p.py", **library(name).env)
    check_summary(result, 1, 3, "status 3")
    assert cluster.read("saved0") and cluster.read("saved2")


def test_a_rank_that_closes_its_group_long_before_it_fails(cluster):
    cluster.program("""
        import torch.distributed as dist
        meet()
        try:
            assert RANK != 2, "the real cause"
            dist.barrier()
        finally:
            dist.destroy_process_group()
            time.sleep(4 * (RANK == 2))
    """)
    result = cluster.run(f"{SRUN} trampoline python p.py")
    assert result.said.count("failed first") == 1, result.err
    check_summary(result, 2, 1, "the real cause")


def test_sigterm_comes_once_and_leaves_time(cluster):
    cluster.program("""
        def save(*_):
            show(event="term")
            time.sleep(3)
            show(event="saved")
            sys.exit(143)
        signal.signal(signal.SIGTERM, save)
        meet()
        1 / (RANK - 1)
        time.sleep(600)
    """)
    result = cluster.run(f"{SRUN} {BARE} --grace 0.5 python p.py")
    check_summary(result, 1, 1, "ZeroDivisionError")
    assert result.column("event") == ["term", "saved"] * 2


@pytest.mark.parametrize("wait", ["time.sleep(600)", "import ctypes; ctypes.PyDLL(None).sleep(600)"])
def test_a_rank_that_ignores_sigterm_is_killed(cluster, wait):
    cluster.program(failing(1, "sys.exit(3)", wait, "signal.signal(signal.SIGTERM, signal.SIG_IGN)"))
    result = cluster.run(f"{SRUN} {BARE} --grace 0 --kill-after 1 python p.py")
    check_summary(result, 1, 137 if "ctypes" in wait else 3, "status 3")


def test_the_failed_rank_finishes_its_own_shutdown(cluster):
    saver = "import threading; threading.Thread(target=lambda: (time.sleep(3), mark('saved'))).start(); 1 / 0"
    cluster.program(failing(2, saver))
    check_summary(cluster.run(f"{SRUN} {BARE} --grace 0 python p.py"), 2, 1, "ZeroDivisionError")
    assert cluster.read("saved")


@pytest.mark.parametrize("name", ["mpich", "openmpi5"])
def test_a_failure_while_the_others_wait_in_mpi_finalize(cluster, name):
    cluster.program("meet()\nif RANK == 2:\n    time.sleep(3)\n    sys.exit(3)")
    command = f"{SRUN} --mpi={SRUN_MPI[name]} trampoline --no-dist-init --grace 0.5 python p.py"
    check_summary(cluster.run(command, **library(name).env), 2, 3, "status 3")


def test_the_watch_moves_when_the_hubs_node_is_done(cluster):
    """Each rank is alone on its node, and the watch must outlive two of them. No helper may stay behind there."""
    cluster.program("""
        meet()
        time.sleep([0, 600, 6, 3][RANK])
        if RANK == 2:
            show(**{name: int(os.popen(f"pgrep -cr S,R trampoline-{name}").read()) for name in ("hub", "eye")})
            sys.exit(3)
    """)
    result = cluster.run(f"srun -N4 -n4 {BARE} --grace 0 --report report.json python p.py", nodes=4)
    assert result.status == 3 and "rank 2 on n03 failed first" in result.said
    assert result.rows == [{"rank": 2, "hub": 1, "eye": 2}]
    assert '"outcome": "failed"' in cluster.read("report.json")


@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize("others", WAITS)
def test_a_rank_killed_together_with_its_helpers(cluster, others, culprit):
    """As when Slurm clears a node whose last task has died."""
    helpers = "open(f'/proc/self/task/{os.getpid()}/children').read().split()"
    imports, wait, start = WAITS[others]
    cluster.program(failing(culprit, f"[os.kill(int(pid), 9) for pid in [*{helpers}, os.getpid()]]", wait, imports))
    result = cluster.run(f"{start} --grace 0 python p.py")
    check_summary(result, culprit, 137, "SIGKILL")
    assert all(f"unflushed {rank}" in result.out for rank in range(3) if rank != culprit)


def test_a_forked_child_does_not_hide_a_death(cluster):
    cluster.program(failing(2, "os.kill(os.getpid(), 9) if os.fork() else (wait_for('told'), os._exit(0))"))
    result = cluster.run(f"""
        {SRUN} {BARE} --grace 0 python p.py 2>err &
        until grep -q 'failed first' err; do sleep 0.05; done
        touch told; cat err >&2; wait $!
    """)
    check_summary(result, 2, 137, "SIGKILL")


@pytest.mark.parametrize("node", ["n01", "n02"])
def test_a_node_drops_off_the_network(cluster, node):
    cluster.program("meet(); time.sleep(600)")
    result = cluster.run(f"""
        {SRUN} {BARE} --node-timeout 3 --grace 0 --kill-after 2 python p.py & srun=$!
        wait_for up0 up1 up2
        ip link set to-{node} down
        wait $srun
    """)
    assert result.status and f"on {node} failed first" in result.said and "--node-timeout" in result.said


def test_a_script_that_one_node_lacks(cluster):
    cluster.write("here0.py", "")
    result = cluster.run("srun -N2 -n2 sh -c 'exec trampoline python here$SLURM_PROCID.py'")
    assert result.status == 2 and "rank 1 on n02 failed first" in result.said


def test_no_watch(cluster):
    cluster.program("""
        meet()
        show(helpers=open(f"/proc/self/task/{os.getpid()}/children").read())
        sys.exit(3) if RANK == 1 else time.sleep(2)
        mark(f"saved{RANK}")
    """)
    result = cluster.run(f"{SRUN} trampoline --no-watch --grace 0 python p.py")
    assert result.status == 3 and not result.said and result.column("helpers") == [""] * 3
    assert cluster.read("saved0") and cluster.read("saved2")
