"""From a rank's identity and its seat at the roll call to its plan."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..launchers.identity import Identity
from ..options import Options
from ..ranges import unfold
from ..rollcall.layout import Seat
from ..rollcall.meeting import digest, master_of
from . import cpus, gpus
from .plan import Plan

_Decided = dict[str, tuple[object, str]]  # each variable's value, and its source unless it is a constant or a copy


@dataclass(frozen=True)
class Host:
    interface: str | None  # the one that has the seat's address
    cores: Sequence[Sequence[int]]  # of the seat's pool; read only for --bind
    cpu_quota: int | None


def decide(identity: Identity, seat: Seat, options: Options, env: Mapping[str, str], host: Host) -> Plan:
    bound = cpus.share(host.cores, seat.cpu_slot, seat.cpu_sharers) if options.bind != "none" else None
    decided = _layout(identity, seat) | _master(seat, options, env)
    defaults: _Decided = {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": (1, ""),
        "OMP_NUM_THREADS": _threads(identity, seat, env, host, bound),
    }
    if host.interface and identity.size > 1:
        defaults["GLOO_SOCKET_IFNAME"] = (host.interface, "roll call")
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
        virtual = {"LOCAL_RANK": "0", **gpus.narrow(env, seat.gpu_slot)}
        decided |= {name: (value, "--virtual-local-rank") for name, value in virtual.items()}
    return Plan(
        variables={name: str(value) for name, (value, _) in decided.items()},
        sources={name: source for name, (_, source) in decided.items() if source},
        cpus=bound,
        gpu_slot=seat.gpu_slot,
        address=seat.address,
        store_host=seat.master_addr,
        store_port=seat.store_port,
        log_folder=os.path.join(options.log_dir, seat.run) if options.log_dir else None,
    )


def _layout(identity: Identity, seat: Seat) -> _Decided:
    def told(field: str) -> tuple[object, str]:
        source = identity.sources.get(field)
        return (getattr(identity, field), source) if source else (getattr(seat, field), "roll call")

    copies_and_constants = {
        "GROUP_RANK": seat.node_rank,
        "GROUP_WORLD_SIZE": seat.nodes,
        "ROLE_RANK": identity.rank,
        "ROLE_WORLD_SIZE": identity.size,
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": identity.run_id or digest(seat.run)[:12],
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    return {
        "RANK": told("rank"),
        "WORLD_SIZE": told("size"),
        "LOCAL_RANK": told("local_rank"),
        "LOCAL_WORLD_SIZE": told("local_size"),
        "NODE_RANK": (seat.node_rank, "roll call"),
        **{name: (value, "") for name, value in copies_and_constants.items()},
    }


def _master(seat: Seat, options: Options, env: Mapping[str, str]) -> _Decided:
    def fixed(name: str, value: object) -> tuple[object, str]:
        return value, "environment" if env.get(name, "").strip() == str(value) else "--rdzv-endpoint"

    host, port = master_of(options, env)
    return {
        "MASTER_ADDR": fixed("MASTER_ADDR", host) if host else (seat.master_addr, "roll call"),
        "MASTER_PORT": fixed("MASTER_PORT", port) if port else (seat.master_port, "free port"),
    }


def _threads(
    identity: Identity, seat: Seat, env: Mapping[str, str], host: Host, bound: list[int] | None
) -> tuple[object, str]:
    share = len(bound) if bound else len(unfold(seat.cpu_pool)) // seat.cpu_sharers
    if host.cpu_quota:
        share = min(share, host.cpu_quota // seat.local_size)
    asked = env.get("SLURM_CPUS_PER_TASK", "").strip()
    # Under another launcher, several ranks may share what Slurm gave to one task.
    if asked.isdecimal() and int(asked) and (identity.launcher == "slurm" or int(asked) <= share):
        return int(asked), "SLURM_CPUS_PER_TASK"
    return max(1, share), "share of CPUs"
