"""Spare nodes, health checks, and nodes that come and go."""

import re

import pytest
from harness import ALL_REDUCE, library

SRUN = "srun --no-kill -N3 --ntasks-per-node=1"
PER_NODE = f"{SRUN} trampoline --nproc-per-node 2"
PER_RANK = "srun --no-kill -N3 --ntasks-per-node=2 trampoline"
C10D = "--rdzv-backend c10d --rdzv-endpoint n01:29400 --rdzv-id run7"
STATIC = "--master-addr n01 --node-rank $(($1 - 1))"


def hosts(result, **wanted):
    """Each rank's host, in the attempt whose rows have these values."""
    return [row["host"] for row in result.rows if wanted.items() <= row.items()]


def by_hand(options):
    """A shell function that starts a node's task, and keeps its pid in pid1, pid2, ..."""
    return f"""start() {{ on n0$1 trampoline {options} p.py & declare -g pid$1=$!; }}"""


@pytest.mark.parametrize("start", [PER_NODE, PER_RANK], ids=["per-node", "per-rank"])
@pytest.mark.parametrize("fault", ["cut_off", "kill_node"])
@pytest.mark.sample(2)
def test_a_spare_takes_a_lost_nodes_ranks(cgroups, start, fault):
    cgroups.use("long_job")
    result = cgroups.run(f"""
        {start} --spare-nodes 1 --grace 0 --report run.json --resume-args='--resume "last one"' p.py >out &
        wait_for up-0-0-4-{{0..3}}
        until [ $(wc -l <out) = 4 ]; do sleep 0.02; done  # a line that Slurm has yet to forward is lost with the node
        {fault} n02
        wait_for up-0-1-4-{{0..3}}; set_down n02; touch finish; wait $! && cat out
    """).ok()
    assert hosts(result, restarts=0, resume=None) == ["n01", "n01", "n02", "n02"]
    assert hosts(result, restarts=1, resume="last one") == ["n01", "n01", "n03", "n03"]
    assert "on n02 failed first" in result.said and "n03 takes the place of n02" in result.said
    if start == PER_RANK:
        assert [int(row["procid"]) for row in result.rows] == result.column("rank")
    report = cgroups.report()
    first, second = report["attempts"]
    assert (first["nodes"], first["spares"], first["reason"]) == (["n01", "n02"], ["n03"], "node-lost")
    assert (second["nodes"], second["spares"], second["reason"]) == (["n01", "n03"], [], "finished")
    assert first["lost_seconds"] > (9 if fault == "cut_off" else 0) and second["lost_seconds"] is None
    assert (report["outcome"], report["failure"], list(report["bad_nodes"])) == ("ok", None, ["n02"])


@pytest.mark.full
def test_a_node_that_comes_back_does_not_spoil_the_status(cgroups):
    cgroups.use("long_job")
    result = cgroups.run(f"""
        {SRUN} --kill-on-bad-exit trampoline --spare-nodes 1 p.py &
        wait_for up-0-0-2-{{0,1}}; cut_off n02
        wait_for up-0-1-2-{{0,1}}; ip link set to-n02 up; sleep 5; touch finish; wait $!
    """).ok()
    assert hosts(result, restarts=1) == ["n01", "n03"] and result.said.count("failed first") == 1


@pytest.mark.full
def test_losing_the_spare_disturbs_nothing_and_the_next_loss_says_why(cgroups):
    cgroups.use("long_job")
    result = cgroups.run(f"""
        {SRUN} trampoline --spare-nodes 1 --node-timeout 4 p.py 2>err &
        wait_for up-0-0-2-{{0,1}}; cut_off n03; wait_for_text 'spare n03' err; sleep 1; ls up-* >before
        cut_off n02; wait $!; status=$?; cat err >&2; exit $status
    """)
    assert result.status and len(result.rows) == len(cgroups.read("before").split()) == 2
    assert "no restart: there is no spare for n02" in result.said


