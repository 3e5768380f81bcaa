"""What a task can tell of itself before the rendezvous, and what it already knows to be wrong."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from ..errors import LaunchError
from ..launchers import kubernetes
from ..launchers.detect import identify
from ..launchers.identity import Identity
from ..launchers.process import observe
from ..launchers.table import ONE_RANK_A_POD
from ..options import MAX_NPROC, OWN_RENDEZVOUS, Options
from ..plan import cpus, gpus
from ..plan.command import Command, default_python
from ..plan.master import users_master
from ..plan.variables import unpublish
from ..protocol.messages import JoinRequest
from ..system import linux, network
from ..system.files import read_text
from ..system.ranges import fold
from . import long_jobs


def current_identity(options: Options) -> tuple[Identity, Options]:
    """Detect the launcher, and clear the environment of what is neither the user's nor this launcher's.

    The options come back with torchrun's flags for nodes and addresses put into the wrapper's own terms.
    """
    if not re.search(r"(^|\0)LC_CTYPE=", read_text("/proc/self/environ") or "LC_CTYPE="):
        os.environ.pop("LC_CTYPE", None)  # the wrapper's Python has set it for itself
    unpublish(os.environ)
    context = observe(os.environ)
    if options.nproc_per_node:
        from .torchrun_flags import translate

        options = translate(options, context, os.environ)
    identity = identify(context, options)
    if options.nproc_per_node and identity.warning == ONE_RANK_A_POD:
        identity = replace(identity, warning="")
    if not identity.sets_torch_variables and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        for name in ("MASTER_ADDR", "MASTER_PORT"):  # an outer torchrun's store
            os.environ.pop(name, None)
    options = replace(long_jobs.resolve(identity, options), in_pod=kubernetes.is_pod(os.environ))
    if identity.rank is None and options.rdzv_backend in OWN_RENDEZVOUS:
        cause = f"--world-size is {identity.size}, but nothing gives this process a rank."
        raise LaunchError(cause, "pass --rank, or let --rdzv-backend c10d assign the ranks", 2)
    return identity, options


def join_request(identity: Identity, options: Options, command: Command) -> JoinRequest:
    """What the coordinator needs to know of this task, with the warnings that it should print."""
    env, allowed = os.environ, os.sched_getaffinity(0)
    nearby = cpus.pools(gpus.nearby_cpus(env), allowed) if options.bind == "gpu" else []
    warnings = [*options.warnings, identity.warning, _check_master(identity, options, env)]
    requeues, slurms_warning = long_jobs.check(identity, options)
    warnings += [_check_world_size(identity, options, env), slurms_warning]
    master_name = options.master_addr if options.master_addr and not identity.rank else ""
    if master_name and not _leads_here(master_name, alone=identity.local_size == identity.size or identity.size == 1):
        warnings.append(f"{master_name[:200]!r} does not lead to rank 0 on {identity.node}, so it is not MASTER_ADDR.")
        master_name = ""
    nproc, nproc_of = _nproc(options, command, allowed)
    if options.bind == "gpu" and not nearby:
        warnings.append("--bind gpu found no GPU with allowed CPUs near it, so it binds as --bind cores does.")
    if os.path.exists("/dev/kfd"):
        warnings.append(gpus.stacking(env))
    return JoinRequest(
        rank=identity.rank or 0,
        size=identity.size,
        node=identity.node,
        machine="" if identity.step else linux.machine_id(),  # Slurm's names for its nodes are unique
        options=options.shared(),
        python=command.boots,
        gpu_mask=gpus.signature(env),
        cpus=fold(allowed),
        gpu_cpus=nearby,
        watch_any_command=bool(options.watch or options.needs_supervisor or _reports_on_launcher(options, command)),
        warnings=[warning for warning in warnings if warning],
        nproc=nproc,
        nproc_of=nproc_of,
        gpus=(gpus.count(env) or 0) if options.nproc_per_node else 0,
        role=options.role,
        node_rank=options.node_rank,
        master_name=master_name,
        chosen_address=_chosen_address(options),
        order=identity.order,
        is_node=bool(options.min_nodes) or options.nnodes == identity.size,
        requeues=requeues,
        has_own_log=identity.has_own_log,
    )


def _reports_on_launcher(options: Options, command: Command) -> bool:
    """Whether --report must watch a command such as torchrun, which would otherwise be left alone."""
    return bool(command.launcher and options.report and options.watch is None)


def _check_world_size(identity: Identity, options: Options, env: Mapping[str, str]) -> str:
    """The warning for a WORLD_SIZE of the user's that is not the launcher's."""
    exported = env.get("WORLD_SIZE", "").strip()
    is_users = identity.is_hpc and "TORCHELASTIC_RUN_ID" not in env
    if not is_users or options.nproc_per_node or exported in ("", str(identity.size)):
        return ""
    return (
        f"WORLD_SIZE is {exported[:20]}, but the launcher started {identity.size} ranks: the program gets that.\n"
        "fix: leave WORLD_SIZE unset; a program that spawns its own workers must set it itself"
    )


def _chosen_address(options: Options) -> str:
    """This node's address under --interface or --local-addr. Empty with neither."""
    if options.interface:
        return network.interface_address(options.interface)
    if not options.local_addr:
        return ""
    if not network.is_local(options.local_addr):
        raise LaunchError(f"--local-addr {options.local_addr[:200]!r} is not this node's.", "leave it out", 2)
    return network.resolve(options.local_addr)[0]


