"""What release 0.1.0 promised. A later release may add to these lists, and must never take from them."""

import json
import re
from dataclasses import replace

import pytest
from harness import BARE

from trampoline.cli.parse import parse
from trampoline.errors import LaunchError
from trampoline.version import RELEASE

# Each flag with a value that it takes, or None for a switch.
FLAGS = {
    "--dist-init": None,
    "--no-dist-init": None,
    "--mpi-init": None,
    "--no-mpi-init": None,
    "--backend": "gloo",
    "--import": "json",
    "--round-robin": "2",
    "--timeout": "5m",
    "--init-timeout": "1.5h",
    "--launcher": "none",
    "--interface": "lo",
    "--rdzv-backend": "static",
    "--rdzv_backend": "file",
    "--rdzv-endpoint": "localhost:29400",
    "--rdzv_endpoint": "localhost",
    "--rdzv-id": "a",
    "--rdzv_id": "a",
    "--rdzv-conf": "timeout=5",
    "--rdzv_conf": "timeout=5",
    "--world-size": "1",
    "--world_size": "1",
    "--watch": None,
    "--no-watch": None,
    "--grace": "0",
    "--kill-after": "0",
    "--node-timeout": "90",
    "--stall-timeout": "20m",
    "--log-dir": "logs",
    "--report": "report.json",
    "--bind": "cores",
    "--virtual-local-rank": None,
    "--virtual_local_rank": None,
    "--verbose": None,
}
BENCH_FLAGS = """
    --python --json --collective --collectives --begin-size --b --end-size --e --step-factor --f --warmup-iters --w
    --num-iters --n --blocking --z --check --c --data-types --data-type --device --compare --plot
"""
VARIABLES = """
    RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE NODE_RANK GROUP_RANK GROUP_WORLD_SIZE ROLE_RANK ROLE_WORLD_SIZE
    ROLE_NAME MASTER_ADDR MASTER_PORT TORCHELASTIC_RUN_ID TORCHELASTIC_RESTART_COUNT TORCHELASTIC_MAX_RESTARTS
    TORCHELASTIC_USE_AGENT_STORE OMP_NUM_THREADS GLOO_SOCKET_IFNAME TORCH_NCCL_ASYNC_ERROR_HANDLING
"""
DRY_RUN = "rank world_size host launcher pmi python dist_init mpi_init backend gpu cpus env sources"
REPORT = "version run launcher world_size started seconds outcome signals failure ranks"
REPORT_RANK = "rank host local_rank node_rank address versions phases end status"
ANOTHER_RELEASE = """
import _hpc_trampoline.version
_hpc_trampoline.version.RELEASE = "9.9.9"
from _hpc_trampoline.protocol import handshake
handshake.PROTOCOL += 1
from _hpc_trampoline.cli.main import main
main()
"""


@pytest.mark.parametrize("flag", FLAGS)
def test_each_flag_and_its_variable(monkeypatch, flag):
    """Both give the same options, and those differ from the default."""
    value, name = FLAGS[flag], "TRAMPOLINE_" + flag[2:].upper().replace("-", "_")
    unset = parse(["python"])[0]
    typed = parse([flag, *filter(None, [value]), "python"])[0]
    monkeypatch.setenv(name, value or "1")
    assert parse(["python"])[0] == typed and replace(typed, typed=()) != replace(unset, typed=())
    monkeypatch.setenv(name, "maybe")
    if value is None:
        with pytest.raises(LaunchError, match=name):
            parse(["python"])


@pytest.mark.full
def test_each_flag_launches(job):
    lines = (f"trampoline --dry-run {flag} {value or ''} python" for flag, value in FLAGS.items())
    assert len(job.run(" && ".join(lines), 180).ok().rows) == len(FLAGS)


def test_rank_and_the_tools_flags(job):
    assert job.run("trampoline -v --dry-run --rank 0 --world-size 1 true").ok().rows[0]["sources"]["RANK"] == "--rank"
    assert set(BENCH_FLAGS.split()) <= set(re.findall(r"--[\w-]+", job.run("trampoline bench --help").ok().out))


