"""Launchers that cannot be installed here, against their documented variables."""

import pytest
from harness import ALL_REDUCE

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
