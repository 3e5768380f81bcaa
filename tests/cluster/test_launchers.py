"""Launchers' quirks. Those that cannot be installed here are played by their documented variables."""

import pytest
from harness import ALL_REDUCE, LIBRARIES, TORCH, check_two_launches, library

# For rank $r of two, on one host.
PLATFORMS = {
    "flux": "FLUX_TASK_RANK=$r FLUX_JOB_SIZE=2 FLUX_TASK_LOCAL_ID=$r FLUX_JOB_ID=ƒ2Yd PMI_RANK=$r PMI_SIZE=2",
    "pals": "PALS_RANKID=$r PALS_LOCAL_RANKID=$r PMI_RANK=$r PMI_SIZE=2 PALS_APID=a1",
    "jsrun": "JSM_NAMESPACE_RANK=$r JSM_NAMESPACE_SIZE=2 JSM_NAMESPACE_LOCAL_RANK=$r LSB_JOBID=4",
    "mvapich": "MV2_COMM_WORLD_RANK=$r MV2_COMM_WORLD_SIZE=2 MV2_COMM_WORLD_LOCAL_RANK=$r MPIRUN_ID=9",
    "kubeflow": "PET_NODE_RANK=$r PET_NNODES=2 PET_NPROC_PER_NODE=auto PET_MASTER_ADDR=login PET_MASTER_PORT=29500",
    "kubernetes": "JOB_COMPLETION_INDEX=$r TRAMPOLINE_WORLD_SIZE=2 MASTER_ADDR=login",
    "sagemaker": 'SM_HOSTS=\'["login","algo-2"]\' SM_CURRENT_HOST=${hosts[r]}',
}


@pytest.mark.parametrize("name", PLATFORMS)
@pytest.mark.sample(1)
def test_two_ranks_meet_and_reduce(cluster, name):
    cluster.program(ALL_REDUCE)
    result = cluster.run(f"""
        hosts=(login algo-2)
        for r in 0 1; do
            env {PLATFORMS[name]} trampoline --no-mpi-init --report report.json python p.py &
        done
        wait
    """).quiet()
    assert result.column("total") == [3, 3]
    assert result.variable("LOCAL_RANK") == ["0", "0" if name == "kubeflow" else "1"]  # torchrun's nodes are its agents
    assert f'"launcher": "{name}"' in cluster.read("report.json")


def pods(cluster, *each):
    """One wrapper on each node, outside Slurm, with a home of its own. Each gives its host name and variables."""
    cluster.program(ALL_REDUCE)
    start = "on n0{0} sh -c 'hostname {1}; mkdir home{0}; HOME=home{0} {2} trampoline python p.py' &"
    return cluster.run("\n".join([*(start.format(index, *pod) for index, pod in enumerate(each, 1)), "wait"]))


def test_an_indexed_job_on_the_hosts_network(cluster):
    each = [(f"n0{r + 1}", f"JOB_COMPLETION_INDEX={r} TRAMPOLINE_WORLD_SIZE=2 MASTER_ADDR=n01") for r in (0, 1)]
    assert pods(cluster, *each).quiet().column("total") == [3, 3]
    cluster.run("JOB_COMPLETION_INDEX=1 trampoline --world-size 2 true").refused("MASTER_ADDR", status=2)


@pytest.mark.full
def test_a_jobset_with_several_replicas(cluster):
    cluster.program(ALL_REDUCE)
    result = cluster.run("""
        for pod in 1-1 0-0 1-0 0-1; do
            node=n0$((${pod%-*} + 1))
            ip -n $node address add 10.77.0.2${pod/-/}/24 dev eth0
            echo "10.77.0.2${pod/-/} js-w-$pod.js.default.svc js-w-$pod" | tee -a $CLUSTER_DIR/hosts.n0? >/dev/null
            on $node sh -c "hostname js-w-$pod; JOB_COMPLETION_INDEX=${pod#*-} trampoline --world-size 4 python p.py" &
        done
        wait
    """).quiet()
    assert result.column("total") == [10] * 4
    assert result.column("host") == ["js-w-0-0", "js-w-0-1", "js-w-1-0", "js-w-1-1"]


@pytest.mark.full
def test_kubeflow_with_workers_only(cluster):
    pet = "PET_RDZV_BACKEND=c10d PET_RDZV_ENDPOINT=n01:29400 PET_RDZV_ID=job PET_NNODES=2:2 PET_NPROC_PER_NODE=2"
    assert pods(cluster, ("n01", pet), ("n02", pet)).quiet().column("total") == [10] * 4


def test_full_host_names_and_no_slurmd_nodename(cluster):
    cluster.write("task.sh", "hostname $SLURMD_NODENAME.site.test; exec env -u SLURMD_NODENAME trampoline true")
    cluster.run("srun -N2 -n3 unshare --uts sh task.sh").quiet()


def test_a_master_addr_from_enroots_hook(cluster):
    cluster.write("hosts", "n02\nn01\n")
    cluster.run("MASTER_ADDR=n01 SLURM_HOSTFILE=hosts srun -n2 -m arbitrary trampoline true").refused("enroot")


@pytest.mark.parametrize("clear", ["env -i PATH=$PATH", "timeout 60 env -i PATH=$PATH"])
def test_a_cleared_environment(cluster, clear):
    assert cluster.run(f"srun -N2 -n2 {clear} trampoline true").ok().said.count("runs as a world of one") == 2


def test_torchruns_that_know_node_0_by_different_names(cluster):
    """As TorchX starts them."""
    cluster.program(ALL_REDUCE)
    torchrun = "torchrun --nnodes 2 --node-rank $r --rdzv-endpoint ${names[r]}:29500 -m trampoline -- python p.py"
    script = f"names=(localhost n01); for r in 0 1; do on n0$((r + 1)) {torchrun} & done; wait"
    assert cluster.run(script, 240).column("total") == [3, 3]


def test_an_outer_torchrun_restarts_after_one_node_fails(cluster):
    cluster.program(f"""{TORCH}
is_first_attempt = not os.path.exists("failed")
dist.barrier()
if is_first_attempt and RANK == 1:
    mark("failed"); os.kill(os.getppid(), 9)
time.sleep(600 * is_first_attempt)
{ALL_REDUCE}""")
    torchrun = "torchrun --nnodes 2 --max-restarts 1 --rdzv-backend c10d --rdzv-endpoint n01 --no-python"
    command = f"srun -N2 -n2 {torchrun} trampoline --grace 60 python p.py"
    assert cluster.run(command, 240, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1").ok().column("total") == [3, 3]


@pytest.mark.parametrize("launcher", ["srun", "torchrun", *LIBRARIES])
@pytest.mark.sample(1)
def test_two_launches_at_once(cluster, launcher):
    mpi = library(launcher if launcher in LIBRARIES else "mpich")
    start = {"srun": "srun -N2 -n3 --overlap", "torchrun": "torchrun --standalone --nproc-per-node 3 --no-python"}
    check_two_launches(cluster, start.get(launcher, mpi.over_rsh), **mpi.env)
