"""`trampoline status`, and what the summary and the report say of absent, slow and greedy ranks."""

import pytest
from harness import ALL_REDUCE, check_summary, failing

STARTS = {
    "gloo": "srun -N3 -n3 trampoline",
    "mpi": "srun -N3 -n3 --mpi=pmi2 trampoline --backend mpi",
    "agent": "srun -N2 --ntasks-per-node=1 trampoline --nproc-per-node 2",
}
ASK = "wait_for up0 up1 up2; sleep 0.5; trampoline status --stacks >text; trampoline status --json >json"


@pytest.fixture(params=STARTS)
def start(request, cluster):
    cluster.use("steps")
    return f"{STARTS[request.param]} --report run.json"


@pytest.mark.sample(1)
def test_a_stuck_ranks_line(cluster, start):
    cluster.run(f"{start} python p.py stuck 2 & {ASK}; touch go; wait $!").quiet()
    title, _, odd, usual, *rest = cluster.read("text").splitlines()
    assert "job 1.0: p.py" in title and odd.split()[0] == "2" and "in wait_for" in odd and "in load_batch" in str(rest)
    assert usual.startswith("0-1") and "waiting" in usual and "> all_reduce" in usual
    ranks = cluster.report("json")["ranks"]
    assert [rank["rank"] for rank in ranks] == list(range(len(ranks))) and ranks[2]["memory_bytes"] > 20e6
    assert ranks[0]["collectives_entered"] == ranks[2]["collectives_entered"] + 1
    assert all(rank["peak_memory_bytes"] > 20e6 for rank in cluster.report()["ranks"])
    assert not list(cluster.directory.glob(".local/state/trampoline/*.json"))


@pytest.mark.parametrize(
    "way, shown", [("gil", "holds the GIL: p.py:24 in load_batch"), ("stopped", "stopped: p.py:26 in load_batch")]
)
@pytest.mark.sample(1)
def test_a_rank_that_cannot_answer(job, way, shown):
    job.use("steps")
    go_on = "kill -CONT $(<up1); echo 1<>told"
    job.run(f"mkfifo told; {job.launch} trampoline python p.py {way} 1 & {ASK}; {go_on}; wait $!").quiet()
    assert job.report("json")["ranks"][1]["where"] == shown and shown in job.read("text").splitlines()[2]


@pytest.mark.parametrize("node", ["n01", "n03"])
def test_a_lost_node(cluster, node):
    cluster.program("meet(); wait_for('go')")
    result = cluster.run(f"""
        srun -N3 -n3 trampoline python p.py &
        wait_for up0 up1 up2; ip link set to-{node} down
        timeout 20 trampoline status --json >json
        ip link set to-{node} up; touch go; wait $!
    """).ok()
    if node == "n01":
        assert "n01 is lost or silent" in result.said
    else:
        assert [rank["state"] for rank in cluster.report("json")["ranks"]] == ["running", "running", "lost"]


def test_several_jobs_and_none(cluster):
    cluster.program("mark(f'up{sys.argv[1]}{RANK}'); wait_for('go')")
    result = cluster.run("""
        srun -N1 -n2 trampoline python p.py a & wait_for upa0 upa1
        srun -N2 -n2 trampoline python p.py b & wait_for upb0 upb1
        trampoline status >list; trampoline status ' 1 ' --json >json
        stat -c %a .local/state/trampoline/*.json >modes
        sed -i 's/"token":"/&x/' .local/state/trampoline/*.json; trampoline status 2 2>/dev/null && exit 9
        touch go; wait; trampoline status
    """)
    result.refused("no running job", status=1)
    assert sorted(line.split()[0] for line in cluster.read("list").splitlines()[1:3]) == ["1.0", "2.0"]
    assert cluster.report("json")["job"] == "1.0" and cluster.read("modes").split() == ["600"] * 2


def test_the_file_of_a_killed_job_is_cleared(job):
    job.program("meet(); time.sleep(600)")
    script = "trampoline --nproc-per-node 2 p.py & wait_for up0 up1; kill -9 $!; wait $! 2>/dev/null; trampoline status"
    job.run(script).refused("no running job")
    assert not list(job.directory.glob(".local/state/trampoline/*.json"))


def test_a_firewall_that_rejects(cluster):
    """The node's address leads to the login host itself, which refuses the port."""
    cluster.program("meet(); wait_for('go')")
    result = cluster.run("""
        srun -N2 -n2 trampoline python p.py & wait_for up0 up1
        unshare --net sh -c 'ip link set lo up; ip address add 10.77.0.11/32 dev lo; trampoline status'
        trampoline status --json >json; touch go; wait $!
    """).ok()
    assert (
        "cannot reach job 1.0" in result.said and "firewall" in result.said and cluster.report("json")["job"] == "1.0"
    )


def test_a_rank_that_holds_the_gil_where_py_spy_may_not_read(cluster):
    cluster.program("import ctypes; told = pollfd('told'); meet(); RANK and ctypes.PyDLL(None).poll(told, 1, -1)")
    cluster.write("bin/py-spy", "#!/bin/sh\necho 'Permission Denied' >&2; exit 1")
    start = "unshare --mount sh -c 'mount --bind bin/py-spy $(which py-spy); exec trampoline --nproc-per-node 2 p.py'"
    cluster.run(f"""
        mkfifo told; {start} & wait_for up0 up1
        until trampoline status --json >json && grep -q "holds the GIL" json; do :; done
        echo >told; wait $!
    """).quiet()
    assert cluster.report("json")["ranks"][1]["where"] == "holds the GIL"


