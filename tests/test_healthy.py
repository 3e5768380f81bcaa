"""What must not end a job. Each runs with no grace, so a false alarm would kill it at once."""

import pytest
from harness import BARE, SRUN_MPI, library

RUN = f"srun -N2 -n3 {BARE} --grace 0 --kill-after 0 --node-timeout 2 python p.py"
OUTLAST = "time.sleep(4); show()"


@pytest.mark.parametrize("early", [0, 2])
@pytest.mark.parametrize(
    "leave",
    [
        "sys.exit()",
        "os._exit(0)",
        "import ctypes; ctypes.CDLL(None).exit(0)",
        "os.execlp('sleep', 'sleep', '1')",
        "os.closerange(3, 1000); time.sleep(2); sys.exit()",
    ],
)
def test_a_rank_ends_well_and_early(cluster, leave, early):
    cluster.program(f"meet()\nif RANK == {early}:\n    {leave}\n{OUTLAST}")
    assert len(cluster.run(RUN).quiet().rows) == 2


@pytest.mark.parametrize(
    "leave, status, said",
    [("libc.exit(0)", 0, ""), ("libc.exit(3)", 3, "exited with status 3"), ("os.kill(os.getpid(), 9)", 137, "died")],
)
def test_a_rank_that_an_old_kernel_has_forgotten(cluster, leave, status, said):
    """The watcher is held up until the rank is reaped, and lacks the ioctl of Linux 6.15."""
    cluster.write(
        "old/sitecustomize.py",
        """
        import fcntl
        real = fcntl.ioctl
        fcntl.ioctl = lambda fd, request, *rest: real(fd, 0 if request == 0xC040FF0B else request, *rest)
        """,
    )
    cluster.program(f"""
        import ctypes, subprocess
        libc = ctypes.CDLL(None)
        meet()
        if RANK == 1:
            if os.fork() == 0:
                libc.exit(0)
            os.wait()
            watcher = subprocess.check_output(f"pgrep -P {{os.getpid()}} trampoline-eye".split(), text=True)
            os.kill(int(watcher), signal.SIGSTOP)
            with open("watcher", "w") as file:
                file.write(watcher)
            {leave}
        {OUTLAST}
    """)
    wake = "wait_for watcher; while [[ -e /proc/$(<up1) ]]; do sleep 0.02; done; kill -CONT $(<watcher)"
    result = cluster.run(f"({wake}) & {RUN}", PYTHONPATH="old")
    assert result.status == status and said in result.said
    assert ("rank 1 on n01 failed first" in result.said) == bool(status)


def test_a_long_call_that_holds_the_gil(cluster):
    cluster.program("import ctypes; ctypes.PyDLL(None).sleep(5); show()")
    assert len(cluster.run(RUN).quiet().rows) == 3


@pytest.mark.parametrize(
    "pause, go_on", [("scontrol suspend 1", "scontrol resume 1"), ("kill -STOP $ranks", "kill -CONT $ranks")]
)
def test_a_suspended_job(cluster, pause, go_on):
    cluster.program("meet(); wait_for('resumed'); show()")
    result = cluster.run(f"""
        {RUN.replace("python", "--stall-timeout 6 python")} &
        wait_for up0 up1 up2
        ranks=$(paste up0 up1 up2)
        {pause}; sleep 10; {go_on}; touch resumed
        wait $!
    """)
    assert len(result.ok().rows) == 3 and not result.said


@pytest.mark.parametrize("rank, helpers", [(2, "eye"), (0, "eye"), (0, "hub"), (0, "")])
def test_the_death_of_a_helper(cluster, rank, helpers):
    cluster.program("meet(); wait_for('killed'); time.sleep(RANK * 2); show()")
    result = cluster.run(f"""
        {RUN} &
        wait_for up0 up1 up2
        kill -9 $(pgrep -P $(<up{rank}) trampoline-{helpers}) && touch killed
        wait $!
    """).ok()
    assert len(result.rows) == 3 and "failed" not in result.said


@pytest.mark.parametrize("name, status", [("USR1", 99), ("USR2", 1), ("TERM", 143)])
@pytest.mark.parametrize("mpi", [None, "mpich", "openmpi5"])
def test_every_handler_finishes_after_the_schedulers_signal(cluster, name, status, mpi):
    cluster.program(f"""
        def save(*_):
            show(event="signal")
            time.sleep(0 if RANK else 4)
            show(event="saved")
            sys.exit({status})
        signal.signal(signal.SIG{name}, save)
        meet()
        time.sleep(600)
    """)
    result = cluster.run(
        f"""
        srun -N2 -n3 --mpi={SRUN_MPI.get(mpi, "none")} trampoline --no-dist-init --grace 0 --kill-after 0 python p.py &
        wait_for up0 up1 up2
        scancel --signal={name} 1.0
        wait $!
        """,
        **(library(mpi).env if mpi else {}),
    )
    assert result.column("event") == ["signal", "saved"] * 3
    assert result.status == status and not result.said


def test_a_failure_long_after_a_signal_still_ends_the_job(cluster):
    cluster.program("""
        signal.signal(signal.SIGUSR1, lambda *_: mark(f"saved{RANK}"))
        meet()
        wait_for("saved0", "saved1", "saved2")
        1 / (RANK - 2)
        time.sleep(600)
    """)
    result = cluster.run(f"{RUN} & wait_for up0 up1 up2; scancel --signal=USR1 1.0; wait $!")
    assert result.status == 1 and "rank 2 on n02 failed first" in result.said


def test_a_cancelled_job_is_no_failure(cluster):
    cluster.program("meet(); time.sleep(600)")
    result = cluster.run(f"{RUN} & wait_for up0 up1 up2; scancel 1; wait $!")
    assert result.status and not result.said
