"""Launchers that cannot be installed here, against their documented variables."""

import pytest

from trampoline.errors import LaunchError
from trampoline.launchers.detect import identify
from trampoline.launchers.process import Context
from trampoline.options import Options
from trampoline.rendezvous.endpoint import locate

STEP = (
    "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 SLURM_LOCALID=0 "
    "SLURM_STEP_NODELIST=n[1-2] SLURMD_NODENAME=n2"
)


def who(variables, host="localhost", **options):
    return identify(Context(dict(pair.split("=", 1) for pair in variables.split()), host), Options(**options))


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
    ],
)
def test_precedence(variables, expected):
    identity = who(variables)
    assert (identity.launcher, identity.rank, identity.size) == expected


def test_launcher_overrules_detection():
    both = f"{STEP} OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4"
    assert who(both, launcher="slurm").rank == 1
    assert who(both, launcher="none").size == 1
    with pytest.raises(LaunchError, match="FLUX_TASK_RANK"):
        who(both, launcher="flux")


def test_pals_without_a_size():
    assert who("PALS_RANKID=5 PALS_LOCAL_RANKID=1", world_size=8).local_rank == 1
    with pytest.raises(LaunchError, match="--world-size"):
        who("PALS_RANKID=5 PALS_LOCAL_RANKID=1")


def test_hydras_pmi_port_gives_no_size():
    assert who("PMI_ID=2 PMI_PORT=login:42331 MPI_LOCALRANKID=0", world_size=3).rank == 2


def test_an_indexed_job_looks_for_pod_0(monkeypatch):
    monkeypatch.setattr("socket.getfqdn", lambda name: f"{name}.workers.default.svc")
    assert who("JOB_COMPLETION_INDEX=3", "train-3", world_size=4).coordinator_host == "train-0.workers.default.svc"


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
    with pytest.raises(LaunchError, match=words):
        who(variables, **options)


def test_a_launch_without_an_id_is_refused():
    identity = who("PMI_RANK=0 PMI_SIZE=2 MPI_LOCALRANKID=0 SLURM_JOB_ID=7")
    with pytest.raises(LaunchError, match="--rdzv-id"):
        locate(identity, Options(), None, ["/shared"])
    assert locate(identity, Options(rdzv_id="mine"), None, ["/shared"]).is_coordinator
