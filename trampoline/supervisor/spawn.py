"""Starting a rank: in a child of the supervisor, or in place."""

import os
import resource
import signal
import socket
from dataclasses import dataclass, replace
from typing import NoReturn

from .. import linux
from ..errors import LaunchError, log
from ..ipc import handover
from ..ipc import messages as m
from ..ipc.channel import Channel
from ..plan import command as commands
from ..plan.apply import drop_run_id_for_lightning, enter
from ..ranges import contains
from ..rendezvous.acceptor import FILE_LIMITS


@dataclass(frozen=True)
class RankSpec:
    command: commands.Command
    config: m.BootConfig
    boots: bool  # if not, the command gets the variables alone

    @property
    def argv(self) -> list[str]:
        return self.command.through_boot() if self.boots else list(self.command.argv)


def connect(spec: RankSpec) -> tuple[RankSpec, Channel, int]:
    """The spec with boot's ends of the message socket and the dump pipe, and the supervisor's ends."""
    ours, theirs = socket.socketpair()
    dumps, dump_here = os.pipe()
    fds = replace(spec.config.fds, supervisor=theirs.detach(), dumps=dump_here)
    return replace(spec, config=replace(spec.config, fds=fds)), Channel(ours), dumps


def close_boots_ends(spec: RankSpec) -> None:
    for fd in spec.config.fds.numbers():
        os.close(fd)


def fork(spec: RankSpec, mask: set[int]) -> int:
    parent = os.getpid()
    if pid := os.fork():
        return pid
    try:
        linux.die_with_parent(parent)
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        execute(spec)
    except LaunchError as error:
        ended = m.RankEnded(spec.config.rank, m.End("problem", error.status, str(error)))
        Channel(socket.socket(fileno=spec.config.fds.supervisor)).send(ended)
        os._exit(error.status)
    finally:
        os._exit(1)


def execute(spec: RankSpec) -> NoReturn:
    """Put the plan into effect in this process, and exec."""
    config, options = enter(spec.config), spec.config.options
    if options.wrap and (not options.wrap_ranks or contains(options.wrap_ranks, config.rank)):
        fields = {"rank": config.rank, "local_rank": os.environ.get("LOCAL_RANK", ""), "host": config.node}
        spec = replace(spec, command=spec.command.wrapped(options.wrap, fields))
    resource.setrlimit(resource.RLIMIT_NOFILE, FILE_LIMITS)
    if not spec.boots:
        if config.warning and os.environ.get("LOCAL_RANK", "0") == "0":
            log(f"warning: {config.warning}")
        drop_run_id_for_lightning(config)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, commands.HELD_SIGNALS)
        commands.execute(spec.argv, spec.command.path)
    if spec.command.forks:
        launchers = config.pmi == "pmi" and os.environ.get("PMI_FD")
        config = replace(config, fds=replace(config.fds, launchers_pmi=int(launchers) if launchers else None))
        config = replace(config, handover=handover.offer(config.fds.numbers()) if config.fds.numbers() else None)
    else:
        for fd in config.fds.numbers():
            os.set_inheritable(fd, True)
    os.environ["_TRAMPOLINE_BOOT"] = m.encode(config).decode()
    commands.execute(spec.argv)