def test_a_node_that_fails_its_check_never_runs_a_rank(cluster):
    """It is the first node, so rank 0 moves away from the address that the job script has exported."""
    cluster.program(ALL_REDUCE)
    cluster.write(
        "check.sh", '#!/bin/sh\necho "$1" >>"checked-$(uname -n)"; [ $(uname -n) != n01 ] || { echo Xid 79; exit 3; }'
    )
    check = "--health-check './check.sh $HOME;true'"
    result = cluster.run(f"MASTER_ADDR=n01 {PER_RANK} --spare-nodes 1 {check} p.py").ok()
    assert result.column("host") == ["n03", "n03", "n02", "n02"] and result.column("total") == [10] * 4
    assert "n01 failed its health check: check.sh exited with status 3.\n  Xid 79" in result.said
    assert [cluster.read(f"checked-n0{node}") for node in (1, 2, 3)] == ["$HOME;true\n"] * 3


def test_a_check_that_hangs_before_a_restart(job):
    job.program("mark('failed'); sys.exit(3)")
    job.write("check.sh", "#!/bin/sh\n[ ! -e failed ] || sleep 600")
    result = job.run("trampoline --max-restarts 2 --health-check ./check.sh --health-timeout 2 --report run.json p.py")
    assert result.status == 3 and f"{job.hosts[0]} failed its health check: check.sh did not finish" in result.said
    assert "within 2 s" in job.report()["bad_nodes"][job.hosts[0]] and len(job.report()["attempts"]) == 1


def test_a_check_that_fails_at_the_start(job):
    job.program("show()")
    result = job.run(f"{job.launch} trampoline --health-check false --report run.json p.py")
    assert result.status == 1 and not result.rows and result.said.count("false exited with status 1") == 1
    assert (job.report()["outcome"], job.report()["failure"]["host"]) == ("failed", job.hosts[0])


def test_a_node_that_is_the_root_cause_twice_makes_way(cluster):
    cluster.use("long_job")
    result = cluster.run(f"""
        touch crash-n02; {SRUN} trampoline --spare-nodes 1 --max-restarts 4 --grace 0 p.py &
        wait_for up-0-2-2-{{0,1}}; touch finish; wait $!
    """).ok()
    assert hosts(result, restarts=2) == ["n01", "n03"] and result.said.count("n02 was the root cause twice") == 1


@pytest.mark.full
def test_mpi_starts_again_with_a_spare_and_open_mpi_says_that_it_cannot(cluster):
    cluster.program("""
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        world.Barrier()
        if "n02" in world.allgather(os.uname().nodename):
            sys.exit(3) if os.uname().nodename == "n02" else time.sleep(600)
        show(host=os.uname().nodename, total=world.allreduce(world.rank + 1))
    """)
    line = "--spare-nodes 1 --max-restarts 2 --grace 0 p.py"
    result = cluster.run(f"{PER_RANK} {line}", **library("mpich").env).ok()
    assert result.column("host") == ["n01", "n01", "n03", "n03"] and result.column("total") == [10] * 4
    refusal = cluster.run(f"SLURM_MPI_TYPE=pmix {PER_RANK} {line}", **library("openmpi4").env)
    assert "restarting" not in refusal.refused("starts only in ranks of its own launcher", "--spare-nodes").said


@pytest.mark.parametrize("nnodes, running", [("1:2", 2), ("2:2", 2), ("1:4", 3)])
@pytest.mark.sample(1)
def test_a_range_of_nodes_under_srun(cluster, nnodes, running):
    cluster.use("long_job")
    result = cluster.run(f"touch finish; {SRUN} trampoline --nnodes {nnodes} p.py").quiet()
    assert hosts(result, size=running) == ["n01", "n02", "n03"][:running] == result.column("host")


