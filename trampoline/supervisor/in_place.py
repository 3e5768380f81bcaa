"""A rank that is not watched keeps the task's pid. Its supervisor runs detached, and only through start-up."""

import os
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from ..errors import LaunchError, log
from ..ipc import messages as m
from ..launchers.identity import Identity
from ..rendezvous.join import Joined
from . import spawn
from .report import Report
from .task import LateJoin, Supervisor

_NO_ROOM = (
    "warning: the limit on processes leaves no room for a supervisor, so the program runs unwatched.\n"
    "fix: raise ulimit -u"
)


def execute(identity: Identity, spec: spawn.RankSpec, report: Report, join: Joined | LateJoin) -> NoReturn:
    """A spec that asks to be watched gets here only after a fork has failed."""
    options, no_room = spec.config.options, spec.config.watched
    spec = replace(spec, config=replace(spec.config, watched=False))
    initializes = spec.boots and (options.dist_init is not False or options.mpi_init is not False)
    if initializes and not no_room and os.getpid() != 1:  # an orphan would become a child of PID 1 again
        connected, channel, dumps = spawn.connect(spec)
        pid = os.getpid()
        with suppress(BlockingIOError):
            if not (child := os.fork()):
                try:
                    os.setsid()  # mpirun kills a failed rank's process group before the summary could be written
                    if not os.fork():
                        Supervisor(identity, connected, report, join).follow_start_up(connected, pid, channel, dumps)
                    os._exit(0)
                finally:
                    os._exit(1)
            if not os.waitpid(child, 0)[1]:
                spawn.execute(connected)
    if not isinstance(join, Joined):
        raise LaunchError("--rdzv-backend mpi needs a second process, which cannot be started.", "raise ulimit -u")
    if no_room and join.members:
        log(_NO_ROOM)
    elif no_room:
        join.channel.send(m.Notice(_NO_ROOM))
    join.channel.send(m.RankEnded(spec.config.rank, m.End("unwatched")))
    join.channel.send(m.TaskExited(stays=False))
    leave_unwatched(join, report)
    spawn.execute(spec)


def leave_unwatched(joined: Joined | None, report: Report) -> None:
    """In the coordinator's task, tell the others and the report that nobody follows the job from here on."""
    if joined and joined.members:
        report.place_ranks(joined.members, m.End("unwatched"))
        report.save("unwatched", final=True)
        for member in joined.members:
            member.channel.send(m.Release())