def test_dry_run(job):
    row = job.run("mpiexec -n 2 trampoline --dry-run python").quiet().rows[1]
    assert set(DRY_RUN.split()) <= set(row) and set(VARIABLES.split()) <= set(row["env"])
    assert [row[key] for key in DRY_RUN.split()[3:11]] == ["hydra", "pmi", True, True, "auto", "auto", None, None]
    assert (row["sources"]["RANK"], row["sources"]["NODE_RANK"]) == ("PMI_RANK", "roll call")


def test_report_and_log_names(job):
    job.write("p.py", "import torch; torch.distributed.barrier(); print(1)")
    job.run("mpiexec -n 2 trampoline --report run.json --log-dir logs python p.py").quiet()
    report = json.loads(job.read("run.json"))
    assert set(REPORT.split()) <= set(report) and set(REPORT_RANK.split()) <= set(report["ranks"][1])
    assert (report["version"], report["outcome"], report["signals"], report["failure"]) == (1, "ok", [], None)
    assert list(report["ranks"][1]["phases"]) == ["wrapper", "python", "mpi", "torch", "store", "group", "program"]
    assert [(rank["end"], rank["status"]) for rank in report["ranks"]] == [("exit", 0)] * 2
    assert set(report["ranks"][1]["versions"]) == {"torch", "mpi"}
    assert re.fullmatch(r"\d{8}-\d{6}-[0-9a-f]{6}", report["run"])
    logs = [job.read(f"logs/{report['run']}/rank-{rank}.{kind}") for rank in (0, 1) for kind in ("out", "err")]
    assert logs == ["1\n", ""] * 2


@pytest.mark.parametrize(
    "command, status, kind, rank",
    [
        ("python -c 'raise SystemExit(3)'", 3, "exit", 0),
        ("python -c '1 / 0'", 1, "exception", 0),
        ("python -c 'import os; os.abort()'", 134, "signal", 0),
        ("--dist-init --backend glue python -c pass", 1, "problem", 0),
        ("--stall-timeout 1 --grace 0 python -c 'import time; time.sleep(60)'", 124, "stall", None),
        ("--interface absent0 true", 2, "start-up", None),
        ("/tmp", 126, "start-up", None),
        ("absent", 127, "start-up", None),
    ],
)
@pytest.mark.sample(4)
def test_statuses_and_failures(job, command, status, kind, rank):
    assert job.run(f"{BARE} --report run.json {command}; exit $?").status == status
    report = json.loads(job.read("run.json"))
    assert {"kind", "rank", "host", "status", "summary"} <= set(report["failure"]) and report["outcome"] == "failed"
    assert [report["failure"][key] for key in ("kind", "rank", "status")] == [kind, rank, status]


@pytest.mark.parametrize(
    "launcher, command",
    [
        ("", "python -c 'import os; print(os.getpid())'"),
        ("mpiexec -n 2", "--no-watch python -c 'import os; print(os.getpid())'"),
        ("mpiexec -n 2", "--no-watch --report run.json python -c 'import os; print(os.getpid())'"),
        ("mpiexec -n 2", "--report run.json sh -c 'echo $$'"),
    ],
)
def test_where_the_pid_is_kept(job, launcher, command):
    job.write("task.sh", f"echo $$; exec trampoline {command}")
    pids = job.run(f"{launcher} sh task.sh").quiet().out.split()
    assert pids and all(pids.count(pid) == 2 for pid in pids)
    if "--report" in command:
        assert json.loads(job.read("run.json"))["outcome"] == "unwatched"


@pytest.mark.parametrize("other_rank", [0, 1])
def test_two_releases_in_one_job(job, other_rank):
    job.write("other.py", ANOTHER_RELEASE)
    job.write("task.sh", f"[ $PMI_RANK != {other_rank} ] || exec python other.py true\nexec trampoline true")
    job.run("mpiexec -n 2 sh task.sh").refused("releases of trampoline differ", "9.9.9", RELEASE, status=2)
