"""Where the nodes of a torchrun line meet: by the launcher's layout if there is one, else as its flags say."""

from collections.abc import MutableMapping
from contextlib import suppress
from dataclasses import replace

from ..errors import LaunchError
from ..launchers.detect import choose, identify
from ..launchers.identity import Identity
from ..launchers.process import Context
from ..launchers.table import Launcher
from ..options import Options
from ..system import network
from ..system.ranges import unfold_hosts

_STATIC_PORT = 29500


def translate(options: Options, context: Context, env: MutableMapping[str, str]) -> Options:
    """Puts torchrun's flags for nodes and addresses into the wrapper's own terms.

    `master_addr` comes back as a name for MASTER_ADDR, which rank 0 checks. It is no place to meet at.
    """
    if options.world_size or options.rank is not None or options.rdzv_backend == "file":
        return options
    launcher = choose(context, options)
    is_hpc = bool(launcher and launcher.is_hpc)
    if launcher and _is_placed_by_index(launcher, options):
        return _by_index(options, env)
    found = Identity("none", context.host)
    if is_hpc:
        found = identify(context, options)
    elif launcher and (launcher.name != "env" or options.nnodes):  # torchrun pays no heed to RANK and WORLD_SIZE
        with suppress(LaunchError):
            found = identify(context, options)
    nnodes = options.nnodes or found.size
    has_no_spares = not is_hpc or found.size <= nnodes or len(found.tasks) == nnodes
    if options.min_nodes == nnodes and has_no_spares:
        options = replace(options, min_nodes=None)
    is_enough_alone = options.min_nodes == 1 and not (options.rdzv_endpoint or options.master_addr)
    if is_hpc and (found.size > 1 or nnodes == 1 or is_enough_alone):
        return _without_endpoint(options, env)
    if nnodes == 1:
        return replace(_without_endpoint(options, env), launcher="none")
    if is_hpc:
        return _by_flags(_one_of_several_launches(options, env), env)
    agrees = found.size == nnodes and options.node_rank in (None, found.rank)
    if agrees and not options.rdzv_endpoint and options.master_addr in (None, found.coordinator_host):
        return replace(options, master_addr=None)
    return _by_flags(replace(options, nnodes=nnodes), env)


def _is_placed_by_index(launcher: Launcher, options: Options) -> bool:
    """Whether the launcher must stand in for --node-rank, and --nnodes for the size that the launcher does not give."""
    needs_node_rank = (options.nnodes or 1) > 1 and options.node_rank is None
    return launcher.gives_index_alone and needs_node_rank and options.rdzv_backend in (None, "static")


def _by_index(options: Options, env: MutableMapping[str, str]) -> Options:
    """For the pods of an indexed Job. With no address in the flags, they meet at the first pod."""
    env.pop("WORLD_SIZE", None)  # it may count ranks or pods, and torchrun overwrites it
    endpoint = options.rdzv_endpoint or (_static_endpoint(options) if options.master_addr else None)
    min_nodes = None if options.min_nodes == options.nnodes else options.min_nodes
    return replace(options, world_size=options.nnodes, min_nodes=min_nodes, rdzv_endpoint=endpoint, master_addr=None)


def _static_endpoint(options: Options) -> str:
    host = (options.master_addr or network.LOOPBACK).strip("[]")
    return network.join_endpoint(host, options.master_port or _STATIC_PORT)


def _without_endpoint(options: Options, env: MutableMapping[str, str]) -> Options:
    """For tasks that can find each other without the flags, which then only give MASTER_ADDR and MASTER_PORT."""
    host, port = network.split_endpoint(options.rdzv_endpoint) if options.rdzv_endpoint else (None, None)
    if options.rdzv_backend not in (None, "static"):
        port = None  # that of torch's rendezvous, and not MASTER_PORT
    exported = env.pop("MASTER_ADDR", "").strip()
    host, port = options.master_addr or host or exported or None, port or options.master_port
    return replace(options, rdzv_backend=None, rdzv_endpoint=None, master_addr=host, master_port=port)


def _one_of_several_launches(options: Options, env: MutableMapping[str, str]) -> Options:
    """The launcher started one task, as `srun --nodes=1` does in a loop over the job's nodes."""
    cause = f"--nnodes is {options.nnodes}, but the launcher started one task"
    allocated = len(unfold_hosts(env["SLURM_JOB_NODELIST"])) if env.get("SLURM_JOB_NODELIST") else None
    if not (options.rdzv_endpoint or options.master_addr) or allocated == 1:
        raise LaunchError(f"{cause}.", "start one task on each node, or leave out --nnodes", 2)
    return replace(options, warnings=(*options.warnings, f"{cause}. Other launches must bring the other nodes."))


def _by_flags(options: Options, env: MutableMapping[str, str]) -> Options:
    """For tasks that have only the flags to find each other by."""
    for name in ("MASTER_ADDR", "MASTER_PORT"):  # torchrun overwrites both
        env.pop(name, None)
    options = replace(options, launcher="none", world_size=options.nnodes)
    if options.rdzv_backend not in (None, "static"):  # any node may become the first
        return replace(options, node_rank=None, master_addr=None, master_port=None)
    endpoint = options.rdzv_endpoint or _static_endpoint(options)
    return replace(options, rank=options.node_rank or 0, rdzv_endpoint=endpoint, master_addr=None)
