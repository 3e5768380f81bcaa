"""A failure costs no checkpoint: no rank is stopped while the job saves, and each gets Python's whole shutdown."""

import gzip

import h5py
import pytest
from harness import check_summary

QUICK = "--grace 2 --kill-after 1"


def test_a_save_that_outlasts_both_default_waits(site):
    site.use("slow_save")
    result = site.run(f"{site.launch} trampoline python p.py thread file 45", 150)
    check_summary(site, result, 1, 1, "bad batch")
    assert site.read("checkpoint") == "x" * 45 and result.said.count("is still writing") == 1


@pytest.mark.parametrize("where, way", [("peer", "file"), ("peer", "shards"), ("child", "file")])
def test_a_save_elsewhere_completes(site, where, way):
    site.use("slow_save")
    check_summary(site, site.run(f"{site.launch} trampoline {QUICK} python p.py {where} {way} 8"), 1, 1, "bad batch")
    assert site.read("saved") and (where != "peer" or site.read("index"))


@pytest.mark.parametrize("way, flags", [("log", ""), ("file", "--signal-window 4")])
def test_a_log_is_no_save_and_a_save_has_a_limit(job, way, flags):
    job.use("slow_save")
    check_summary(job, job.run(f"{job.launch} trampoline {QUICK} {flags} python p.py peer {way} 600"), 1, 1, "")


def test_a_save_completes_after_the_coordinators_node_is_lost(cgroups):
    """n03's task cancels the step, and only n02 is saving."""
    cgroups.program("""
        meet()
        if RANK == 1:
            with open("checkpoint", "wb", buffering=0) as file:
                for _ in range(16):
                    file.write(b"x"); time.sleep(1)
        time.sleep(600)
    """)
    result = cgroups.run(f"""
        srun -N3 -n3 trampoline {QUICK} --node-timeout 3 python p.py &
        wait_for up0 up1 up2; ip link set to-n01 down; wait $!
    """)
    assert "on n01 failed first" in result.said and cgroups.read("checkpoint") == "x" * 16


def test_open_files_are_complete_before_a_restart(job):
    job.use("open_at_restart")
    assert "restarting" in job.run("trampoline --nproc-per-node 2 --max-restarts 1 p.py", 180).ok().said
    for rank in (0, 1):
        assert job.read(f"{rank}.txt") == "kept"
        assert gzip.decompress((job.directory / f"{rank}.gz").read_bytes()) == b"kept"
        with h5py.File(job.directory / f"{rank}.h5") as file:
            assert list(file["values"]) == [1, 2, 3]


def test_a_slow_finalizer_completes_while_a_peer_has_skipped_mpi_finalize(job):
    job.program("""
        import ctypes
        class Slow:
            def __del__(self, sleep=time.sleep, write=os.write):
                sleep(6); write(1, b"finalized")
        kept = Slow() if RANK else ctypes.CDLL(None)._exit(0)
    """)
    assert job.run("mpiexec -n 2 trampoline python p.py").quiet().out == "finalized"