def test_a_collection_while_the_stack_is_read(cluster):
    cluster.use("slow_finalizers")
    line = "srun -N2 -n2 trampoline python p.py & wait_for up0 up1; sleep 3; touch done; wait $!"
    assert cluster.run(line).quiet().column("is_enabled") == [True, True]


def test_reading_the_stack_keeps_no_local_alive(cluster):
    cluster.program("""
        import gc, time, weakref
        from kit import show
        def step():
            batch = set()
            time.sleep(2.5)
            return weakref.ref(batch)
        gc.disable()
        batch = step()
        time.sleep(0.5)
        show(is_freed=batch() is None)
    """)
    assert cluster.run("srun -N2 -n2 trampoline python p.py").quiet().column("is_freed") == [True, True]


def test_asking_never_disturbs_a_rank(job):
    job.use("busy_threads")
    result = job.run("""
        trampoline --nproc-per-node 2 p.py & wait_for up0 up1
        for _ in {1..400}; do kill -URG $(paste up0 up1); sleep 0.005; done
        sleep 2; touch done; wait $!
    """)
    assert len(result.ok().rows) == 2 and "stacks on request" in result.said


@pytest.mark.sample(1)
def test_a_timeout_names_the_absent_rank(cluster, start):
    result = cluster.run(f"{start} --timeout 5 --grace 0 python p.py stuck 2")
    assert result.status == 1 and "failed first" not in result.said
    assert result.said.count("never came to all_reduce") == 1 and "in load_batch" in result.said
    assert [cluster.report()["failure"][key] for key in ("kind", "rank")] == ["timeout", 2]


@pytest.mark.sample(1)
def test_different_collectives(cluster, start):
    result = cluster.run(f"{start} --timeout 5 --grace 0 python p.py differs 2")
    assert result.status == 1 and "ranks called different collectives" in result.said and "broadcast" in result.said


@pytest.mark.sample(1)
def test_a_slow_rank_is_named(cluster, start):
    result = cluster.run(f"{start} python p.py slow 2 & {ASK}; touch go; wait $!").ok()
    assert result.said.startswith("rank 2 on n0") and result.said.count("straggler") == 1
    assert cluster.report()["straggler"]["rank"] == cluster.report("json")["straggler"]["rank"] == 2
    assert "is a straggler" in cluster.read("text")


def test_a_rank_that_saves_checkpoints_is_no_straggler(cluster):
    cluster.use("steps")
    cluster.run(f"{STARTS['gloo']} --report run.json python p.py saves 0").quiet()
    assert cluster.report()["straggler"] is None


@pytest.mark.full
def test_a_rank_whose_worker_thread_lacks_a_core_is_no_straggler(job):
    job.use("starved_worker")
    job.run(f"{job.launch} trampoline python p.py", 180).quiet()


@pytest.mark.parametrize("tasks", ["-n3 trampoline", "--ntasks-per-node=1 trampoline --nproc-per-node 2"])
def test_a_rank_that_outgrows_its_memory(cgroups, tasks):
    cgroups.program(failing(2, "kept = [b'x' * 10_000_000 + bytes([n]) for n in range(200)]"))
    result = cgroups.run(f"srun -N3 --mem=300 {tasks} --grace 0 --report run.json python p.py")
    assert "rank 2" in result.said and "out of memory" in result.said and "the limit is 300 MiB" in result.said
    assert cgroups.report()["ranks"][2]["peak_memory_bytes"] > 200e6


def test_a_plain_sigkill_is_not_out_of_memory(cgroups):
    cgroups.program(failing(2, "os.kill(os.getpid(), 9)"))
    result = cgroups.run(f"{cgroups.launch} --mem=300 trampoline --grace 0 python p.py")
    check_summary(cgroups, result, 2, 137, "SIGKILL")
    assert "memory" not in result.said


# As gdb does, it closes descriptors and exits with 0.
TOOL = """
    #!/usr/bin/env python
    import subprocess, sys
    open(sys.argv[1], "w").write(sys.argv[2])
    subprocess.call(sys.argv[3:])
"""


@pytest.mark.parametrize("start", ["mpiexec -n 3 trampoline", "trampoline --nproc-per-node 3"])
@pytest.mark.sample(1)
def test_wrap(job, start):
    job.write("tool", TOOL)
    job.program(ALL_REDUCE)
    wrap = """--wrap "./tool out.{rank} '\\$(a); {b}'" --wrap-ranks '0, 2'"""
    assert job.run(f"{start} --backend mpi {wrap} python p.py").quiet().column("total") == [6] * 3
    assert {path.name: path.read_text() for path in job.directory.glob("out.*")} == dict.fromkeys(
        ["out.0", "out.2"], "$(a); {b}"
    )
    job.program(failing(2, "sys.exit(3)"))
    check_summary(job, job.run(f"{start} --grace 0 {wrap} python p.py"), 2, 3, "status 3")


def test_wrap_with_strace_and_with_bad_input(job):
    job.program(ALL_REDUCE)
    assert job.run("mpiexec -n 2 trampoline --wrap 'strace -e none -o t{rank}' python p.py").quiet().column(
        "total"
    ) == [3, 3]
    assert "exited with 0" in job.read("t1")
    job.run("mpiexec -n 2 trampoline --wrap absent python p.py").refused("--wrap", "not found", status=127)
    job.run("""trampoline --wrap "gdb 'a" python p.py""").refused("quotes", status=2)
