"""One launch: detect the launcher, join the rendezvous, plan, and then supervise or exec."""

import os
import signal
import sys
import time
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from .errors import LaunchError, log
from .ipc import messages as m
from .options import Options, Tool
from .plan import command as commands
from .plan import dry_run, unheeded
from .plan.decide import for_a_launcher, plan_task
from .rendezvous.endpoint import OWN_BACKENDS
from .rendezvous.join import Joined, Rendezvous
from .rendezvous.request import check_command, current_identity, join_request
from .supervisor import in_place
from .supervisor.report import Report
from .supervisor.spawn import RankSpec
from .supervisor.task import Supervisor

_STARTED = time.time()
_REFUSAL_WAIT = 5.0  # seconds for which a task with an error looks for the others


def launch(typed: Options, argv: list[str], tool: Tool | None) -> NoReturn:
    signal.pthread_sigmask(signal.SIG_BLOCK, commands.HELD_SIGNALS)
    json_failures = bool(tool and tool.name == "check" and tool.json)
    try:
        identity, options = current_identity(typed)
        command = commands.find(argv)
        check_command(command, options)
        request = join_request(identity, options, command)
    except LaunchError as error:
        refuse(error, typed, json_failures)
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE") if options.nproc_per_node else None
    report = Report(identity.launcher, identity.size, _STARTED, options.report, json_failures, error_file)
    report.program, report.step = tool.name if tool else command.name, identity.step

    rendezvous = Rendezvous(identity, options, request, report.fail_rendezvous)
    joined = None  # under --rdzv-backend mpi, the rank has to start MPI first
    if options.rdzv_backend not in OWN_BACKENDS:
        joined = rendezvous.join_through_torch(command)
    elif not (options.rdzv_backend == "mpi" and options.dry_run):
        rendezvous.open()
        joined = None if options.rdzv_backend == "mpi" else rendezvous.join()
    identity = rendezvous.identity
    plans = plan_task(identity, joined.assignment, options) if joined else []
    if command.launcher and not options.is_agent:
        plans = [for_a_launcher(plan) for plan in plans]
    boots = not joined or joined.assignment.job.all_python
    asked = joined.assignment.job.watch_any_command if joined else bool(options.watch)
    watches = asked or (boots and options.watch is not False)
    if not identity.rank:
        size = joined.assignment.job.world_size if joined else identity.size
        log("\n".join(f"warning: {text}" for text in unheeded.warnings(options, command, boots, watches, size)))
    if options.verbose:
        log(f"rank {identity.rank}: rendezvous took {time.time() - _STARTED:.3f} s, on {identity.node}")
    if options.dry_run:
        in_place.leave_unwatched(joined, report)
        dry_run.describe(identity, options, command, joined.assignment if joined else None, plans)
        sys.exit(0)

    def join_late(endpoint: m.Endpoint) -> tuple[Joined, m.Plan]:
        joined = rendezvous.join(endpoint)
        return joined, plan_task(identity, joined.assignment, options)[0]

    needed = identity.size > 1 or bool(options.stall_timeout or options.report or options.log_dir)
    config = m.BootConfig(
        *(options, identity.launcher, identity.rank or 0, identity.size, identity.node, identity.pmi, _STARTED),
        argv0=command.interpreter[-1] if boots else "",
        tool=tool,
        plan=plans[0] if plans else None,
        endpoint=rendezvous.endpoint,
        watched=asked or (watches and needed),
        fds=m.Descriptors(store=rendezvous.store.detach() if rendezvous.store else None),
    )
    spec = RankSpec(command, config, boots)
    if config.watched:
        with suppress(BlockingIOError):
            Supervisor(identity, spec, report, joined or join_late).run()
    in_place.execute(identity, spec, report, joined or join_late)


def refuse(error: LaunchError, options: Options | None = None, json_failures: bool = False) -> NoReturn:
    """Take an error to the rendezvous, where it is printed once and stops the other tasks too."""
    options = options or Options()
    if options.rdzv_backend not in (None, "static", "file"):
        options = replace(options, rdzv_backend=None, rdzv_endpoint=None)
    options = replace(options, init_timeout=min(options.init_timeout, _REFUSAL_WAIT))
    with suppress(LaunchError):
        identity, options = current_identity(options)
        request = m.JoinRequest(identity.rank or 0, identity.size, identity.node, error=str(error), status=error.status)
        report = Report(identity.launcher, identity.size, _STARTED, options.report, json_failures)
        rendezvous = Rendezvous(identity, options, request, report.fail_rendezvous)
        rendezvous.open()
        rendezvous.join()
    raise error
