"""From a rank's identity and its assignment to its plan."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ..launchers.identity import Identity
from ..options import Options
from ..protocol.digest import digest
from ..protocol.messages import JobInfo, Plan, RankAssignment, TaskAssignment
from ..system import network
from ..system.ranges import unfold
from . import cpus, gpus
from .command import Command
from .master import Master, users_master

TRIAL, TRIALS = "TRAMPOLINE_TRIAL", "TRAMPOLINE_TRIALS"

_RENDEZVOUS = "roll call"  # --dry-run gives this source by its released name

_Decided = dict[str, tuple[object, str]]  # each variable's value, and its source unless it is a constant or a copy


@dataclass(frozen=True)
class Host:
    """What `decide` needs to know of this node."""

    interface: str | None  # the one that has the assignment's address
    cores: Sequence[Sequence[int]]  # of the assignment's pool; read only for --bind
    cpu_quota: int | None
    gpus: int | None = None  # how many the task sees; counted only for --independent


def plan_task(identity: Identity, task: TaskAssignment, options: Options, command: Command) -> list[Plan]:
    """The plan for each of a task's ranks."""
    interface, quota = network.interfaces().get(task.address), cpus.quota()
    pools = {rank.cpu_pool for rank in task.ranks}
    cores = {pool: cpus.cores(unfold(pool)) if options.bind != "none" else [] for pool in pools}
    gpu_count = gpus.count(os.environ) if options.independent else None
    plans = [
        decide(identity, task, rank, options, os.environ, Host(interface, cores[rank.cpu_pool], quota, gpu_count))
        for rank in task.ranks
    ]
    if command.launcher and not options.is_agent:
        return [_for_a_launcher(plan) for plan in plans]
    return plans


def decide(
    identity: Identity,
    task: TaskAssignment,
    assignment: RankAssignment,
    options: Options,
    env: Mapping[str, str],
    host: Host,
) -> Plan:
    """One rank's variables, CPUs, GPU and log directory. It reads nothing but its arguments."""
    job = task.job
    bound = cpus.share(host.cores, assignment.cpu_slot, assignment.cpu_sharers) if options.bind != "none" else None
    decided = _layout(identity, task, assignment, options) | _master(job, options, env)
    defaults: _Decided = {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": (1, ""),
        "OMP_NUM_THREADS": _threads(identity, len(task.ranks), assignment, env, host, bound),
    }
    if host.interface and job.world_size > 1:
        defaults["GLOO_SOCKET_IFNAME"] = (host.interface, _RENDEZVOUS)
    decided |= {name: (env[name], "environment") if env.get(name) else pair for name, pair in defaults.items()}
    if identity.sets_torch_variables and not options.is_agent:
        decided |= {name: (env[name], "torchrun") for name in decided if name in env}
        decided["NODE_RANK"] = (decided["GROUP_RANK"][0], "GROUP_RANK")
    if options.moves_ranks and identity.launcher == "slurm" and not options.nproc_per_node:
        decided |= _as_slurm_would_say(task, assignment)
    if options.rdzv_id:
        decided["TORCHELASTIC_RUN_ID"] = (options.rdzv_id, "--rdzv-id")
    if options.interface:
        decided |= _interface(options, env)
    if assignment.local_size > 1:
        decided |= {name: (value, "MIG") for name, value in gpus.own_mig_device(env, assignment.gpu_slot).items()}
    if options.virtual_local_rank:
        virtual = {"LOCAL_RANK": "0", **gpus.narrow(env, assignment.gpu_slot)}
        decided |= {name: (value, "--virtual-local-rank") for name, value in virtual.items()}
    if options.independent:
        decided |= _world_of_one(task, assignment, env, host)
    directory = None
    if options.log_dir:
        directory = attempt_directory(os.path.join(options.log_dir, job.run), job.attempt)
    return Plan(
        variables={name: str(value) for name, (value, _) in decided.items()},
        sources={name: source for name, (_, source) in decided.items() if source},
        cpus=bound,
        gpu_slot=0 if options.virtual_local_rank or options.independent else assignment.gpu_slot,
        address=task.address,
        store_host=job.master_addr,
        store_port=job.ports.store,
        log_directory=directory,
        logged=(1, 2) if directory else (),
        latest_link=os.path.join(options.log_dir, "latest") if options.log_dir and not assignment.local_rank else None,
    )


def attempt_directory(run_directory: str, attempt: int) -> str:
    """Where an attempt's logs go. The first attempt's are in the run's own directory."""
    return os.path.join(run_directory, f"attempt-{attempt}") if attempt else run_directory


