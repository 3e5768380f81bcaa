"""Each rank gets each signal once, and a rank that leaves in answer to one stops nobody."""

import os
import pty
import select
import signal
import time

import pytest
from harness import BIN, SRUN_MPI, check_summary, library

STRICT = "--grace 0 --kill-after 0 --report run.json"
UP = "wait_for up0 up1 up2"
SENT = "touch sent; wait $!"


def test_a_signal_arrives_once_and_workers_get_it_as_without_the_wrapper(site):
    site.use("count_signals")
    script = "rm -f up? sent; {} python p.py & " + f"{UP}; {site.signal('USR1')}; {SENT}"
    bare = site.run(script.format(f"{site.launch} bash -c 'RANK=${{SLURM_PROCID:-$PMI_RANK}} exec \"$@\"' -")).ok()
    wrapped = site.run(script.format(f"{site.launch} trampoline")).ok()
    assert wrapped.rows == bare.rows and wrapped.column("own") == [1] * 3


@pytest.mark.parametrize("launcher", ["openmpi4", "openmpi5", "torchrun"])
@pytest.mark.sample(1)
def test_a_signal_arrives_once_from_other_launchers(job, launcher):
    job.use("count_signals")
    start, name = "torchrun --standalone --nproc-per-node 3 --no-python", "TERM"
    if launcher != "torchrun":
        start, name = f"{library(launcher).mpirun} -n 3", "USR1"
    result = job.run(f"{start} trampoline python p.py & {UP}; kill -{name} $!; {SENT}")
    assert result.column("own") == result.column("worker") == [1] * 3


def test_a_signal_to_one_task_reaches_its_rank_alone(job):
    job.use("count_signals")
    result = job.run(f"{job.launch} trampoline python p.py & {UP}; kill -USR1 $(ps -o ppid= $(<up1)); {SENT}").quiet()
    assert (result.column("own"), result.column("worker")) == ([0, 1, 0], [0, 0, 0])


def test_every_save_completes(site):
    site.use("save_on_signal")
    result = site.run(f"{site.launch} trampoline {STRICT} python p.py USR1 99 & {UP}; {site.signal('USR1')}; wait $!")
    assert result.column("event") == ["signal", "saved"] * 3
    assert result.status == 99 and not result.said
    assert (site.report()["outcome"], site.report()["signals"]) == ("signalled", ["SIGUSR1"])


@pytest.mark.parametrize("name, status, mpi", [("USR2", 1, "mpich"), ("TERM", 143, "openmpi5"), ("USR1", 0, "mpich")])
@pytest.mark.sample(1)
def test_every_save_completes_with_mpi_up(slurm, name, status, mpi):
    slurm.use("save_on_signal")
    start = f"{slurm.launch} --mpi={SRUN_MPI[mpi]} trampoline {STRICT} python p.py {name} {status}"
    result = slurm.run(f"{start} & {UP}; {slurm.signal(name)}; wait $!", **library(mpi).env)
    assert result.column("event") == ["signal", "saved"] * 3
    assert result.status == status and not result.said


def test_a_cancelled_job_is_no_failure(slurm):
    slurm.use("save_on_signal")
    result = slurm.run(f"{slurm.launch} trampoline {STRICT} python p.py TERM 143 & {UP}; scancel 1; wait $!")
    assert result.status and not result.said and result.column("event") == ["signal", "saved"] * 3
    assert slurm.report()["outcome"] == "signalled"


def test_a_cancelled_job_with_no_handler(slurm):
    slurm.program("meet(); time.sleep(600)")
    result = slurm.run(f"{slurm.launch} trampoline {STRICT} python p.py & {UP}; scancel 1; wait $!")
    assert result.status and not result.said and slurm.report()["outcome"] == "signalled"


@pytest.mark.parametrize(
    "failure, window, delay", [("1 / 0", "30m", 0), ("sys.exit(1)", "1", 2), ("sys.exit(1)", "4", 0)]
)
@pytest.mark.sample(1)
def test_a_signal_that_the_job_survives_hides_no_failure(site, failure, window, delay):
    site.program(f"""
        signal.signal(signal.SIGUSR1, lambda *_: mark(f"saved{{RANK}}"))
        meet()
        wait_for("saved0", "saved1", "saved2")
        time.sleep({delay} if RANK == 2 else 600)
        {failure}
    """)
    start = f"{site.launch} trampoline {STRICT} --signal-window {window} python p.py"
    check_summary(site, site.run(f"{start} & {UP}; {site.signal('USR1')}; wait $!"), 2, 1, "")


def test_a_signal_while_torch_loads_is_held(site):
    site.write(
        "slow/torch/__init__.py", "import os, time\nopen('up' + os.environ['RANK'], 'w').write('1')\ntime.sleep(2)"
    )
    site.program("import torch; signal.signal(signal.SIGUSR1, lambda *_: show()); time.sleep(3)")
    result = site.run(f"{site.launch} trampoline python p.py & {UP}; {site.signal('USR1')}; wait $!", PYTHONPATH="slow")
    assert len(result.ok().rows) == 3


