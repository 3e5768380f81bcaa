"""One rank from exec to the program's first line: MPI, then the GPU, then the group."""

import os
import sys

from ..ipc import messages as m
from ..plan.apply import LIGHTNING, apply, lightning_prefers_slurm
from . import group, held_signals, program, progress
from .client import SupervisorClient
from .ending import Ending, register_first
from .imports import import_torch, without_collection
from .mpi import Mpi
from .patches import late_settings, streams
from .patches.dist import DistPatches
from .patches.import_hooks import after_import


def main() -> None:
    if fd := os.environ.pop("_TRAMPOLINE_HANDLER", None):
        from .torch_rendezvous import serve

        serve(int(fd))
    config = m.decode(os.environ.pop("_TRAMPOLINE_BOOT"), m.BootConfig)
    register_first()
    if is_forked := config.is_template:
        from . import template

        config = template.serve(config)
    if config.fds.store:
        os.set_inheritable(config.fds.store, False)
    client = SupervisorClient(config)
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
        plan = _start_up(config, client, mpi, ending)
        if run:
            run()
        else:
            from ..tools.run import run_tool

            run_tool(config, plan, mpi, (client.stdout and client.stdout.get()) or 1)


def _start_up(config: m.BootConfig, client: SupervisorClient, mpi: Mpi, ending: Ending) -> m.Plan:
    options = config.options
    patches = DistPatches(options, client, mpi, ending.abort)
    after_import("torch.distributed", patches.install)
    if lightning_prefers_slurm(config, os.environ):
        for name in LIGHTNING:
            after_import(name, lambda: os.environ.pop("TORCHELASTIC_RUN_ID", None))
    if options.stall_timeout:
        progress.enable_flight_recorder()
    with without_collection():
        mpi.start()
        plan = config.plan or _plan_over_mpi(config, client, mpi, ending)
        if options.dist_init is not False:
            client.phase("torch")
            torch = import_torch("the process group")
            client.versions["torch"] = str(torch.__version__)
            group.start(config, plan, client, patches)
            read = late_settings.READ_BY_TORCH + late_settings.READ_BY_CUDA * torch.cuda.is_initialized()
            late_settings.warn_of(read, client.log_once)
    client.ready()
    if options.stall_timeout:
        progress.follow(client, options.stall_timeout)
    held_signals.release()
    return plan


def _plan_over_mpi(config: m.BootConfig, client: SupervisorClient, mpi: Mpi, ending: Ending) -> m.Plan:
    text = mpi.broadcast(m.encode(config.endpoint) if config.endpoint else b"")
    plan = client.join(m.decode(text, m.Endpoint))
    if warning := apply(plan, config):
        client.log_once(f"warning: {warning}")
    if not config.watched:
        client.exit_on_stop(ending.exit_now)
    return plan
