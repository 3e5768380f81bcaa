"""What detection needs to know beyond the environment."""

import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from .. import linux


@dataclass(frozen=True)
class Process:
    pid: int
    argv: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)  # the environment that it started with


@dataclass(frozen=True)
class Context:
    env: Mapping[str, str]
    host: str = "localhost"
    lineage: tuple[Process, ...] = ()  # this process, its parent, and so on
    terminal_group: str | None = None  # this process's group, if it has a terminal
    pmi_fd: int | None = None  # if it is still open


def observe(env: Mapping[str, str]) -> Context:
    lineage = []
    for pid in linux.lineage(os.getpid()):
        variables = dict(entry.partition("=")[::2] for entry in _entries(pid, "environ"))
        lineage.append(Process(pid, _entries(pid, "cmdline"), variables))
    group = None if linux.stat(os.getpid())[4:5] == ["0"] else str(os.getpgrp())
    return Context(env, socket.gethostname(), tuple(lineage), group, _open_socket(env.get("PMI_FD", "")))


def _entries(pid: int, name: str) -> tuple[str, ...]:
    with suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
        return tuple(os.fsdecode(file.read()).split("\0"))
    return ()


def _open_socket(fd: str) -> int | None:
    """PMI_FD outlives its socket, which the launcher closes after one MPI_Finalize."""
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
