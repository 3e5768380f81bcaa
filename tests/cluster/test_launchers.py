"""Launchers' quirks. Those that cannot be installed here are played by their documented variables."""

import pytest
from harness import ALL_REDUCE, LIBRARIES, TORCH, check_two_launches, library

# For rank $r of two, on one host. Each variable is one that the platform itself sets.
PLATFORMS = {
    "flux": "FLUX_TASK_RANK=$r FLUX_JOB_SIZE=2 FLUX_TASK_LOCAL_ID=$r FLUX_JOB_ID=ƒ2Yd",
    "pals": "PALS_RANKID=$r PALS_LOCAL_RANKID=$r PALS_APID=a1",
    "jsrun": "JSM_NAMESPACE_RANK=$r JSM_NAMESPACE_SIZE=2 JSM_NAMESPACE_LOCAL_RANK=$r LSB_JOBID=4",
    "mvapich": "MV2_COMM_WORLD_RANK=$r MV2_COMM_WORLD_SIZE=2 MV2_COMM_WORLD_LOCAL_RANK=$r MPIRUN_ID=9",
    "sagemaker": 'SM_HOSTS=\'["login","algo-2"]\' SM_CURRENT_HOST=${hosts[r]}',
}


@pytest.mark.parametrize("name", PLATFORMS)
@pytest.mark.sample(1)
def test_two_ranks_meet_and_reduce(cluster, name):
    cluster.program(ALL_REDUCE)
    size = "--world-size 2" if name == "pals" else ""  # as in the manual: PMI_SIZE comes only with Cray's PMI
    result = cluster.run(f"""
        hosts=(login algo-2)
        for r in 0 1; do
            env {PLATFORMS[name]} trampoline {size} --report report.json python p.py &
        done
        wait
    """).quiet()
    assert result.column("total") == [3, 3]
    assert result.variable("LOCAL_RANK") == ["0", "1"]
    assert f'"launcher": "{name}"' in cluster.read("report.json")


def pods(cluster, line, *each):
    """One wrapper on each node, outside Slurm, with a home of its own. tests/platforms runs real pods."""
    cluster.program(ALL_REDUCE)
    start = "on n0{0} sh -c 'mkdir home{0}; HOME=home{0} {1} trampoline {2} p.py' &"
    return cluster.run("\n".join([*(start.format(index, one, line) for index, one in enumerate(each, 1)), "wait"]))


def test_an_indexed_job_on_the_hosts_network(cluster):
    result = pods(cluster, "--nnodes 2 --master-addr n01", "JOB_COMPLETION_INDEX=0", "JOB_COMPLETION_INDEX=1")
    assert result.quiet().column("total") == [3, 3]
    cluster.run("JOB_COMPLETION_INDEX=1 trampoline --world-size 2 true").refused("MASTER_ADDR", status=2)


def test_kubeflows_variables(cluster):
    pet = "PET_NNODES=2 PET_NPROC_PER_NODE=2 PET_MASTER_ADDR=n01 PET_MASTER_PORT=29500"
    assert pods(cluster, "", *(f"{pet} PET_NODE_RANK={r}" for r in (0, 1))).quiet().column("total") == [10] * 4


@pytest.mark.parametrize("flags", ["", "--master-addr n01", "--rdzv-backend c10d --rdzv-endpoint n01"])
@pytest.mark.sample(1)
def test_several_nodes_in_a_batch_script_with_no_srun(cluster, flags):
    cluster.run(f"sbatch -W -N2 -e err --wrap 'trampoline --nnodes 2 --init-timeout 8 {flags} -- python -c pass'")
    warning, _, error = cluster.read("err").partition("fix: ")
    assert "srun did not start it" in warning and error.count("srun --ntasks-per-node=1") == 2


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
