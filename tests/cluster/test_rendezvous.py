"""Each rendezvous across nodes, and torchrun as the outer launcher."""

import shutil

import pytest
from harness import ALL_REDUCE, LIBRARIES, library

NOT_SHARED = "--chdir /proc env HOME=/proc"  # neither the working directory nor the home directory takes a file


def by_hand(command):
    """Three processes on two nodes, with no launcher. `$rank` is 0, 1 or 2."""
    return f"""
        rank=0
        for node in n01 n02 n02; do
            on $node {command} & pids+=($!)
            rank=$((rank + 1))
        done
        for pid in ${{pids[@]}}; do wait $pid || status=$?; done
        (exit ${{status:-0}})
    """


def check(result):
    assert result.column("total") == [6] * 3
    assert result.variable("RANK") == ["0", "1", "2"]
    assert sorted(result.variable("LOCAL_WORLD_SIZE")) == ["1", "2", "2"]


@pytest.fixture(autouse=True)
def program(cluster):
    cluster.program(ALL_REDUCE)


@pytest.mark.parametrize("flags", ["--rdzv-backend static", "--no-dist-init"])
@pytest.mark.sample(1)
def test_static(cluster, flags):
    command = f"trampoline {flags} --rdzv_endpoint n01:29500 --rank $rank --world-size 3 -- python p.py"
    result = cluster.run(by_hand(command)).quiet()
    check(result)
    assert result.variable("MASTER_ADDR") == ["n01"] * 3 and result.variable("MASTER_PORT") == ["29500"] * 3


def test_ranks_from_plain_variables(cluster):
    command = "env RANK=$rank WORLD_SIZE=3 MASTER_ADDR=n01 MASTER_PORT=23456 trampoline python p.py"
    check(cluster.run(by_hand(command)).quiet())


@pytest.mark.parametrize("command", ["python p.py", "env python p.py"])
@pytest.mark.sample(1)
def test_c10d_assigns_ranks(cluster, command):
    options = "--rdzv-backend c10d --rdzv-endpoint n02:29400 --rdzv-id run7 --world-size 3 --rdzv-conf join_timeout=90"
    result = cluster.run(by_hand(f"trampoline {options} -- {command}")).ok()
    check(result)
    assert result.variable("TORCHELASTIC_RUN_ID") == ["run7"] * 3 and not result.said


@pytest.mark.full
def test_c10d_keeps_a_launchers_ranks(cluster):
    result = cluster.run("srun -n3 -w n03,n01,n01 -m arbitrary trampoline --rdzv-backend c10d python p.py").quiet()
    check(result)
    assert result.variable("SLURM_PROCID") == ["0", "1", "2"]


@pytest.mark.full
def test_c10d_under_mpirun(cluster):
    check(cluster.run(f"{library('mpich').over_rsh} trampoline --rdzv-backend c10d python p.py").quiet())


def test_c10d_that_stays_short_of_ranks(cluster):
    command = "on n01 trampoline --rdzv-backend c10d --rdzv-endpoint n01 --world-size 2 --init-timeout 5 true"
    cluster.run(command).refused("did not gather 2 ranks within 5 s")


@pytest.mark.full
def test_etcd(cluster):
    if not shutil.which("etcd"):
        pytest.skip("etcd is not installed")
    url = "http://10.77.0.1:2379"
    options = "--rdzv-backend etcd-v2 --rdzv-endpoint login:2379 --rdzv-id $id --world-size 3 --init-timeout 60"
    script = f"""
        etcd --enable-v2 --listen-client-urls {url} --advertise-client-urls {url} &>$id.log & etcd=$!
        until grep -qs 'ready to serve' $id.log; do sleep 0.1; done
        {by_hand(f"trampoline {options} python p.py")}
        status=$?; kill $etcd; exit $status
    """
    result = cluster.run(script, timeout=150, id="first")
    if "did not gather" in result.said:  # torch's handler can hang on a loaded machine
        result = cluster.run(script, timeout=150, id="second")
    check(result.ok())


def test_an_unknown_rendezvous(cluster):
    command = "trampoline --rdzv-backend zookeeper --rdzv-endpoint login:1 true"
    cluster.run(command).refused("no rendezvous named 'zookeeper'", "c10d", "file")


@pytest.mark.parametrize("name", LIBRARIES)
@pytest.mark.sample(1)
def test_mpi_needs_no_shared_directory(cluster, name):
    mpi = library(name)
    command = f"env {NOT_SHARED} trampoline --rdzv-backend mpi python $PWD/p.py"
    check(cluster.run(f"{mpi.over_rsh} {command}", **mpi.env).quiet())


def test_mpi_under_srun_is_watched(cluster):
    cluster.program("sys.exit(3) if RANK == 2 else time.sleep(100)")
    result = cluster.run("srun -N2 -n3 --mpi=pmi2 trampoline --rdzv-backend mpi --no-dist-init --grace 0 python p.py")
    assert result.status == 3 and "rank 2 on n02 failed first" in result.said


def test_an_endpoint_needs_no_shared_directory(cluster):
    start = f"{library('mpich').over_rsh} env {NOT_SHARED} TRAMPOLINE_SECRET=word trampoline"
    check(cluster.run(f"{start} --rdzv-endpoint n01 python $PWD/p.py").quiet())
    assert "cannot post rank 0's address" in cluster.run(f"{start} --init-timeout 3 true").said


@pytest.mark.full
def test_file_again_after_a_crash(cluster):
    """The first run dies in the rendezvous, and leaves its file behind."""
    options = "--rdzv-backend file --rdzv-endpoint shared/meet --world-size 3"
    result = cluster.run(f"""
        mkdir shared
        on n03 trampoline {options} --rank 0 true & first=$!
        until ls shared/meet* &>/dev/null; do sleep 0.02; done
        {{ kill -9 $(cat /proc/$first/task/*/children) $first; wait $first; }} 2>/dev/null
        ls shared/meet* >stale
        for run in 1 2; do pids=(); {by_hand(f"trampoline {options} --rank $rank python p.py")} done
    """).quiet()
    assert result.column("total") == [6] * 6
    assert cluster.read("stale") and not list((cluster.directory / "shared").iterdir())


def test_file_under_srun(cluster):
    check(cluster.run("srun -N2 -n3 trampoline --rdzv-backend file --rdzv-endpoint $PWD python p.py").quiet())


@pytest.mark.parametrize(
    "rendezvous, flags",
    [
        ("--node-rank $SLURM_NODEID --master-addr n01", ""),
        ("--node-rank $SLURM_NODEID --master-addr n01", "--no-dist-init"),
        ("--rdzv-backend c10d --rdzv-endpoint n01:29400 --rdzv-id 5", ""),
    ],
)
@pytest.mark.sample(1)
def test_torchrun_as_the_outer_launcher(cluster, rendezvous, flags):
    torchrun = f"torchrun --nnodes 2 --nproc-per-node $((SLURM_NODEID + 1)) {rendezvous} --no-python"
    result = cluster.run(f"srun -N2 -n2 --mpi=pmi2 bash -c '{torchrun} trampoline {flags} -- python p.py'", 240).ok()
    check(result)
    assert result.variable("NODE_RANK") == result.variable("GROUP_RANK") and not result.said
