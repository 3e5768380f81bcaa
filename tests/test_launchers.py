"""Launchers that cannot be installed here, against their documented variables."""

import pytest
from harness import ALL_REDUCE

from trampoline.errors import Problem
from trampoline.launchers.detect import identify
from trampoline.launchers.process import Context
from trampoline.options import Options

STEP = (
    "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 SLURM_LOCALID=0 "
    "SLURM_STEP_NODELIST=n[1-2] SLURMD_NODENAME=n2"
)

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


def who(variables, host="localhost", **options):
    return identify(Context(dict(pair.split("=", 1) for pair in variables.split()), host), Options(**options))


@pytest.mark.parametrize("name", PLATFORMS)
def test_two_ranks_meet_and_reduce(cluster, name):
    cluster.program(ALL_REDUCE)
    result = cluster.run(f"""
        hosts=(login algo-2)
        for r in 0 1; do
            env {PLATFORMS[name]} trampoline --no-mpi-init --report report.json python p.py &
        done
        wait
    """).quiet()
    assert result.column("total") == [3, 3] and result.variable("LOCAL_RANK") == ["0", "1"]
    assert f'"launcher": "{name}"' in cluster.read("report.json")


@pytest.mark.parametrize(
    "variables, expected",
    [
        (STEP, ("slurm", 1, 2)),
        (f"{STEP} OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4", ("openmpi", 3, 4)),
        (f"{STEP} PALS_RANKID=1 PMI_RANK=1 PMI_SIZE=2", ("slurm", 1, 2)),
        (f"{STEP} RANK=0 WORLD_SIZE=9", ("slurm", 1, 2)),
        (f"{STEP} RANK=5 WORLD_SIZE=8 TORCHELASTIC_RUN_ID=none", ("torchrun", 5, 8)),
        (f"{STEP} SLURM_STEP_ID=-5", ("none", 0, 1)),
        (f"{STEP} SLURM_STEP_ID=-6", ("none", 0, 1)),
        (f"{STEP} SLURM_STEP_ID=4294967290", ("none", 0, 1)),
        ("OMPI_MCA_plm_slurm_args=x HYDRA_BOOTSTRAP=slurm", ("none", 0, 1)),
        ("PET_NODE_RANK=1 PET_NNODES=2 RANK=1 WORLD_SIZE=16", ("kubeflow", 1, 2)),
        ("PMI_ID=2 MPI_LOCALRANKID=0 PMI_SIZE=3", ("hydra", 2, 3)),
    ],
)
def test_precedence(variables, expected):
    identity = who(variables)
    assert (identity.launcher, identity.rank, identity.size) == expected


def test_launcher_overrules_detection():
    both = f"{STEP} OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4"
    assert who(both, launcher="slurm").rank == 1
    assert who(both, launcher="none").size == 1
    with pytest.raises(Problem, match="FLUX_TASK_RANK"):
        who(both, launcher="flux")


def test_pals_without_a_size():
    assert who("PALS_RANKID=5 PALS_LOCAL_RANKID=1", world_size=8).local_rank == 1
    with pytest.raises(Problem, match="--world-size"):
        who("PALS_RANKID=5 PALS_LOCAL_RANKID=1")


def test_an_indexed_job_looks_for_pod_0(monkeypatch):
    monkeypatch.setattr("socket.getfqdn", lambda name: f"{name}.workers.default.svc")
    assert who("JOB_COMPLETION_INDEX=3", "train-3", world_size=4).hub_host == "train-0.workers.default.svc"


@pytest.mark.parametrize(
    "variables, options, words",
    [
        ("RANK=x WORLD_SIZE=2", {}, "RANK is 'x'"),
        ("RANK=2 WORLD_SIZE=2", {}, "outside a world of 2"),
        ("RANK=0 WORLD_SIZE=0", {}, "WORLD_SIZE is '0'"),
        ("RANK=0 WORLD_SIZE=99999999999", {}, "from 1 to 1048576"),
        (STEP, {"world_size": 3}, "SLURM_STEP_NUM_TASKS is 2"),
        ("", {"rank": 1}, "--world-size"),
        ("SM_HOSTS=algo-1 SM_CURRENT_HOST=algo-1", {}, "JSON list"),
    ],
)
def test_bad_identities(variables, options, words):
    with pytest.raises(Problem, match=words):
        who(variables, **options)