def _nproc(options: Options, command: Command, cpus_allowed: set[int]) -> tuple[int, Literal["task", "gpus", "cpus"]]:
    """The number that --nproc-per-node stands for, and what it counts."""
    asked = options.nproc_per_node or "1"
    if asked.isdecimal():
        return int(asked), "task"
    found = 0 if asked == "cpu" else gpus.count(os.environ)
    if found is None:
        found = gpus.count_with_torch(command.interpreter or [default_python()])
    if not found and asked in ("gpu", "xpu"):
        raise LaunchError(f"--nproc-per-node {asked} finds no GPU.", "ask the scheduler for GPUs, or give a number", 2)
    if found:
        return found, "gpus"
    return min(len(cpus_allowed), cpus.quota() or MAX_NPROC), "cpus"


def _leads_here(host: str, alone: bool) -> bool:
    """Whether the other ranks would reach this node by that name. `alone` says that they are all on it."""
    return network.is_local(host) and (alone or not network.is_loopback(host))


def check_command(command: Command, options: Options) -> None:
    """Raises if an option needs a Python program, and the command is none."""
    asked = {
        "--dist-init": options.dist_init,
        "--mpi-init": options.mpi_init,
        "--rdzv-backend mpi": options.rdzv_backend == "mpi",
    }
    for flag, is_set in asked.items():
        if is_set and not command.interpreter:
            cause = f"{flag} needs a Python program, and {command.argv[0]!r} does not start one."
            raise LaunchError(cause, f"put the wrapper innermost: {command.argv[0]} ... trampoline -- python ...", 2)


def _check_master(identity: Identity, options: Options, env: Mapping[str, str]) -> str:
    """Raises, or returns a warning, if the user's address for rank 0 does not lead to it.

    Only rank 0 can judge that. Behind a cloud's address translation, not even it can.
    """
    host = users_master(options, env).host
    if not host or identity.rank or identity.size == 1 or identity.sets_torch_variables:
        return ""
    alone = (identity.local_size or 0) == identity.size or not identity.is_hpc
    if _leads_here(host, alone):
        return ""
    name = "MASTER_ADDR" if env.get("MASTER_ADDR", "").strip() == host else "--rdzv-endpoint"
    cause = f"{name} is {host[:200]!r}, which does not lead other ranks to rank 0 on {identity.node}."
    fix = f"leave out {name}, or name rank 0's node"
    if name == "MASTER_ADDR" and host == identity.coordinator_host:
        fix += ". If enroot's hook 50-slurm-pytorch.sh has set it, write env -u MASTER_ADDR trampoline ..."
    error = LaunchError(cause, fix, 2)
    if identity.is_hpc:
        raise error
    return str(error) if identity.launcher == "none" else ""
