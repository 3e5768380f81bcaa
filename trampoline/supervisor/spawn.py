"""Making a process a rank: a child of the supervisor, or the task itself."""

import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NoReturn

from ..errors import LaunchError, log, send_logs_to
from ..plan import command as commands
from ..plan.apply import drop_run_id_for_lightning, enter
from ..protocol import messages as m
from ..protocol.channel import Channel
from ..system import handover, linux
from ..system.ranges import contains
from ..system.signals import HELD_SIGNALS


@dataclass(frozen=True)
class RankSpec:
    """All that it takes to start one rank."""

    command: commands.Command
    config: m.BootConfig
    boots: bool  # if not, the command gets the variables alone

    @property
    def argv(self) -> list[str]:
        return self.command.through_boot() if self.boots else list(self.command.argv)

    def with_fds(self, **fds: int | None) -> "RankSpec":
        return replace(self, config=replace(self.config, fds=replace(self.config.fds, **fds)))


@dataclass(frozen=True)
class Process:
    """A rank that has been started, with the supervisor's ends of its connections."""

    pid: int
    channel: Channel
    dumps: int  # a pipe, to which faulthandler writes at a crash


@contextmanager
def connected(spec: RankSpec) -> Iterator[tuple[RankSpec, Channel, int]]:
    """Yields the spec with boot's ends of the message socket and the dump pipe, and the supervisor's ends.

    Afterwards all of the rank's descriptors are closed in this process.
    """
    try:
        ours, theirs = socket.socketpair()
        spec = spec.with_fds(supervisor=theirs.detach())
        dumps, boots_end = os.pipe()
        spec = spec.with_fds(dumps=boots_end)
        yield spec, Channel(ours), dumps
    finally:
        for fd in spec.config.fds.numbers():
            os.close(fd)


def fork(spec: RankSpec, mask: set[int]) -> int:
    """Starts a child that executes the spec, and returns its pid. It dies with this process."""
    parent = os.getpid()
    if pid := os.fork():
        return pid
    try:
        linux.die_with_parent(parent)
        send_logs_to(None)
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
    """Puts the plan into effect in this process, and execs the command."""
    config, options = enter(spec.config), spec.config.options
    if config.is_resumed:
        spec = replace(spec, command=spec.command.with_arguments(options.resume_args))
    if options.wrap and (not options.wrap_ranks or contains(options.wrap_ranks, config.rank)):
        fields = {"rank": config.rank, "local_rank": os.environ.get("LOCAL_RANK", ""), "host": config.node}
        spec = replace(spec, command=spec.command.wrapped(options.wrap, fields))
    linux.restore_file_limit()
    if not spec.boots:
        if config.warning and os.environ.get("LOCAL_RANK", "0") == "0":
            log(f"warning: {config.warning}")
        drop_run_id_for_lightning(config)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, HELD_SIGNALS)
        commands.execute(spec.argv, spec.command.path)
    if spec.command.forks:
        config = _offer_descriptors(config)
    else:
        for fd in config.fds.numbers():
            os.set_inheritable(fd, True)
    os.environ["_TRAMPOLINE_BOOT"] = m.encode(config).decode()
    commands.execute(spec.argv)


def _offer_descriptors(config: m.BootConfig) -> m.BootConfig:
    """Has boot fetch its descriptors, since a command in between, such as `conda run`, may close them."""
    if config.pmi == "pmi" and os.environ.get("PMI_FD"):
        config = replace(config, fds=replace(config.fds, launchers_pmi=int(os.environ["PMI_FD"])))
    if numbers := config.fds.numbers():
        return replace(config, handover=handover.offer(numbers))
    return config
