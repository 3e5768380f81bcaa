"""What the options for long jobs mean for this launch, and what cannot work in it."""

import os
import shutil
from dataclasses import replace

from ..errors import LaunchError
from ..launchers import slurm
from ..launchers.identity import Identity
from ..options import OWN_RENDEZVOUS, RECOVERY_NODE_TIMEOUT, Options


def resolve(identity: Identity, options: Options) -> Options:
    """Adds what depends on the launcher: whether a lost task can come back, and how soon it counts as lost."""
    is_started_one_by_one = identity.size > 1 and not (identity.is_hpc or identity.sets_torch_variables)
    if is_started_one_by_one and options.has_attempts:
        if _takes_newcomers(options):
            options = replace(options, rejoins=True)
        elif options.min_nodes:
            cause = f"--nnodes with a range needs to take newcomers, which this {options.rdzv_backend} cannot."
            raise LaunchError(cause, "pass --rdzv-backend c10d --rdzv-endpoint HOST:PORT", 2)
    if options.can_recover and not options.is_set("node_timeout"):
        options = replace(options, node_timeout=RECOVERY_NODE_TIMEOUT)
    return options


def check(identity: Identity, options: Options) -> tuple[int, str]:
    """Raises if an option cannot work here. Returns how often Slurm has requeued the job, and a warning.

    Only the first task does the checks, since thousands of calls at once would swamp Slurm's controller.
    """
    requeues = slurm.restart_count(os.environ)
    is_first = not identity.rank if identity.is_coordinator is None else identity.is_coordinator
    if not is_first:
        return requeues, ""
    if options.health_check and not shutil.which(options.health_check[0]):
        cause = f"--health-check: {options.health_check[0][:80]!r} is no command on {identity.node}."
        raise LaunchError(
            cause, "check its name and PATH; it runs without a shell, so put anything more in a script", 2
        )
    # A job that a requeued one has submitted inherits its SLURM_RESTART_COUNT, so Slurm has the last word.
    if options.follows_time_limit or (requeues and options.resume_args):
        return _ask_slurm(identity, options, requeues)
    return requeues, ""


def _takes_newcomers(options: Options) -> bool:
    if options.rdzv_backend == "c10d":
        return bool(options.rdzv_endpoint) and (options.rdzv_conf or {}).get("store_type", "tcp") == "tcp"
    return options.rdzv_backend in OWN_RENDEZVOUS


def _ask_slurm(identity: Identity, options: Options, requeues: int) -> tuple[int, str]:
    from ..launchers import scontrol

    flag = "--max-requeues" if options.max_requeues else "--save-signal"
    no_batch_job = LaunchError(
        f"{flag} needs a Slurm batch job, and this is none.", f"submit it with sbatch, or leave out {flag}", 2
    )
    if options.follows_time_limit and not scontrol.job_id():
        raise no_batch_job
    if options.follows_time_limit and not shutil.which("scontrol"):
        cause = f"{flag} needs Slurm's scontrol, which is not on the PATH on {identity.node}."
        fix = f"in a container, mount Slurm's commands, libraries, configuration and munge socket; or leave out {flag}"
        raise LaunchError(cause, fix, 2)
    try:
        job = scontrol.show_job()
    except scontrol.SlurmError as error:  # a busy controller is no reason to end a job
        return requeues, f"{error}, so {flag} may not work." if options.follows_time_limit else ""
    if options.max_requeues and not job.is_batch:
        raise no_batch_job
    return job.restarts, ""
