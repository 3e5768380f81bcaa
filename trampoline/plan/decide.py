"""From a rank's identity and its assignment to its plan."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..ipc.messages import Plan, RankAssignment
from ..launchers.identity import Identity
from ..options import Options
from ..ranges import unfold
from ..rendezvous import network
from ..rendezvous.endpoint import digest, master_of
from . import cpus, gpus

_RENDEZVOUS = "roll call"  # --dry-run gives this source by its released name

_Decided = dict[str, tuple[object, str]]  # each variable's value, and its source unless it is a constant or a copy


@dataclass(frozen=True)
class Host:
    interface: str | None  # the one that has the assignment's address
    cores: Sequence[Sequence[int]]  # of the assignment's pool; read only for --bind
    cpu_quota: int | None


def plan_rank(identity: Identity, assignment: RankAssignment, options: Options) -> Plan:
    cores = cpus.cores(unfold(assignment.cpu_pool)) if options.bind != "none" else []
    host = Host(network.interfaces().get(assignment.address), cores, cpus.quota())
    return decide(identity, assignment, options, os.environ, host)


def decide(
    identity: Identity, assignment: RankAssignment, options: Options, env: Mapping[str, str], host: Host
) -> Plan:
    bound = cpus.share(host.cores, assignment.cpu_slot, assignment.cpu_sharers) if options.bind != "none" else None
    decided = _layout(identity, assignment) | _master(assignment, options, env)
    defaults: _Decided = {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": (1, ""),
        "OMP_NUM_THREADS": _threads(identity, assignment, env, host, bound),
    }
    if host.interface and identity.size > 1:
        defaults["GLOO_SOCKET_IFNAME"] = (host.interface, _RENDEZVOUS)
    decided |= {name: (env[name], "environment") if env.get(name) else pair for name, pair in defaults.items()}
    if identity.launcher == "torchrun":
        decided |= {name: (env[name], "torchrun") for name in decided if name in env}
        decided["NODE_RANK"] = (decided["GROUP_RANK"][0], "GROUP_RANK")
    if options.rdzv_id:
        decided["TORCHELASTIC_RUN_ID"] = (options.rdzv_id, "--rdzv-id")
    if options.interface:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            decided[name] = (options.interface, "--interface")
    if options.virtual_local_rank:
        virtual = {"LOCAL_RANK": "0", **gpus.narrow(env, assignment.gpu_slot)}
        decided |= {name: (value, "--virtual-local-rank") for name, value in virtual.items()}
    return Plan(
        variables={name: str(value) for name, (value, _) in decided.items()},
        sources={name: source for name, (_, source) in decided.items() if source},
        cpus=bound,
        gpu_slot=assignment.gpu_slot,
        address=assignment.address,
        store_host=assignment.master_addr,
        store_port=assignment.store_port,
        log_directory=os.path.join(options.log_dir, assignment.job.run) if options.log_dir else None,
    )


def _layout(identity: Identity, assignment: RankAssignment) -> _Decided:
    def told(field: str) -> tuple[object, str]:
        source = identity.sources.get(field)
        return (getattr(identity, field), source) if source else (getattr(assignment, field), _RENDEZVOUS)

    copies_and_constants = {
        "GROUP_RANK": assignment.node_rank,
        "GROUP_WORLD_SIZE": assignment.nodes,
        "ROLE_RANK": identity.rank,
        "ROLE_WORLD_SIZE": identity.size,
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": identity.step or digest(assignment.job.run)[:12],
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    return {
        "RANK": told("rank"),
        "WORLD_SIZE": told("size"),
        "LOCAL_RANK": told("local_rank"),
        "LOCAL_WORLD_SIZE": told("local_size"),
        "NODE_RANK": (assignment.node_rank, _RENDEZVOUS),
        **{name: (value, "") for name, value in copies_and_constants.items()},
    }


def _master(assignment: RankAssignment, options: Options, env: Mapping[str, str]) -> _Decided:
    def fixed(name: str, value: object) -> tuple[object, str]:
        return value, "environment" if env.get(name, "").strip() == str(value) else "--rdzv-endpoint"

    host, port = master_of(options, env)
    return {
        "MASTER_ADDR": fixed("MASTER_ADDR", host) if host else (assignment.master_addr, _RENDEZVOUS),
        "MASTER_PORT": fixed("MASTER_PORT", port) if port else (assignment.master_port, "free port"),
    }


def _threads(
    identity: Identity, assignment: RankAssignment, env: Mapping[str, str], host: Host, bound: list[int] | None
) -> tuple[object, str]:
    share = len(bound) if bound else len(unfold(assignment.cpu_pool)) // assignment.cpu_sharers
    if host.cpu_quota:
        share = min(share, host.cpu_quota // assignment.local_size)
    asked = env.get("SLURM_CPUS_PER_TASK", "").strip()
    # Under another launcher, several ranks may share what Slurm gave to one task.
    if asked.isdecimal() and int(asked) and (identity.launcher == "slurm" or int(asked) <= share):
        return int(asked), "SLURM_CPUS_PER_TASK"
    return max(1, share), "share of CPUs"
