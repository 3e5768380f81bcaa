"""--log-dir, --report and -v."""

import json

import pytest
from harness import BARE

SRUN = "srun -N2 -n3"


def test_each_rank_and_each_run_has_its_own_files(cluster):
    cluster.program("""
        import ctypes
        print("python", RANK, flush=True)
        ctypes.CDLL(None).puts(b"native")
        os.system("echo child >&2")
    """)
    result = cluster.run(
        f"{SRUN} {BARE} --log-dir logs python p.py && {SRUN} trampoline --log-dir logs env python p.py"
    )
    assert result.ok().out == "python 0\nnative\n" and result.err.startswith(
        "child\ntrampoline: the job is not watched"
    )
    runs = list((cluster.directory / "logs").glob("2*"))
    assert len(runs) == 2
    for run in runs:
        assert [(run / f"rank-{rank}.out").read_text() for rank in range(3)] == [
            f"python {r}\nnative\n" for r in range(3)
        ]
        assert (run / "rank-2.err").read_text() == "child\n"


def test_the_summary_still_reaches_the_console(cluster):
    cluster.program("1 / RANK; time.sleep(600)")
    result = cluster.run(f"{SRUN} {BARE} --log-dir logs --grace 0 python p.py")
    assert "rank 0 on n01 failed first" in result.said and "ZeroDivisionError" in result.said
    (log,) = cluster.directory.glob("logs/2*/rank-0.err")
    assert "ZeroDivisionError" in log.read_text() and f"rank 0's log is {log}" in result.said


def test_an_unwritable_directory(cluster):
    cluster.program("show()")
    result = cluster.run(f"{SRUN} {BARE} --log-dir /proc/logs --report /proc/report.json python p.py").ok()
    assert len(result.rows) == 3
    assert result.said.count("cannot write logs") == result.said.count("cannot write the report") == 1


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
@pytest.mark.parametrize("python", ["python", "python -u"])
def test_the_disk_fills_up(cluster, python, stream):
    """Under -u the ranks' lines mix on the console, as with no wrapper. So each rank has a character of its own."""
    characters = "@#~"
    cluster.program(f"meet()\nfor _ in range(2000):\n    print({characters!r}[RANK] * 99, file=sys.{stream})")
    result = cluster.run(f"""
        mkdir disk; mount -t tmpfs -o size=64k tmpfs disk
        mpiexec -n 3 {BARE} --log-dir disk --report disk/report.json {python} p.py
        status=$?; cat disk/latest/rank-* >logs; exit $status
    """).ok()
    logs, console = cluster.read("logs"), result.out if stream == "stdout" else result.err
    assert logs and [console.count("@"), *map((logs + console).count, "#~")] == [2000 * 99] * 3
    assert result.said.count("output goes on at the console") in (1, 2)  # for rank 0's copy, and for the others


def test_report_of_a_healthy_run(cluster):
    cluster.write("p.py", "import torch; torch.distributed.barrier()")
    cluster.run(f"{SRUN} --mpi=pmi2 trampoline --report out/run.json python p.py --token=secret").quiet()
    report = json.loads(cluster.read("out/run.json"))
    assert [report[key] for key in ("version", "outcome", "failure", "launcher", "world_size")] == [
        1,
        "ok",
        None,
        "slurm",
        3,
    ]
    last = report["ranks"][2]
    assert [last[key] for key in ("rank", "host", "local_rank", "node_rank", "status")] == [2, "n02", 0, 1, 0]
    assert last["versions"]["torch"].startswith("2.") and last["versions"]["mpi"].startswith("MPICH")
    assert list(last["phases"]) == ["wrapper", "python", "mpi", "torch", "store", "group", "program"]
    assert "secret" not in cluster.read("out/run.json")


@pytest.mark.parametrize(
    "command, outcome, failure",
    [
        ("--no-dist-init python p.py", "failed", {"kind": "exit", "rank": 2, "host": "n02", "status": 3}),
        ("no-such-command", "failed", {"kind": "start-up", "rank": None, "host": None, "status": 127}),
        ("true", "unwatched", None),
    ],
)
def test_report_of_other_outcomes(cluster, command, outcome, failure):
    cluster.program("sys.exit(3) if RANK == 2 else time.sleep(600)")
    cluster.run(f"{SRUN} trampoline --grace 0 --report run.json {command}")
    report = json.loads(cluster.read("run.json"))
    assert report["outcome"] == outcome
    assert (report["failure"] and {key: report["failure"][key] for key in failure}) == failure
