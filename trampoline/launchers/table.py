"""One row for each launcher, in the order in which they usually nest: innermost first."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace

from ..errors import LaunchError
from . import kubernetes, slurm
from .identity import Identity
from .process import Context

ONE_RANK_A_POD = (
    "PET_NPROC_PER_NODE asks for several ranks in each pod, but this command runs once.\n"
    "fix: unless it starts them itself, pass --no-python"
)


@dataclass(frozen=True)
class Launcher:
    """What a launcher sets, and how it behaves.

    Each text field lists names, separated by spaces. Of a field's variables, the first that is set counts.
    """

    name: str
    marker: str  # all of these are set where this launcher ran
    rank: str = ""
    size: str = ""
    local_rank: str = ""
    local_size: str = ""
    key: str = ""  # together, these tell one launch from another
    master: str = ""  # a host that reaches rank 0
    daemons: str = ""  # the programs that start its ranks
    pmi: str | None = None
    refine: Callable[[Identity, Context], Identity] | None = None  # reads what the variables above cannot say
    is_hpc: bool = False  # its nodes tend to share directories, and no address translation stands between them
    sets_torch_variables: bool = False  # it has set RANK, MASTER_ADDR and the rest, and they stay as they are
    kills_on_signal_exit: bool = False  # a task that dies of a signal has the others killed at once
    gives_index_alone: bool = False  # it sets no size; a user may set the variable in `size`


def _hydra(identity: Identity, context: Context) -> Identity:
    """Finds a key for MPICH's Hydra, which publishes no id. Its proxies all call one "--control-port login:45163"."""
    proxy = next((one.argv for one in context.lineage if one.argv and "hydra_pmi_proxy" in one.argv[0]), ())
    if "--control-port" in proxy[:-1]:
        return replace(identity, key=proxy[proxy.index("--control-port") + 1])
    return identity


def _kubeflow(identity: Identity, context: Context) -> Identity:
    """Warns where the job asks for several ranks in a pod."""
    if context.env.get("PET_NPROC_PER_NODE", "1").strip() in ("1", "auto"):
        return identity
    return replace(identity, warning=ONE_RANK_A_POD)


def _openmpi(identity: Identity, context: Context) -> Identity:
    """Finds rank 0 on SageMaker, whose nodes share no directory. Its mpirun exports the variables of rank 0's node."""
    return replace(identity, coordinator_host=context.env.get("SM_CURRENT_HOST", "").strip() or None)


def _sagemaker(identity: Identity, context: Context) -> Identity:
    """The rank is this host's place in the list of hosts."""
    try:
        hosts = [str(host) for host in json.loads(context.env["SM_HOSTS"])]  # '["algo-1","algo-2"]'
        rank = hosts.index(context.env["SM_CURRENT_HOST"].strip())
    except (ValueError, TypeError):
        cause = f"SM_HOSTS {context.env['SM_HOSTS'][:200]!r} is not a JSON list that holds SM_CURRENT_HOST."
        raise LaunchError(cause, "leave both as SageMaker sets them", 2) from None
    sources = {"rank": "SM_CURRENT_HOST", "size": "SM_HOSTS"}
    return replace(identity, rank=rank, size=len(hosts), coordinator_host=hosts[0], sources=sources)