@pytest.mark.full
def test_the_world_shrinks_under_srun(cgroups):
    cgroups.use("long_job")
    result = cgroups.run(f"""
        {SRUN} trampoline --nnodes 2:3 --max-restarts 1 --grace 0 p.py &
        wait_for up-0-0-3-{{0..2}}; kill_node n02; wait_for up-0-1-2-{{0,1}}; set_down n02; touch finish; wait $!
    """).ok()
    assert hosts(result, size=2) == ["n01", "n03"]


def test_a_range_of_nodes_with_no_restarts_says_why_it_ends(cluster):
    cluster.program("sys.exit(3 * RANK)")
    result = cluster.run(f"{SRUN} trampoline --nnodes 1:2 p.py")
    assert result.status == 3 and result.said.endswith("no restart: --max-restarts is 0.")


def test_the_world_grows_and_shrinks_without_a_launcher(cluster):
    """As under torchrun, growing is no restart. The third node waits as a spare."""
    cluster.use("long_job")
    result = cluster.run(f"""
        {by_hand(f"--nnodes 1:2 --max-restarts 2 --grace 0 {C10D} --rdzv-conf last_call_timeout=1")}
        start 1; wait_for up-0-0-1-0
        start 2; wait_for up-0-0-2-{{0,1}}
        start 3; sleep 4; kill -9 $pid2; wait_for up-0-1-2-{{0,1}}
        kill -9 $pid3; wait_for up-0-2-1-0
        touch finish; wait $pid1
    """).ok()
    attempts = [(0, 1), (0, 2), (1, 2), (2, 1)]
    found = [hosts(result, restarts=restarts, size=size) for restarts, size in attempts]
    assert found == [["n01"], ["n01", "n02"], ["n01", "n03"], ["n01"]] and len(result.rows) == 6


@pytest.mark.parametrize("rendezvous", [C10D, STATIC], ids=["c10d", "static"])
@pytest.mark.parametrize("node", [1, 2])
@pytest.mark.parametrize("how", ["KILL", "TERM"])
@pytest.mark.sample(2)
def test_a_task_that_is_killed_and_started_again_rejoins(cluster, rendezvous, node, how):
    cluster.use("long_job")
    result = cluster.run(f"""
        {by_hand(f"--nnodes 3 --max-restarts 1 --grace 0 --resume-args=--resume=last {rendezvous}")}
        start 1; start 2; start 3; wait_for up-0-0-3-{{0..2}}
        kill -{how} $pid{node}; wait $pid{node}; start {node}; wait_for up-0-1-3-{{0..2}}
        touch finish; wait $pid1 && wait $pid2 && wait $pid3
    """).ok()
    assert hosts(result, restarts=1, resume="last") == hosts(result, restarts=0, resume=None) and len(result.rows) == 6


@pytest.mark.parametrize("rendezvous", [C10D, STATIC], ids=["c10d", "static"])
@pytest.mark.full
def test_a_training_grows_and_outlives_its_first_task(cluster, rendezvous):
    """Its ranks are forked from templates that were loaded for another world."""
    cluster.use("checkpoints")
    options = "--nnodes 1:2 --max-restarts 1 --resume-args='--resume latest' --rdzv-conf last_call_timeout=3"
    result = cluster.run(
        f"""
        {by_hand(f"{options} {rendezvous}")}
        touch hold-{{7,13}}; start 1; wait_for held-7-0; start 2; wait_for held-7-1; rm hold-7
        wait_for held-13-{{0,1}}; kill -9 $pid1; wait $pid1; rm hold-13; start 1; wait $pid1 && wait $pid2
        """,
        timeout=240,
    ).ok()
    assert re.findall(r"began at step (\d+)", result.out) == ["0", "7", "10"]