def test_standard_input_reaches_rank_0(site):
    site.program("RANK or show(text=input())")
    assert site.run(f"echo hello | {site.launch} trampoline python p.py").quiet().column("text") == ["hello"]


def test_a_terminal_serves_breakpoint_and_ctrl_c(job):
    job.use("at_a_terminal")
    pid, terminal = pty.fork()
    if not pid:
        os.chdir(job.directory)
        os.environ["HOME"] = str(job.directory)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.execv(BIN / "trampoline", ["trampoline", "--watch", str(BIN / "python"), "p.py"])
    screen, deadline = b"", time.monotonic() + 60
    try:
        for wanted, keys in [(b"(Pdb)", b"p 6 * 7\n"), (b"42", b"c\n"), (b"waiting", b"\x03"), (b"interrupts: 1", b"")]:
            while wanted not in screen:
                assert select.select([terminal], [], [], max(0, deadline - time.monotonic()))[0], screen
                screen += os.read(terminal, 4096)
            os.write(terminal, keys)
    except BaseException:
        os.kill(pid, signal.SIGKILL)
        raise
    finally:
        status = os.waitpid(pid, 0)[1]
        os.close(terminal)
    assert status == 0


def test_a_thread_from_sitecustomize_takes_no_signal_away(job):
    job.use("save_on_signal")
    job.write("site/sitecustomize.py", "import _thread, time; _thread.start_new_thread(time.sleep, (600,))")
    result = job.run(
        f"{job.launch} trampoline {STRICT} python p.py TERM 99 & {UP}; kill $(ps -o ppid= $(paste up?)); wait $!",
        PYTHONPATH="site",
    )
    assert result.column("event") == ["signal", "saved"] * 3 and result.status == 99 and not result.said


@pytest.mark.parametrize("pattern", ["-x trampoline", "-f 'python p.py$|main.py p.py$'"])
def test_pkill_reaches_each_rank_once(cluster, pattern):
    """The cluster's PID namespace holds only this job. srun's own command line has a word at its end."""
    cluster.use("count_signals")
    start = f"{cluster.launch} sh -c 'exec trampoline python p.py' -"
    assert cluster.run(f"{start} & {UP}; pkill -USR1 {pattern}; {SENT}").quiet().column("own") == [1] * 3


def test_an_ignored_signal_stays_ignored(job):
    job.program(
        "meet(); wait_for('hung-up'); sys.exit(3) if RANK and os.environ['TORCHELASTIC_RESTART_COUNT'] == '0' else 0"
    )
    start = "nohup trampoline --nproc-per-node 2 --max-restarts 1 p.py"
    result = job.run(f"{start} & wait_for up0 up1; kill -HUP $!; sleep 1; touch hung-up; wait $!").ok()
    assert result.said.count("failed first") == 1 and "restarting" in result.said


@pytest.mark.parametrize(
    "launch", ["{site.launch} {site.pmi} {start} python", "{start} --nproc-per-node 3"], ids=["tasks", "nproc"]
)
@pytest.mark.parametrize("is_ignored", [False, True])
def test_mpi_does_not_take_over_sighup(site, launch, is_ignored):
    """The UCX in MPICH would catch it, and from then on print debug lines on standard output."""
    imports = "import torch; " if "--nproc-per-node" in launch else ""  # then the template loads MPI
    site.program(f"{imports}meet(); os.kill(os.getpid(), signal.SIGHUP) if RANK == 1 else None; show()")
    start = "nohup trampoline" if is_ignored else "trampoline"
    result = site.run(f"{launch.format(site=site, start=start)} p.py")
    if is_ignored:
        assert sorted(result.quiet().out.splitlines()) == [f'{{"rank": {rank}}}' for rank in range(3)]
    else:
        assert result.status and "rank 1 on" in result.said and "SIGHUP" in result.said, result.err


@pytest.mark.parametrize("target", ["-$!", "$!"], ids=["the group", "the task"])
def test_a_stop_and_a_quick_continue(job, target):
    job.program("meet(); wait_for('go'); show()")
    result = job.run(f"""
        set -m; trampoline --nproc-per-node 2 p.py & wait_for up0 up1
        kill -TSTP -- {target}; sleep 0.05; kill -CONT -- {target}; sleep 1
        ps -o stat= $(paste up0 up1) >states; kill -CONT -- -$!; touch go; wait $!
    """)
    assert len(result.ok().rows) == 2 and "T" not in job.read("states")


def test_a_signal_arrives_once_after_the_witness_was_killed(job):
    job.use("count_signals")
    result = job.run(f"""
        set -m; trampoline --nproc-per-node 3 p.py & {UP}
        kill -9 $(pgrep -P $! -x cat); sleep 0.3; kill -USR1 -- -$!; {SENT}
    """)
    assert result.ok().column("own") == [1] * 3
