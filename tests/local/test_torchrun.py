"""torchrun lines on one host."""

import json
import re
import socket

import pytest
from harness import ALL_REDUCE, TORCH, library
from torch.distributed.run import get_args_parser

DRY = "trampoline --dry-run"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.mark.parametrize(
    "line, also",
    [
        ("{run} --nproc-per-node 2 p.py --lr=16 -m x --help", ""),
        ("{run} --standalone --nnodes=1:1 --nproc_per_node=2 --role trainer --max_restarts 2 -m sub.p 'a b' ''", ""),
        ("PET_NPROC_PER_NODE=2 PET_ROLE=env {run} --no-python python sub/p.py '--local-rank=${{local_rank}}'", ""),
        ("CUDA_VISIBLE_DEVICES=4,5 {run} --nnode 1 --nproc-per-node 2 --virtual-local-rank -- sub/p.py", ""),
        (
            "for node in 1 0; do {run} --nnodes 2:2 --node_rank $node --master_addr localhost --master_port {port}"
            " --rdzv_id 7 --role r$node p.py & done; wait $! && wait",
            "MASTER_ADDR MASTER_PORT TORCHELASTIC_RUN_ID",
        ),
    ],
)
@pytest.mark.sample(1)
def test_the_program_sees_what_it_sees_under_torchrun(job, line, also):
    job.use("describe_process")
    job.run("mkdir sub; cp p.py kit.py sub")
    seen, port = {}, free_port()
    for run in ("torchrun", "trampoline"):
        result = job.run("rm -f seen-*; " + line.format(run=run, port=port), ALSO=also, timeout=180).ok()
        seen[run] = [json.loads(job.read(f"seen-{rank}.json")) for rank in (0, 1)]
    assert seen["trampoline"] == seen["torchrun"] and not result.err


def test_every_flag_of_torchruns_is_known(job):
    values = {
        "--rdzv-backend": "c10d",
        "--rdzv-conf": "timeout=9",
        "--node-rank": "0",
        "--rdzv-endpoint": "localhost:0",
    }
    values |= {"--master-addr": "localhost", "--local-addr": "localhost", "--master-port": "29511"}
    job.write("p.py", "")
    lines = [
        f"{DRY} --nproc-per-node 1 {flag} {'' if action.nargs == 0 else value} {'true' if 'python' in flag else 'p.py'}"
        for action in get_args_parser()._actions[1:]
        for flag in action.option_strings
        for value in [values.get(flag.replace("_", "-"), action.choices[0] if action.choices else "1")]
    ]
    result = job.run("set -e\n" + "\n".join(lines)).ok()
    assert len(result.rows) == len(lines) > 50
    unsupported = set(re.findall(r"(\S+) is not supported", result.said))
    assert unsupported == {
        "--event-log-handler",
        "--logs-specs",
        *(f"--duplicate-std{x}-filters" for x in ("out", "err")),
    }


@pytest.mark.parametrize(
    "flags, words",
    [
        ("--nnodes 4:1", "smaller number first"),
        ("--save-signal KILL@5m", "SIGNAL@TIME"),
        ("--save-signal TERM@5m", "needs a Slurm batch job"),
        ("--nproc-per-node 0", "from 1 to 1024"),
        ("--nproc_per_node=", "it is empty"),
        ("--nnodes=", "it is empty"),
        ("--nnodes 1 --node_rank ''", "it is empty"),
        ("--nproc-per-node GPU", "finds no GPU"),
        ("--nproc-per-node 2 --no-watch", "--no-watch"),
        ("--nnodes 2 --node-rank 2", "outside a world of 2"),
        ("--tee 4", "such as 0:3"),
        ("--show-ranks 3-1", "such as 0-1,8"),
        ("-m --no-python", "rule each other out"),
    ],
)
def test_what_is_refused(job, flags, words):
    job.run(f"trampoline {flags} true").refused(words, status=2)


@pytest.mark.parametrize(
    "value, mask, ranks", [("gpu", "3,4,5", 3), ("Auto", "0,1", 2), ("auto", "", 1), ("cpu", "0,1", 1)]
)
def test_counting_ranks(job, value, mask, ranks):
    result = job.run(f"taskset -c 0 {DRY} --nproc-per-node {value} true", CUDA_VISIBLE_DEVICES=mask).quiet()
    assert result.variable("LOCAL_RANK") == [str(rank) for rank in range(ranks)]


def test_all_that_follows_the_script_is_the_programs(job):
    job.program("show(argv=sys.argv[1:])")
    result = job.run("trampoline --no-dist-init --nproc-per-node 2 p.py --r=16 -m x --help").quiet()
    assert result.column("argv") == [["--r=16", "-m", "x", "--help"]] * 2


