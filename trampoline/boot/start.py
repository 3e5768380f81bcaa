"""One rank from exec to the program's end. MPI starts first, and all else waits until the program asks for it."""

import importlib.util
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from .. import torch_compat
from ..plan import gpus
from ..plan.apply import apply, offer_pmi
from ..protocol import messages as m
from ..system import handover
from . import defaults
from .client import SupervisorClient
from .ending import Ending, exit_status, register_first
from .groups.calls import RankGroups
from .monitor.thread import Monitor
from .mpi.world import Mpi
from .patches import closerange, counters, lightning, loaders, streams
from .patches.dist import DistPatches
from .patches.import_hooks import after_import, around_import
from .patches.torch_import import import_torch, loading_torch
from .process import gpu, held_signals
from .program import Program


@dataclass(frozen=True)
class ToolContext:
    """What `check` and `bench` know of their rank, and a user's program does not."""

    config: m.BootConfig
    plan: m.Plan
    mpi: Mpi
    console: int  # standard output, also under --log-dir


tool_context: list[ToolContext] = []  # it has one item in a rank that runs a tool


def main() -> None:
    """Makes this process the rank, and runs the program. A template forks here, and each rank goes on from there."""
    around_import("torch", loading_torch)
    if name := os.environ.pop("_TRAMPOLINE_HANDLER", None):
        from .groups.torch_rendezvous import serve

        serve(name)
    config = m.decode(os.environ.pop("_TRAMPOLINE_BOOT"), m.BootConfig)
    if config.handover:
        config = _take_descriptors(config, config.handover)
    register_first()
    program = Program(config.argv0, sys.argv[1:])
    patches = _prepare_for_torch(config)
    if config.preload:
        from .preload import template

        config = template.serve(config, program, patches)
    if config.options.independent:  # the supervisor puts the job's own number into this rank's messages
        config = replace(config, rank=0, size=1)
    for fd in filter(None, (config.fds.store, config.fds.port_claim)):
        os.set_inheritable(fd, False)
    client = SupervisorClient(config)
    if config.handover:
        client.send(m.Forked(os.getpid()))
    mpi = Mpi(defaults.for_mpi(config), client)
    ending = Ending(client, mpi)
    with ending.reporting():
        if config.watched:
            streams.buffer_by_line()
        streams.survive_full_disk(client)
        if config.warning:
            client.log_once(f"warning: {config.warning}")
        if config.plan and not config.watched:
            client.exit_on_stop(ending.exit_now)
        run = program.load()
        pmi_fd = os.environ.get("PMI_FD", "")
        with closerange.sparing_new_descriptors(config.fds.store, int(pmi_fd) if pmi_fd.isdecimal() else None):
            mpi.start()
        config = defaults.for_torch(config, mpi)
        plan = config.plan or _plan_over_mpi(config, client, mpi, ending)
        groups = RankGroups(config, plan, program, client, mpi, ending.abort)
        ending.tear_down_at_exit(groups)
        patches.answer_from(lambda: groups)
        _follow_torch(config, plan, client, mpi, groups)
        client.ready()
        if config.watched:
            thread = Monitor(config, client, groups.store_keeper.release_if_unused, ending.abort)
            thread.start()
            ending.join_at_exit(thread.join)
        held_signals.release()
        if config.tool:
            tool_context.append(ToolContext(config, plan, mpi, (client.stdout and client.stdout.get()) or 1))
        _run_to_the_end(run, groups)


def _take_descriptors(config: m.BootConfig, name: str) -> m.BootConfig:
    """Fetches the descriptors that a command in between may have closed."""
    fds = config.fds.renumbered(handover.take(name, len(config.fds.numbers())))
    if pmi := fds.pmi or fds.launchers_pmi:
        offer_pmi(pmi)
    return replace(config, fds=fds)


def _prepare_for_torch(config: m.BootConfig) -> DistPatches:
    """The hooks that need no rank. A template imports torch under these, before it forks."""
    patches = DistPatches(config.options)
    after_import(torch_compat.C10D, patches.install)
    if config.options.nproc_per_node in ("gpu", "xpu"):
        after_import("torch", partial(gpu.require_usable, dict(os.environ), "--nproc-per-node asks for GPUs"))
    elif config.tool and config.tool.name == "check" and not config.options.backend and gpus.has_any(os.environ):
        after_import("torch", partial(gpu.require_usable, dict(os.environ), "the job has GPUs"))
    return patches


def _follow_torch(config: m.BootConfig, plan: m.Plan, client: SupervisorClient, mpi: Mpi, groups: RankGroups) -> None:
    """Set up the rank's own hooks, and make the group now if an option asks for that."""
    options = config.options

    def leave_world() -> None:
        groups.default.withdraw()
        mpi.leave_alone()

    around_import("torch", held_signals.holding)
    around_import("torch", partial(client.step, "torch"))
    after_import("torch", lambda: client.loaded("torch", str(getattr(sys.modules["torch"], "__version__", ""))))
    if options.dist_init is not False:
        after_import("torch", partial(gpu.select_when_started, plan.gpu_slot))
    lightning.install(config, leave_world)
    if config.watched:
        counters.install()
        loaders.install()
    if options.dist_init or (config.tool and options.dist_init is None):
        import_torch("the process group")
        groups.default.start()
    asks_for_torch = options.dist_init is None and {"backend", "round_robin"}.intersection(options.typed)
    if asks_for_torch and "torch" not in sys.modules and not importlib.util.find_spec("torch"):
        import_torch("the process group")  # for its error


def _run_to_the_end(run: Callable[[], object], groups: RankGroups) -> None:
    """Run the program. If it ends well without having used the group, other ranks may still need this one there."""
    try:
        run()
    except SystemExit as stop:
        if not exit_status(stop):
            groups.join_if_wanted()
        raise
    groups.join_if_wanted()


def _plan_over_mpi(config: m.BootConfig, client: SupervisorClient, mpi: Mpi, ending: Ending) -> m.Plan:
    """Under --rdzv-backend mpi: MPI carries the coordinator's endpoint, and a token that admits a task there."""
    endpoint = config.endpoint and replace(config.endpoint, token=os.urandom(32).hex())
    text = mpi.broadcast(m.encode(endpoint) if endpoint else b"")
    plan = client.join(m.decode(text, m.Endpoint))
    if warning := apply(plan, config):
        client.log_once(f"warning: {warning}")
    if not config.watched:
        client.exit_on_stop(ending.exit_now)
    return plan