@pytest.mark.parametrize("node", [1, 2])
@pytest.mark.full
def test_a_cut_off_node_stops_its_ranks_and_comes_back(cluster, node):
    """The coordinator's task exits, and is started again. Any other task finds its way back by itself."""
    cluster.use("long_job")
    result = cluster.run(f"""
        {by_hand(f"--nnodes 3 --max-restarts 1 {C10D}")}
        start 1; start 2; start 3; wait_for up-0-0-3-{{0..2}}
        cut_off n0{node}; while pgrep -F up-0-0-3-0 >/dev/null; do sleep 0.1; done
        {"wait $pid1" if node == 1 else ":"}; ip link set to-n0{node} up; {"start 1" if node == 1 else ":"}
        wait_for up-0-1-3-{{0..2}}; touch finish; wait $pid1 && wait $pid2 && wait $pid3
    """).ok()
    assert hosts(result, restarts=1) == hosts(result, restarts=0)


@pytest.mark.full
def test_ctrl_c_ends_a_spare_alone_and_a_running_task_with_the_job(cluster):
    cluster.use("long_job")
    result = cluster.run(f"""
        set -m; {by_hand(f"--nnodes 3 --spare-nodes 1 --grace 0 {STATIC}")}
        start 1; start 2; start 3; wait_for up-0-0-2-{{0,1}}
        kill -INT $pid3; wait $pid3; kill -0 $pid1 $pid2 && touch unharmed
        kill -INT $pid2; wait $pid2; wait $pid1
    """)
    assert result.status == 130 and len(result.rows) == 2 and (cluster.directory / "unharmed").exists(), result.err


@pytest.mark.full
def test_a_spare_without_a_launcher(cluster):
    cluster.use("long_job")
    result = cluster.run(f"""
        {by_hand(f"--nnodes 3 --spare-nodes 1 --init-timeout 20 {STATIC}")}
        start 1; start 2; start 3; wait_for up-0-0-2-{{0,1}}
        cut_off n02; wait_for up-0-1-2-{{0,1}}; kill $pid2; touch finish; wait $pid1 && wait $pid3
    """).ok()
    assert hosts(result, restarts=1) == ["n01", "n03"]


@pytest.mark.full
def test_a_task_that_never_comes_back_and_one_with_other_options(cluster):
    cluster.use("long_job")
    result = cluster.run(f"""
        {by_hand(f"--nnodes 2 --max-restarts ${{2:-1}} --grace 0 --init-timeout 6 {C10D}")}
        start 1; start 2; wait_for up-0-0-2-{{0,1}}; kill -9 $pid2; start 2 5; wait $pid2; echo $? >newcomer; wait $pid1
    """)
    assert result.status == 137 and cluster.read("newcomer") == "2\n" and "disagree on --max-restarts" in result.said
    assert "waiting up to 6 s" in result.said and "cannot go on: there is no spare for n02" in result.said


@pytest.mark.parametrize(
    "start, words",
    [
        ("srun -N2 -n4 trampoline --spare-nodes 2", "leaves no node to run on"),
        ("srun -N3 -n5 trampoline --spare-nodes 1", "from 1 to 3 ranks"),
        ("srun -N2 -n2 trampoline --nnodes 3:4", "--nnodes is 3:4"),
        ("srun -N2 -n2 trampoline --health-check no-such-check", "'no-such-check' is no command"),
        ("srun -N2 -n2 trampoline --max-requeues 1", "needs a Slurm batch job"),
    ],
)
def test_what_cannot_work_is_said_at_the_start(cluster, start, words):
    cluster.run(f"{start} true").refused(words, status=2)


@pytest.mark.parametrize("leaver", [1, 2])
def test_a_task_that_is_told_to_leave_does_not_exit_as_if_it_had_finished(cluster, leaver):
    """All ranks save and exit with 0 at once. Kubernetes replaces only a pod that has failed."""
    cluster.program("""
        if not os.path.exists("saved"):
            signal.signal(signal.SIGTERM, lambda *_: mark("saved"))
            meet(); wait_for("saved")
    """)
    result = cluster.run(f"""
        {by_hand(f"--nnodes 2 {STATIC} --max-restarts 1")}
        start 1; start 2; wait_for up0 up1
        kill $pid{leaver}; wait $pid{leaver}; echo $?
        start {leaver}; wait $pid1 && wait $pid2
    """)
    assert result.ok().out == "143\n"
