"""torchrun lines as people write them for several nodes."""

import pytest
from harness import ALL_REDUCE, BARE, library

SRUN = "srun -N2 --ntasks-per-node=1"
DRY = "trampoline --dry-run --nproc-per-node 2"


def layout(result):
    return [(row["host"], row["env"]["LOCAL_RANK"], row["env"]["GROUP_RANK"]) for row in result.rows]


TWO_BY_TWO = [("n01", "0", "0"), ("n01", "1", "0"), ("n02", "0", "1"), ("n02", "1", "1")]


def test_all_addresses_together(cluster):
    cluster.program(ALL_REDUCE.replace("if not dist.is_initialized():", "if True:"))
    addresses = "--master_addr n01 --master_port 29400 --rdzv_endpoint n01:29400 --rdzv_backend c10d --rdzv_id $RANDOM"
    result = cluster.run(
        f"{SRUN} bash -c 'trampoline --nnodes 2 --nproc_per_node 2 {addresses} p.py'", timeout=180
    ).quiet()
    assert result.column("total") == [10] * 4 and result.column("host") == ["n01", "n01", "n02", "n02"]
    assert {(env["MASTER_ADDR"], env["MASTER_PORT"]) for env in result.column("env")} == {("n01", "29400")}


def test_roles_that_differ_prefix_their_lines(cluster):
    cluster.program("print(os.environ['ROLE_RANK'], os.environ['ROLE_WORLD_SIZE'])")
    result = cluster.run(f"""{SRUN} sh -c '{BARE} --nproc-per-node 2 --role "$(hostname -s):" --tee 3 p.py'""").quiet()
    assert sorted(result.out.splitlines()) == [f"[n0{node}:{rank}]:{rank} 2" for node in (1, 2) for rank in (0, 1)]


@pytest.mark.parametrize(
    "flags, notice",
    [
        ("--nnodes 2 --node-rank 0 --master-addr n01", "--node-rank"),
        ("--nnodes 2 --rdzv-backend c10d --rdzv-endpoint localhost:29400", "'localhost' does not lead to rank 0"),
        ("--master-addr login", "'login' does not lead to rank 0"),
    ],
)
def test_the_launchers_layout_holds_with_one_notice(cluster, flags, notice):
    result = cluster.run(f"{SRUN} {DRY} {flags} true").ok()
    assert layout(result) == TWO_BY_TWO and result.said.count("warning") == 1 and notice in result.said
    assert set(result.variable("MASTER_ADDR")) <= {"n01", "10.77.0.11"}


@pytest.mark.parametrize(
    "start", [f"{SRUN} {DRY} --nnodes 3", f"{SRUN} {DRY} --standalone", f"srun -n1 {DRY} --nnodes 2 --master-addr n01"]
)
def test_nnodes_that_is_not_the_steps(cluster, start):
    cluster.run(f"{start} true").refused("--nnodes is", status=2)


def test_one_step_for_each_node(cluster):
    cluster.write(
        "job.sh",
        f"""
        for node in 0 1; do srun -N1 -n1 -r$node {DRY} --nnodes 2 --node-rank $node --master-addr n01 true & done
        wait
        """,
    )
    assert layout(cluster.run("salloc -Q -N2 bash job.sh").ok()) == TWO_BY_TWO


@pytest.mark.parametrize("nproc, local_size, warnings", [("4", 16, 1), ("gpu", 4, 0)])
def test_several_tasks_on_a_node(cluster, nproc, local_size, warnings):
    start = f"srun -N2 --ntasks-per-node=4 env CUDA_VISIBLE_DEVICES=0,1,2,3 {DRY} --nproc-per-node {nproc} true"
    result = cluster.run(start).ok()
    assert result.variable("LOCAL_RANK") == [str(rank) for rank in range(local_size)] * 2
    assert result.column("gpu") == [0, 1, 2, 3] * (local_size // 2)
    assert result.said.count("--ntasks-per-node") == result.said.count("starts --nproc-per-node") == warnings


def test_threads_and_cores_follow_each_ranks_share(cluster):
    result = cluster.run(f"srun -n1 -c8 {DRY} true && srun -n1 taskset -c 0,1 {DRY} --bind cores true").quiet()
    assert sorted(zip(result.variable("OMP_NUM_THREADS"), map(str, result.column("cpus")), strict=True)) == [
        ("1", "0"),
        ("1", "1"),
        ("4", "None"),
        ("4", "None"),
    ]


@pytest.mark.parametrize("name", ["mpich", "openmpi5"])
@pytest.mark.full
def test_under_mpirun(cluster, name):
    cluster.program(ALL_REDUCE)
    mpi = library(name)
    start = mpi.over_rsh.replace("n01:2", "n01:1").replace("-n 3", "-n 2")
    assert (
        cluster.run(f"{start} trampoline --nproc-per-node 2 p.py", timeout=180, **mpi.env).quiet().column("total")
        == [10] * 4
    )


@pytest.mark.parametrize(
    "line",
    [
        "trampoline --nnodes 2 --nproc-per-node 2 --node-rank $node --master-addr n01 p.py",
        "trampoline --nnodes 2 --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint n02 --rdzv-id 1 p.py",
        "env PET_NNODES=2:2 PET_NPROC_PER_NODE=2 PET_RDZV_BACKEND=c10d PET_RDZV_ENDPOINT=n01 trampoline python p.py",
        "env PET_NNODES=2 PET_NPROC_PER_NODE=2 PET_NODE_RANK=$node PET_MASTER_ADDR=n01 trampoline -- python p.py",
    ],
    ids=["static", "c10d", "kubeflow-workers-only", "kubeflow"],
)
@pytest.mark.sample(1)
def test_without_a_launcher(cluster, line):
    cluster.program(ALL_REDUCE)
    result = cluster.run(f"for node in 1 0; do on n0$((node + 1)) {line} & done; wait $! && wait", timeout=180)
    assert result.quiet().column("total") == [10] * 4
    assert [env["LOCAL_RANK"] for env in result.column("env")] == ["0", "1"] * 2