def _layout(identity: Identity, task: TaskAssignment, assignment: RankAssignment, options: Options) -> _Decided:
    """The variables that give a rank its place. Where each task is one rank, the launcher's own numbers hold."""

    def told(field: str, assigned: int) -> tuple[object, str]:
        is_launchers = task.job.world_size == task.job.tasks and not options.moves_ranks
        source = identity.sources.get(field) if is_launchers else None
        return (getattr(identity, field), source) if source else (assigned, _RENDEZVOUS)

    copies_and_constants = {
        "GROUP_RANK": task.node_rank,
        "GROUP_WORLD_SIZE": task.job.nodes,
        "ROLE_RANK": assignment.role_rank,
        "ROLE_WORLD_SIZE": assignment.role_size,
        "ROLE_NAME": options.role,
        "TORCHELASTIC_RUN_ID": identity.step or digest(task.job.run)[:12],
        "TORCHELASTIC_RESTART_COUNT": task.job.restarts,
        "TORCHELASTIC_MAX_RESTARTS": options.max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    return {
        "RANK": told("rank", assignment.rank),
        "WORLD_SIZE": told("size", task.job.world_size),
        "LOCAL_RANK": told("local_rank", assignment.local_rank),
        "LOCAL_WORLD_SIZE": told("local_size", assignment.local_size),
        "NODE_RANK": (task.node_rank, _RENDEZVOUS),
        **{name: (value, "") for name, value in copies_and_constants.items()},
    }


def _world_of_one(task: TaskAssignment, assignment: RankAssignment, env: Mapping[str, str], host: Host) -> _Decided:
    """A trial's variables. Its MASTER_PORT is 0 until the supervisor has reserved one."""
    places = ("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "ROLE_RANK", "MASTER_PORT")
    sizes = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE")
    values: dict[str, object] = dict.fromkeys(places, 0) | dict.fromkeys(sizes, 1)
    values |= {"MASTER_ADDR": network.LOOPBACK, TRIAL: assignment.rank, TRIALS: task.job.world_size}
    if host.gpus != 0:
        values |= gpus.narrow(env, assignment.gpu_slot % host.gpus if host.gpus else assignment.gpu_slot)
    return {name: (value, "--independent") for name, value in values.items()}


def _as_slurm_would_say(task: TaskAssignment, assignment: RankAssignment) -> _Decided:
    """Programs with one task for each rank often read these. Slurm's own values count the spares, and never move."""
    values = {
        "SLURM_PROCID": assignment.rank,
        "SLURM_NODEID": task.node_rank,
        "SLURM_NTASKS": task.job.world_size,
        "SLURM_NNODES": task.job.nodes,
    }
    return {name: (value, "--spare-nodes") for name, value in values.items()}


def _master(job: JobInfo, options: Options, env: Mapping[str, str]) -> _Decided:
    """MASTER_ADDR and MASTER_PORT: the user's, or else those that the rendezvous has found."""

    def fixed(name: str, value: object) -> tuple[object, str]:
        flag = "--" + name.lower().replace("_", "-") if getattr(options, name.lower()) else "--rdzv-endpoint"
        return value, "environment" if env.get(name, "").strip() == str(value) else flag

    users = Master(None, None) if job.has_master_moved else users_master(options, env)
    host = users.host or job.master_name
    port = None if job.ports.is_users_taken else users.port
    return {
        "MASTER_ADDR": fixed("MASTER_ADDR", host) if host else (job.master_addr, _RENDEZVOUS),
        "MASTER_PORT": fixed("MASTER_PORT", port) if port else (job.ports.free, "free port"),
    }


def _interface(options: Options, env: Mapping[str, str]) -> _Decided:
    """The variables for --interface. Without the "=", NCCL would take the name for a prefix."""
    values = {"GLOO_SOCKET_IFNAME": options.interface, "NCCL_SOCKET_IFNAME": f"={options.interface}"}
    return {
        name: (env[name], "environment") if options.prefers_interface and env.get(name) else (value, "--interface")
        for name, value in values.items()
    }


def _threads(
    identity: Identity,
    nproc: int,
    assignment: RankAssignment,
    env: Mapping[str, str],
    host: Host,
    bound: list[int] | None,
) -> tuple[object, str]:
    """OMP_NUM_THREADS and its source: what Slurm gave the task, or else the rank's share of the CPUs."""
    share = len(bound) if bound else len(unfold(assignment.cpu_pool)) // assignment.cpu_sharers
    if host.cpu_quota:
        share = min(share, host.cpu_quota // assignment.local_size)
    asked = env.get("SLURM_CPUS_PER_TASK", "").strip()
    # Under another launcher, several ranks may share what Slurm gave to one task.
    if asked.isdecimal() and int(asked) and (identity.launcher == "slurm" or int(asked) <= share):
        return max(1, int(asked) // nproc), "SLURM_CPUS_PER_TASK"
    return max(1, share), "share of CPUs"


def _for_a_launcher(plan: Plan) -> Plan:
    """A command that starts its own ranks gets only the variables that an option asks for."""
    asked = [name for name, source in plan.sources.items() if source == "--interface"]
    return replace(plan, variables={name: plan.variables[name] for name in asked}, sources={})