def test_a_bare_script_and_an_executable_one(job):
    job.write("plain.py", "print('python')").chmod(0o644)
    job.write("shell.py", "#!/bin/sh\necho shell")
    assert job.run("trampoline --no-dist-init plain.py; trampoline ./shell.py").quiet().out == "python\nshell\n"


def test_pet_variables_are_left_to_a_torchrun_further_in(job):
    job.write("run.sh", "echo $WORLD_SIZE $PET_NPROC_PER_NODE")
    assert job.run("trampoline -- sh run.sh", PET_NPROC_PER_NODE="2").ok().out == "1 2\n"


def test_a_wrapper_further_in_takes_the_agents_ranks(job):
    job.program(ALL_REDUCE)
    result = job.run("mpiexec -n 1 trampoline --nproc-per-node 2 --no-python sh -c 'trampoline python p.py'")
    assert result.quiet().column("total") == [3, 3]


@pytest.mark.parametrize("flag, forked", [("", True), ("--no-preload", False)])
@pytest.mark.sample(1)
def test_forked_ranks_look_like_fresh_ones(job, flag, forked):
    job.use("random_streams")
    result = job.run(f"trampoline --nproc-per-node 3 {flag} p.py", OMP_NUM_THREADS="2").quiet()
    assert [len(set(draws)) for draws in zip(*result.column("draws"), strict=True)] == [3] * 4
    assert {(row["forked"], row["threads"], row["children"]) for row in result.rows} == {(forked, 2, 0)}


@pytest.mark.parametrize(
    "start, reason",
    [
        ("import threading, time; threading.Thread(target=time.sleep, args=[99], daemon=True).start()", "a thread"),
        ("import os; 'WORLD_SIZE' in os.environ and 'RANK' not in os.environ and os._exit(1)", "template died"),
    ],
)
@pytest.mark.sample(1)
def test_an_unsafe_template_gives_way_to_fresh_interpreters(job, start, reason):
    job.use("random_streams")
    job.write("site/sitecustomize.py", start)
    result = job.run("trampoline -v --nproc-per-node 2 p.py", PYTHONPATH="site").ok()
    assert result.column("forked") == [False, False] and result.said.count(reason) == 1


def test_open_mpi_gets_the_line_that_works(job):
    job.program("from mpi4py import MPI")
    job.run("trampoline --nproc-per-node 2 p.py", **library("openmpi5").env).refused(
        "Open MPI", "mpirun -n N trampoline", "--no-mpi-init"
    )
    job.run("trampoline --nproc-per-node 2 --no-mpi-init p.py", **library("openmpi5").env).ok()


def test_mpich_on_one_rank_alone_gets_the_lines_that_work(job):
    job.program(f"{TORCH}if RANK == 0:\n    from mpi4py import MPI\ndist.init_process_group('gloo')")
    said = job.run("trampoline --nproc-per-node 2 --timeout 3 --grace 0 p.py").said
    assert "rank 0 on" in said and "inside MPI_Init" in said, said
    assert "--no-mpi-init and export MPI4PY_RC_INITIALIZE=0" in said
    job.run("trampoline --nproc-per-node 2 --no-mpi-init p.py", MPI4PY_RC_INITIALIZE="0").quiet()


def test_the_log_line_prefix_template(job):
    line = "--tee 1 --log-line-prefix-template '${hostname}:${rank}: ' --nproc-per-node 2 --no-python echo hello"
    lines = job.run(f"trampoline {line}").quiet().out.splitlines()
    assert sorted(lines) == [f"{socket.gethostname()}:{rank}: hello" for rank in (0, 1)]


def test_mpi_init_lets_one_rank_alone_import_mpi4py(job):
    job.program("if RANK == 1:\n    from mpi4py import MPI\n    show(size=MPI.COMM_WORLD.size)")
    assert job.run("trampoline --nproc-per-node 2 --mpi-init p.py").quiet().column("size") == [2]


def test_the_root_cause_goes_into_the_launchers_error_file(job):
    job.program("1 / RANK")
    assert job.run("trampoline --nproc-per-node 2 --no-dist-init p.py", TORCHELASTIC_ERROR_FILE="e.json").status == 1
    assert "ZeroDivisionError" in job.report("e.json")["message"]["extraInfo"]["py_callstack"]


@pytest.mark.parametrize("name, status", [("TERM", 143), ("USR1", 0)])
def test_a_signal_while_the_template_loads(job, name, status):
    job.write("site/sitecustomize.py", "import os\nif 'WORLD_SIZE' in os.environ:\n    open('up', 'w').write('1')")
    job.program("signal.signal(signal.SIGUSR1, lambda *_: show()); time.sleep(2)")
    result = job.run(f"trampoline --nproc-per-node 2 p.py & wait_for up; kill -{name} $!; wait $!", PYTHONPATH="site")
    assert (result.status, len(result.rows), result.said) == (status, 0 if status else 2, "")
