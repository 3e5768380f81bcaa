"""A rank that is not watched keeps the task's pid. Its supervisor runs detached, and only through start-up."""

import os
from dataclasses import replace
from typing import NoReturn

from ..coordinator.report import Report
from ..diagnosis.records import records_for
from ..errors import LaunchError, log
from ..plan.decide import plan_task
from ..protocol import messages as m
from . import spawn
from .join import Joined, Rendezvous
from .spawn import Process, RankSpec

_NO_ROOM = (
    "warning: the limit on processes leaves no room for a supervisor, so the program runs unwatched.\n"
    "fix: raise ulimit -u"
)


def execute(rendezvous: Rendezvous, spec: RankSpec, report: Report) -> NoReturn:
    """Becomes the rank. A spec that asks to be watched gets here only after a fork has failed."""
    options, joined, has_no_room = spec.config.options, rendezvous.joined, spec.config.watched
    plan = plan_task(rendezvous.identity, joined.assignment, options, spec.command)[0] if joined else None
    spec = replace(spec, config=replace(spec.config, watched=False, plan=plan))
    if options.log_dir and spec.config.rank == 0:
        log(f"the job is not watched, so all its output goes to {options.log_dir} (--log-dir).")
    initializes = spec.boots and (options.dist_init is not False or options.mpi_init is not False)
    if initializes and not has_no_room and os.getpid() != 1:  # an orphan would become a child of PID 1 again
        _execute_followed(rendezvous, spec, report)
    if not joined:
        raise LaunchError("--rdzv-backend mpi needs a second process, which cannot be started.", "raise ulimit -u")
    if has_no_room and joined.server:
        log(_NO_ROOM)
    joined.channel.send(m.AttemptBegun(0))
    if has_no_room:
        joined.channel.send(m.Notice(_NO_ROOM))
    joined.channel.send(m.RankEnded(spec.config.rank, m.End("unwatched")))
    joined.channel.send(m.TaskExited(stays=False))
    leave_unwatched(joined, report)
    spawn.execute(_with_ports(spec, rendezvous))


def leave_unwatched(joined: Joined | None, report: Report) -> None:
    """In the coordinator's task, tells the others and the report that nobody follows the job from here on."""
    if joined and joined.server:
        tasks = joined.server.assignments.values()
        report.begin_attempt(tasks, records_for(tasks, m.End("unwatched")))
        report.save("unwatched", final=True)
        for channel in joined.server.channels.values():
            channel.send(m.Release())


def _execute_followed(rendezvous: Rendezvous, spec: RankSpec, report: Report) -> None:
    """Starts a detached supervisor, and then becomes the rank. Returns only if there is no room for one."""
    pid = os.getpid()
    with spawn.connected(_with_ports(spec, rendezvous)) as (spec, channel, dumps):
        try:
            child = os.fork()
        except BlockingIOError:
            return
        if child:
            if os.waitpid(child, 0)[1] == 0:
                spawn.execute(spec)
            return
    try:
        os.setsid()  # mpirun kills a failed rank's process group before the summary could be written
        if os.fork() == 0:
            from .driver import Supervisor

            if rendezvous.ports:
                rendezvous.ports.close()
            Supervisor(rendezvous, spec, report).follow_start_up(Process(pid, channel, dumps))
        os._exit(0)
    finally:
        os._exit(1)


def _with_ports(spec: RankSpec, rendezvous: Rendezvous) -> RankSpec:
    """Gives rank 0 what its task has held for it."""
    if not rendezvous.ports:
        return spec
    return spec.with_fds(store=rendezvous.ports.copy_store(), port_claim=rendezvous.ports.copy_claim())
