"""Descriptors for boot, past a command in between that may close them, such as `conda run` or a profiler."""

import os
import select
import socket
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from . import processes


def listen() -> tuple[socket.socket, str]:
    """A Unix listener that has no file, and its name."""
    listener, name = socket.socket(socket.AF_UNIX), f"trampoline-{os.urandom(12).hex()}"
    listener.bind(f"\0{name}")
    listener.listen()
    return listener, name


def accept(listener: socket.socket) -> socket.socket:
    """The next connection from this account. Any user of the node can connect, so others are turned away."""
    while True:
        connection, _ = listener.accept()
        if peer(connection).uid == os.getuid():
            return connection
        connection.close()


def connect(name: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(f"\0{name}")
    return connection


@dataclass(frozen=True)
class Peer:
    pid: int
    uid: int


def peer(connection: socket.socket) -> Peer:
    """The process at the other end. For a socket pair, it is the one that made the pair."""
    pid, uid, _ = struct.unpack("3I", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return Peer(pid, uid)


def offer(fds: Sequence[int]) -> str:
    """Starts a process that gives these away once. Returns the name to `take` them by."""
    owner = os.getpid()
    listener, name = listen()
    middle = os.fork()
    if middle == 0:
        try:
            if os.fork() == 0:  # a grandchild, since strace and gdb take every child for their own
                _give_once(listener, fds, owner)
        finally:
            os._exit(0)
    os.waitpid(middle, 0)
    listener.close()
    return name


def _give_once(listener: socket.socket, fds: Sequence[int], owner: int) -> None:
    while processes.is_running(owner):
        readable, _, _ = select.select([listener], [], [], 0.2)
        if readable:
            break
    listener.settimeout(1)
    socket.send_fds(accept(listener), [b"."], fds)


def take(name: str, count: int) -> list[int]:
    with connect(name) as connection:
        return socket.recv_fds(connection, 1, count)[1]
