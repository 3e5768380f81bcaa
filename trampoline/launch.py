"""One launch, from top to bottom: detect the launcher, join the rendezvous, and then supervise or exec."""

import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NoReturn

from .coordinator.report import Report
from .errors import Aborted, LaunchError, NotAdmitted, log
from .launchers import slurm
from .launchers.identity import Identity
from .options import Options, Tool
from .plan import command as commands
from .plan import ignored_options
from .plan.command import Command
from .protocol import messages as m
from .protocol.channel import Channel
from .rendezvous.request import check_command, current_identity, join_request
from .supervisor import in_place
from .supervisor.join import Rendezvous
from .supervisor.spawn import RankSpec
from .system.signals import HELD_SIGNALS

_STARTED = time.time()
_REFUSAL_WAIT = 5.0  # seconds for which a task with an error looks for the others
_SLOW_RENDEZVOUS = 5.0  # seconds


def launch(typed: Options, argv: list[str], tool: Tool | None) -> NoReturn:
    """Runs `argv` as this task's part of the job, and exits with its status."""
    signal.pthread_sigmask(signal.SIG_BLOCK, HELD_SIGNALS)
    owes_json = bool(tool and tool.name == "check" and tool.json)

    # Who is this task, and what does it run?
    try:
        identity, options = current_identity(typed)
        command = commands.find(argv)
        check_command(command, options)
        request = join_request(identity, options, command)
    except LaunchError as error:
        refuse(error, typed, owes_json)
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE") if options.nproc_per_node else None
    report = Report(identity, tool.name if tool else command.name, _STARTED, options, owes_json, error_file)

    # Meet the other tasks. The coordinator then gives each its ranks.
    rendezvous = Rendezvous(identity, options, request, report.fail_rendezvous, command.argv)
    _meet(rendezvous, options, command)
    spec = _rank_spec(rendezvous, options, command, tool)
    if options.dry_run:
        _describe(rendezvous, spec, report)

    # Start the ranks and stay as their parent, or else become the one rank.
    if spec.config.watched:
        from .supervisor.driver import NoRoom, Supervisor

        with suppress(NoRoom):
            Supervisor(rendezvous, spec, report).run()
    in_place.execute(rendezvous, spec, report)


def refuse(error: LaunchError, options: Options | None = None, owes_json: bool = False) -> NoReturn:
    """Takes an error to the rendezvous, where it is printed once and stops the other tasks too."""
    options = options or Options()
    if options.rdzv_backend not in (None, "static", "file"):
        options = replace(options, rdzv_backend=None, rdzv_endpoint=None)
    options = replace(options, init_timeout=min(options.init_timeout, _REFUSAL_WAIT))
    with suppress(LaunchError):
        identity, options = current_identity(options)
        request = m.JoinRequest(identity.rank or 0, identity.size, identity.node, error=str(error), status=error.status)
        report = Report(identity, "", _STARTED, options, owes_json)
        rendezvous = Rendezvous(identity, options, request, report.fail_rendezvous)
        rendezvous.open()
        rendezvous.join()
    raise error


def _meet(rendezvous: Rendezvous, options: Options, command: Command) -> None:
    """Joins the rendezvous. Under --rdzv-backend mpi, the supervisor does that once the rank has started MPI."""
    try:
        with _warning_if_slow(rendezvous.identity.notice if rendezvous.identity.size > 1 else ""):
            if not options.has_own_rendezvous:
                rendezvous.join_through_torch(command)
            elif options.rdzv_backend != "mpi":
                rendezvous.open()
                rendezvous.join()
            elif not options.dry_run:
                rendezvous.open()
    except NotAdmitted as error:
        _give_up(error, rendezvous.identity)
    if options.verbose:
        identity = rendezvous.identity
        log(f"rank {identity.rank}: rendezvous took {time.time() - _STARTED:.3f} s, on {identity.node}")


@contextmanager
def _warning_if_slow(warning: str) -> Iterator[None]:
    """Prints the warning, if there is one, once the block has taken some seconds."""
    if not warning:
        yield
        return
    import threading

    timer = threading.Timer(_SLOW_RENDEZVOUS, log, [f"warning: {warning}"])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def _give_up(error: NotAdmitted, identity: Identity) -> NoReturn:
    """Ends a task that the coordinator does not know. If it is one of srun's, the others would wait for it in vain."""
    log(str(error))
    if identity.step and identity.owns_step:
        time.sleep(0.5)  # srun drops what it has not passed on by then
        slurm.cancel_step(identity.step)
    raise Aborted(error.status)


def _rank_spec(rendezvous: Rendezvous, options: Options, command: Command, tool: Tool | None) -> RankSpec:
    """Decides whether the ranks go through boot, and whether they are watched. All tasks decide alike."""
    identity = rendezvous.identity
    boots, must_watch, world_size = True, bool(options.watch), identity.size
    requeues = slurm.restart_count(os.environ)
    if rendezvous.joined:
        job = rendezvous.joined.assignment.job
        requeues = job.requeues
        boots, must_watch, world_size = job.all_python, job.watch_any_command, job.world_size
    if os.getpid() == 1 and identity.size == 1 and options.watch is not False:
        must_watch = True  # as PID 1, a program with no handler would ignore SIGTERM
    may_watch = must_watch or (boots and options.watch is not False)
    is_worth_watching = identity.size > 1 or bool(options.stall_timeout or options.report or options.log_dir)
    if options.stall_warning and options.is_set("stall_warning"):
        is_worth_watching = True
    if not identity.rank:
        for warning in ignored_options.warnings(options, command, boots, may_watch, world_size):
            log(f"warning: {warning}")
    config = m.BootConfig(
        options=options,
        launcher=identity.launcher,
        rank=identity.rank or 0,
        size=identity.size,
        node=identity.node,
        pmi=identity.pmi,
        started=_STARTED,
        argv0=command.interpreter[-1] if boots else "",
        tool=tool,
        plan=None,
        endpoint=rendezvous.endpoint,
        watched=must_watch or (may_watch and is_worth_watching),
        is_resumed=requeues > 0,
    )
    return RankSpec(command, config, boots)


def _describe(rendezvous: Rendezvous, spec: RankSpec, report: Report) -> NoReturn:
    """--dry-run. A task whose launcher would mix its long lines with those of others has the coordinator print them."""
    from .plan import dry_run

    identity, joined = rendezvous.identity, rendezvous.joined
    lines = list(dry_run.lines(identity, spec.config.options, spec.command, joined.assignment if joined else None))
    if joined and joined.server:
        for member in joined.server.assignments:
            if member != joined.server.membership.own.id:
                lines += _lines_from(joined.server.channels[member], spec.config.options.init_timeout)
    elif joined and identity.shares_output:
        joined.channel.send(m.DryRun(lines))
        lines = []
    elif joined:
        joined.channel.send(m.DryRun([]))
    in_place.leave_unwatched(joined, report)
    for line in lines:
        sys.stdout.write(f"{line}\n")
        sys.stdout.flush()
    sys.exit(0)


def _lines_from(channel: Channel, seconds: float) -> Sequence[str]:
    with suppress(OSError):
        channel.socket.settimeout(seconds)
        if isinstance(message := channel.receive_one(), m.DryRun):
            return message.lines
    raise LaunchError("a task has left before it had described its ranks.", "see that task's own error")
