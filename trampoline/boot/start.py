"""One rank from exec to the program's first line: MPI, then the GPU, then the group."""

import importlib.util
import os
import sys
from dataclasses import replace

from ..ipc import handover
from ..ipc import messages as m
from ..plan.apply import apply, offer_pmi
from . import group, held_signals, monitor, program, settings
from .client import SupervisorClient
from .ending import Ending, register_first
from .imports import import_torch, without_collection
from .mpi import Mpi
from .patches import late_settings, lightning, streams
from .patches.closerange import sparing_new_descriptors
from .patches.dist import DistPatches
from .patches.import_hooks import after_import


def main() -> None:
    if name := os.environ.pop("_TRAMPOLINE_HANDLER", None):
        from .torch_rendezvous import serve

        serve(name)
    config = m.decode(os.environ.pop("_TRAMPOLINE_BOOT"), m.BootConfig)
    if config.handover:
        config = _take_descriptors(config, config.handover)
    register_first()
    program.install_main()
    if is_forked := config.is_template:
        from . import template

        config = template.serve(config)
    if config.fds.store:
        os.set_inheritable(config.fds.store, False)
    client = SupervisorClient(config)
    if config.handover:
        client.send(m.Forked(os.getpid()))
    mpi = Mpi(config, client)
    ending = Ending(client, mpi, exits_quickly=is_forked and config.attempt < config.options.max_restarts)
    with ending.guard():
        if config.watched:
            streams.buffer_by_line()
        streams.survive_full_disk(client)
        if config.warning:
            client.log_once(f"warning: {config.warning}")
        if config.plan and not config.watched:
            client.exit_on_stop(ending.exit_now)
        run = None if config.tool else program.load(config.argv0, sys.argv[1:])
        pmi_fd = os.environ.get("PMI_FD", "")
        with sparing_new_descriptors(config.fds.store, int(pmi_fd) if pmi_fd.isdecimal() else None):
            plan = _start_up(config, client, mpi, ending)
        if run:
            run()
        else:
            from ..tools.run import run_tool

            run_tool(config, plan, mpi, (client.stdout and client.stdout.get()) or 1)


def _take_descriptors(config: m.BootConfig, name: str) -> m.BootConfig:
    fds = config.fds.renumbered(handover.take(name, len(config.fds.numbers())))
    if pmi := fds.pmi or fds.launchers_pmi:
        offer_pmi(pmi)
    return replace(config, fds=fds)


def _start_up(config: m.BootConfig, client: SupervisorClient, mpi: Mpi, ending: Ending) -> m.Plan:
    def leave_world() -> None:
        patches.drop_group()
        mpi.leave_alone()

    patches = DistPatches(config, client, mpi, ending.abort)
    after_import("torch.distributed", patches.install)
    lightning.install(config, leave_world)
    if config.watched:
        monitor.prepare(config)
    with without_collection():
        mpi.start()
        plan = config.plan or _plan_over_mpi(config, client, mpi, ending)
        if _wants_group(config):
            client.phase("torch")
            with settings.applied(sys.orig_argv[1:]):
                client.versions["torch"] = str(import_torch("the process group").__version__)
                group.start(config, plan, client, patches)
                in_effect = dict(os.environ)
            patches.keep_variables()
            late_settings.warn_of_changes(in_effect, client.log_once)
    client.ready()
    if config.watched:
        monitor.Monitor(config, client).start()
    held_signals.release()
    return plan


def _wants_group(config: m.BootConfig) -> bool:
    """A Python without torch runs its program, unless an option needs the group."""
    options = config.options
    if options.dist_init is None and not (config.tool or {"backend", "round_robin"}.intersection(options.typed)):
        return "torch" in sys.modules or bool(importlib.util.find_spec("torch"))
    return options.dist_init is not False


def _plan_over_mpi(config: m.BootConfig, client: SupervisorClient, mpi: Mpi, ending: Ending) -> m.Plan:
    text = mpi.broadcast(m.encode(config.endpoint) if config.endpoint else b"")
    plan = client.join(m.decode(text, m.Endpoint))
    if warning := apply(plan, config):
        client.log_once(f"warning: {warning}")
    if not config.watched:
        client.exit_on_stop(ending.exit_now)
    return plan
