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
    """Each text field lists names, separated by spaces. Of a field's variables, the first that is set counts."""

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
    refine: Callable[[Identity, Context], Identity] | None = None


def _hydra(identity: Identity, context: Context) -> Identity:
    # MPICH's Hydra publishes no id. Its proxies all call one "--control-port login:45163".
    proxy = next((one.argv for one in context.lineage if one.argv and "hydra_pmi_proxy" in one.argv[0]), ())
    if "--control-port" in proxy[:-1]:
        return replace(identity, key=proxy[proxy.index("--control-port") + 1])
    return identity


def _kubeflow(identity: Identity, context: Context) -> Identity:
    if context.env.get("PET_NPROC_PER_NODE", "1").strip() in ("1", "auto"):
        return identity
    return replace(identity, warning=ONE_RANK_A_POD)


def _openmpi(identity: Identity, context: Context) -> Identity:
    """SageMaker's nodes share no directory. Its mpirun runs on rank 0's node, and exports that node's variables."""
    return replace(identity, coordinator_host=context.env.get("SM_CURRENT_HOST", "").strip() or None)


def _sagemaker(identity: Identity, context: Context) -> Identity:
    try:
        hosts = [str(host) for host in json.loads(context.env["SM_HOSTS"])]  # '["algo-1","algo-2"]'
        rank = hosts.index(context.env["SM_CURRENT_HOST"].strip())
    except (ValueError, TypeError):
        cause = f"SM_HOSTS {context.env['SM_HOSTS'][:200]!r} is not a JSON list that holds SM_CURRENT_HOST."
        raise LaunchError(cause, "leave both as SageMaker sets them", 2) from None
    sources = {"rank": "SM_CURRENT_HOST", "size": "SM_HOSTS"}
    return replace(identity, rank=rank, size=len(hosts), coordinator_host=hosts[0], sources=sources)


def _family(prefix: str) -> tuple[str, str, str, str]:
    return f"{prefix}RANK", f"{prefix}SIZE", f"{prefix}LOCAL_RANK", f"{prefix}LOCAL_SIZE"


LAUNCHERS = (
    Launcher(
        "torchrun",
        "TORCHELASTIC_RUN_ID RANK",
        *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
        key="TORCHELASTIC_RUN_ID MASTER_PORT",  # nodes may differ in MASTER_ADDR, and in their restart counts
        master="MASTER_ADDR",
        daemons="torchrun torch.distributed.run torch.distributed.launch trampoline",
    ),
    Launcher(
        "openmpi",
        "OMPI_COMM_WORLD_RANK",
        *_family("OMPI_COMM_WORLD_"),
        key="PMIX_NAMESPACE OMPI_MCA_ess_base_jobid OMPI_MCA_orte_hnp_uri",
        daemons="orted orterun prted prterun prte mpirun mpiexec mpirun.openmpi mpiexec.openmpi",
        pmi="pmix",
        refine=_openmpi,
    ),
    Launcher(
        "mvapich",
        "MV2_COMM_WORLD_RANK",
        *_family("MV2_COMM_WORLD_"),
        key="MPIRUN_ID",
        daemons="mpispawn hydra_pmi_proxy",
        pmi="pmi",
        refine=_hydra,
    ),
    Launcher(
        "hydra",
        "MPI_LOCALRANKID",
        *("PMI_RANK PMI_ID", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
        key="I_MPI_HYDRA_UUID",
        daemons="hydra_pmi_proxy",
        pmi="pmi",
        refine=_hydra,
    ),
    Launcher(
        "flux",
        "FLUX_TASK_RANK",
        *("FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID"),
        key="FLUX_JOB_ID",
        daemons="flux-shell",
        pmi="pmi",
    ),
    Launcher(
        "jsrun",
        "JSM_NAMESPACE_RANK",
        *_family("JSM_NAMESPACE_"),
        key="LSB_JOBID PMIX_NAMESPACE",
        daemons="jsmd",
        pmi="pmix",
    ),
    Launcher(
        "slurm",
        "SLURM_STEP_NUM_TASKS",
        *("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
        key="SLURM_JOB_ID SLURM_STEP_ID SLURM_RESTART_COUNT",
        refine=slurm.refine,
    ),
    Launcher(
        "pals",
        "PALS_RANKID",
        *("PALS_RANKID", "PMI_SIZE WORLD_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE PMI_LOCAL_SIZE"),
        key="PALS_APID PBS_JOBID",
        daemons="palsd",
        pmi="cray",
    ),
    Launcher(
        "kubeflow",
        "PET_NODE_RANK PET_NNODES",
        *("PET_NODE_RANK", "PET_NNODES"),
        key="PET_MASTER_ADDR PET_MASTER_PORT MASTER_PORT",
        master="PET_MASTER_ADDR MASTER_ADDR",
        refine=_kubeflow,
    ),
    Launcher(
        "env",
        "RANK WORLD_SIZE",
        *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
        key="MASTER_PORT",
        master="MASTER_ADDR",
    ),
    Launcher("sagemaker", "SM_HOSTS SM_CURRENT_HOST", key="SM_HOSTS TRAINING_JOB_NAME", refine=_sagemaker),
    Launcher(
        "kubernetes",
        "JOB_COMPLETION_INDEX",
        *("JOB_COMPLETION_INDEX", "WORLD_SIZE"),
        key="MASTER_PORT",
        master="MASTER_ADDR",
        refine=kubernetes.refine,
    ),
)

# Their nodes tend to share directories, and no address translation stands between them.
HPC_LAUNCHERS = ("openmpi", "mvapich", "hydra", "flux", "jsrun", "slurm", "pals")

ALIASES = {"srun": "slurm", "ompi": "openmpi", "mpich": "hydra", "intelmpi": "hydra", "k8s": "kubernetes"}
