"""What detection needs to know beyond the environment."""

import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..system import processes


@dataclass(frozen=True)
class Process:
    pid: int
    argv: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)  # the environment that it started with


@dataclass(frozen=True)
class Context:
    """The environment, and the processes above this one."""

    env: Mapping[str, str]
    host: str = "localhost"
    lineage: tuple[Process, ...] = ()  # this process, its parent, and so on
    terminal_group: str | None = None  # this process's group, if it has a terminal
    pmi_fd: int | None = None  # if it is still open


def observe(env: Mapping[str, str]) -> Context:
    """Reads this process's context from the system."""
    pids = processes.lineage(os.getpid())
    lineage = tuple(Process(pid, processes.command_line(pid), processes.environment(pid)) for pid in pids)
    group = str(os.getpgrp()) if processes.has_terminal() else None
    return Context(env, socket.gethostname(), lineage, group, _open_socket(env.get("PMI_FD", "")))


def _open_socket(fd: str) -> int | None:
    """The descriptor, if it is a socket that is still open. The launcher closes PMI_FD after one MPI_Finalize."""
    try:
        connection = socket.socket(fileno=int(fd))
    except (OSError, ValueError, OverflowError):
        return None
    try:
        is_open = bool(connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
    except OSError as error:
        is_open = isinstance(error, BlockingIOError)
    number = connection.detach()
    return number if is_open else None
