"""What must not end a job. Each runs with no grace, so a false alarm would kill it at once."""

import pytest

STRICT = "--grace 0 --kill-after 0 --node-timeout 2"


@pytest.mark.parametrize(
    "leave, early",
    [
        ("sys.exit()", 0),
        ("os._exit(0)", 2),
        ("import ctypes; ctypes.CDLL(None).exit(0)", 0),
        ("import ctypes; ctypes.CDLL(None).exit(0)", 2),
        ("os.execlp('sleep', 'sleep', '1')", 0),
        ("os.closerange(3, 100000); time.sleep(1); sys.exit()", 2),
    ],
)
@pytest.mark.sample(3)
def test_a_rank_ends_well_and_early(site, leave, early):
    site.program(f"meet()\nif RANK == {early}:\n    {leave}\ntime.sleep(3); show()")
    assert len(site.run(f"{site.launch} trampoline {STRICT} python p.py").quiet().rows) == 2


def test_rank_0_alone_on_its_node_skips_mpi_finalize(slurm):
    slurm.program("import ctypes; meet(); RANK or ctypes.CDLL(None).exit(0); time.sleep(3); show()")
    result = slurm.run(f"srun -N3 -n3 --mpi=pmi2 trampoline {STRICT} python p.py")
    assert len(result.quiet().rows) == 2


def test_a_long_call_that_holds_the_gil(site):
    site.program("import ctypes; ctypes.PyDLL(None).sleep(4); show()")
    assert len(site.run(f"{site.launch} trampoline {STRICT} python p.py").quiet().rows) == 3


@pytest.mark.parametrize(
    "pause, go_on", [("scontrol suspend 1", "scontrol resume 1"), ("kill -STOP $ranks", "kill -CONT $ranks")]
)
@pytest.mark.sample(1)
def test_a_suspended_job(slurm, pause, go_on):
    slurm.program("meet(); wait_for('resumed'); show()")
    result = slurm.run(f"""
        {slurm.launch} trampoline {STRICT} --stall-timeout 6 python p.py &
        wait_for up0 up1 up2
        ranks=$(paste up0 up1 up2)
        {pause}; sleep 10; {go_on}; touch resumed
        wait $!
    """)
    assert len(result.ok().rows) == 3 and not result.said


def test_the_program_has_no_children_of_ours(site):
    site.program("import psutil; meet(); show(children=len(psutil.Process().children(recursive=True)))")
    assert site.run(f"{site.launch} trampoline python p.py").quiet().column("children") == [0] * 3


def test_files_on_reused_descriptors_are_untouched(site):
    site.use("reuse_descriptors")
    result = site.run(f"{site.launch} trampoline {STRICT} --stall-timeout 4 --report run.json python p.py")
    assert "stacks on request" in result.ok().said and site.report()["outcome"] == "ok"
    assert {path.stat().st_size for path in site.directory.glob("file-*")} == {0}


def test_no_room_for_another_process(job):
    job.use("at_the_process_limit")
    job.write("shown.py", "from kit import *\nshow()")
    result = job.run(f"{job.launch} python p.py --no-mpi-init python shown.py").ok()
    assert len(result.rows) == 3 and result.said.count("runs unwatched") == 1 and "Traceback" not in result.err
