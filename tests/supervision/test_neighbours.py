"""What shares a task, a node or a port with a job is left alone, and odd surroundings do not break it."""

import gzip

import pytest
from harness import ALL_REDUCE, TORCH, failing

FIRST_ATTEMPT = 'os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"'


@pytest.mark.parametrize("streams", ["", "2>&1"])
def test_a_compressed_log_outlives_a_failure(site, streams):
    """It is slow to finish, and Slurm kills what is left on a node once the last task there has ended."""
    site.program(failing(1, "sys.exit(3)"))
    task = f"exec trampoline --grace 0 python p.py > >((cat; sleep 0.3) | gzip >log$$.gz) {streams}"
    assert site.run(f"{site.launch} bash -c '{task}'").status == 3
    logs = "".join(gzip.decompress(path.read_bytes()).decode() for path in site.directory.glob("log*.gz"))
    assert logs.count("unflushed") == 3 and logs.count("failed first") == bool(streams)


def test_a_filter_that_a_sidecar_keeps_open_holds_no_task(job):
    job.program("show()")
    result = job.run("""
        (exec > >(cat); sleep 600 & echo $! >sidecar; exec trampoline --nproc-per-node 2 p.py)
        status=$?; kill $(<sidecar); exit $status
    """)
    assert len(result.quiet().rows) == 2


def test_a_sidecar_and_its_orphans_outlive_a_restart(job):
    job.program(f"""
        import subprocess
        if {FIRST_ATTEMPT}:
            subprocess.run(f"sleep 600 & echo $! >orphan{{RANK}}", shell=True)
            meet(); wait_for("adopted"); sys.exit(3)
        alive = lambda name: os.path.exists(f"/proc/{{open(name).read().strip()}}")
        show(alive=[alive(name) for name in ("sidecar", "adopted", f"orphan{{RANK}}")])
    """)
    job.write("sidecar.sh", "until [ -e up0 ]; do sleep 0.02; done; (sleep 600 & echo $! >adopted); exec sleep 600")
    result = job.run("""
        (sh sidecar.sh & echo $! >sidecar; exec trampoline --nproc-per-node 2 --max-restarts 1 p.py) >out
        status=$?; kill $(<sidecar) $(<adopted); cat out; exit $status
    """)
    assert result.ok().column("alive") == [[True, True, False]] * 2


def test_a_sidecars_signal_reaches_the_ranks(job):
    job.program("signal.signal(signal.SIGUSR1, lambda *_: (show(), sys.exit())); meet(); time.sleep(30)")
    script = "(wait_for up0 up1; kill -USR1 $$; sleep 1) & exec trampoline --nproc-per-node 2 p.py"
    assert len(job.run(script).quiet().rows) == 2


@pytest.mark.parametrize("start", ["trampoline --nproc-per-node 2", "mpiexec -n 2 trampoline"])
@pytest.mark.sample(1)
def test_two_launches_with_one_master_port(cluster, start):
    """The first launch's rank 1 and the second's rank 0 are late, so the other two would meet."""
    cluster.program(f"""{TORCH}
value = int(sys.argv[1])
mark(f"up{{value}}"); wait_for("up1", "up100")
time.sleep(3 * (RANK == (value == 1)))
dist.init_process_group("gloo")
total = torch.tensor([value]); dist.all_reduce(total); show(total=total.item())""")
    flag = "--master-port 29500" if "nproc" in start else ""
    result = cluster.run(
        f"{start} {flag} python p.py 1 & {start} {flag} python p.py 100 && wait $!", MASTER_PORT="29500"
    )
    assert sorted(result.ok().column("total")) == [2, 2, 200, 200]
    assert result.said.count("has the MASTER_PORT") == 1


def test_two_launches_on_two_nodes_with_one_master_port(cluster):
    """The second launch's node 1 comes before the first's."""
    cluster.program(
        ALL_REDUCE.replace("dist.get_rank() + 1", "int(sys.argv[1])").replace("not dist.is_initialized()", "1")
    )
    line = "trampoline --nnodes 2 --master-addr n01 --master-port 29500 --init-timeout 30 --node-rank"
    result = cluster.run(f"""
        on n01 {line} 0 p.py 1 & sleep 1
        on n02 {line} 1 p.py 100 & on n01 {line} 0 p.py 100 & sleep 1
        on n02 {line} 1 p.py 1; wait
    """)
    assert sorted(result.column("total")) == [2, 2, 200, 200]


def test_two_machines_with_one_host_name(cluster):
    cluster.program(ALL_REDUCE)
    line = "trampoline --nnodes 2 --node-rank $rank --master-addr 10.77.0.11 p.py"
    result = cluster.run(f'for rank in 0 1; do on n0$((rank + 1)) sh -c "hostname twin; {line}" & done; wait')
    assert result.quiet().column("total") == [3, 3]


def test_64_ranks_under_a_low_limit_on_files(job):
    job.program("meet(); show()")
    assert len(job.run("ulimit -n 256; trampoline --nproc-per-node 64 p.py", 240).quiet().rows) == 64


def test_a_limit_on_files_that_is_too_low(job):
    job.run("ulimit -n 40; trampoline --nproc-per-node 20 --no-python sleep 1").refused("Too many open", "ulimit -n")


@pytest.mark.parametrize("start", ["trampoline --nproc-per-node 2 --tee 3", "trampoline --watch"])
def test_a_start_with_closed_streams(job, start):
    job.program(f"{TORCH}print('text'); dist.barrier(); mark(f'done{{RANK}}')")
    job.run(f"{start} python p.py <&- >&-").quiet()
    assert job.read("done0")


def test_the_longest_node_timeout(cluster):
    cluster.program("show()")
    assert len(cluster.run(f"{cluster.launch} trampoline --node-timeout 2000000 python p.py").quiet().rows) == 3