LAUNCHERS = (
    Launcher(
        "torchrun",
        marker="TORCHELASTIC_RUN_ID RANK",
        rank="RANK",
        size="WORLD_SIZE",
        local_rank="LOCAL_RANK",
        local_size="LOCAL_WORLD_SIZE",
        key="TORCHELASTIC_RUN_ID MASTER_PORT",  # nodes may differ in MASTER_ADDR, and in their restart counts
        master="MASTER_ADDR",
        daemons="torchrun torch.distributed.run torch.distributed.launch trampoline",
        sets_torch_variables=True,
    ),
    Launcher(
        "openmpi",
        marker="OMPI_COMM_WORLD_RANK",
        rank="OMPI_COMM_WORLD_RANK",
        size="OMPI_COMM_WORLD_SIZE",
        local_rank="OMPI_COMM_WORLD_LOCAL_RANK",
        local_size="OMPI_COMM_WORLD_LOCAL_SIZE",
        key="PMIX_NAMESPACE OMPI_MCA_ess_base_jobid OMPI_MCA_orte_hnp_uri",
        daemons="orted orterun prted prterun prte mpirun mpiexec mpirun.openmpi mpiexec.openmpi",
        pmi="pmix",
        refine=_openmpi,
        is_hpc=True,
    ),
    Launcher(
        "mvapich",
        marker="MV2_COMM_WORLD_RANK",
        rank="MV2_COMM_WORLD_RANK",
        size="MV2_COMM_WORLD_SIZE",
        local_rank="MV2_COMM_WORLD_LOCAL_RANK",
        local_size="MV2_COMM_WORLD_LOCAL_SIZE",
        key="MPIRUN_ID",
        daemons="mpispawn hydra_pmi_proxy",
        pmi="pmi",
        refine=_hydra,
        is_hpc=True,
        kills_on_signal_exit=True,
    ),
    Launcher(
        "hydra",
        marker="MPI_LOCALRANKID",
        rank="PMI_RANK PMI_ID",
        size="PMI_SIZE",
        local_rank="MPI_LOCALRANKID",
        local_size="MPI_LOCALNRANKS",
        key="I_MPI_HYDRA_UUID",
        daemons="hydra_pmi_proxy",
        pmi="pmi",
        refine=_hydra,
        is_hpc=True,
        kills_on_signal_exit=True,
    ),
    Launcher(
        "flux",
        marker="FLUX_TASK_RANK",
        rank="FLUX_TASK_RANK",
        size="FLUX_JOB_SIZE",
        local_rank="FLUX_TASK_LOCAL_ID",
        key="FLUX_JOB_ID",
        daemons="flux-shell",
        pmi="pmi",
        is_hpc=True,
    ),
    Launcher(
        "jsrun",
        marker="JSM_NAMESPACE_RANK",
        rank="JSM_NAMESPACE_RANK",
        size="JSM_NAMESPACE_SIZE",
        local_rank="JSM_NAMESPACE_LOCAL_RANK",
        local_size="JSM_NAMESPACE_LOCAL_SIZE",
        key="LSB_JOBID PMIX_NAMESPACE",
        daemons="jsmd",
        pmi="pmix",
        is_hpc=True,
    ),
    Launcher(
        "slurm",
        marker="SLURM_STEP_NUM_TASKS",
        rank="SLURM_PROCID",
        size="SLURM_STEP_NUM_TASKS",
        local_rank="SLURM_LOCALID",
        key="SLURM_JOB_ID SLURM_STEP_ID SLURM_RESTART_COUNT",
        refine=slurm.refine,
        is_hpc=True,
    ),
    Launcher(
        "pals",
        marker="PALS_RANKID",
        rank="PALS_RANKID",
        size="PMI_SIZE WORLD_SIZE",
        local_rank="PALS_LOCAL_RANKID",
        local_size="PALS_LOCAL_SIZE PMI_LOCAL_SIZE",
        key="PALS_APID PBS_JOBID",
        daemons="palsd",
        pmi="cray",
        is_hpc=True,
    ),
    Launcher(
        "kubeflow",
        marker="PET_NODE_RANK PET_NNODES",
        rank="PET_NODE_RANK",
        size="PET_NNODES",
        key="PET_MASTER_ADDR PET_MASTER_PORT MASTER_PORT",
        master="PET_MASTER_ADDR MASTER_ADDR",
        refine=_kubeflow,
    ),
    Launcher(
        "env",
        marker="RANK WORLD_SIZE",
        rank="RANK",
        size="WORLD_SIZE",
        local_rank="LOCAL_RANK",
        local_size="LOCAL_WORLD_SIZE",
        key="MASTER_PORT",
        master="MASTER_ADDR",
    ),
    Launcher("sagemaker", marker="SM_HOSTS SM_CURRENT_HOST", key="SM_HOSTS TRAINING_JOB_NAME", refine=_sagemaker),
    Launcher(
        "kubernetes",
        marker="JOB_COMPLETION_INDEX",
        rank="JOB_COMPLETION_INDEX",
        size="WORLD_SIZE",
        key="MASTER_PORT",
        master="MASTER_ADDR",
        refine=kubernetes.refine,
        gives_index_alone=True,
    ),
)

ALIASES = {"srun": "slurm", "ompi": "openmpi", "mpich": "hydra", "intelmpi": "hydra", "k8s": "kubernetes"}
