"""Descriptors for boot, past a command in between that may close them, such as `conda run` or a profiler."""

import os
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress

from .. import linux


def listen() -> tuple[socket.socket, str]:
    """A listener with no file, and its name."""
    listener, name = socket.socket(socket.AF_UNIX), f"trampoline-{os.urandom(12).hex()}"
    listener.bind(f"\0{name}")
    listener.listen()
    return listener, name


def accept(listener: socket.socket) -> socket.socket:
    """Any user of the node can connect to it, so others are turned away."""
    while True:
        connection, _ = listener.accept()
        if peer(connection)[1] == os.getuid():
            return connection
        connection.close()


def connect(name: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(f"\0{name}")
    return connection


def peer(connection: socket.socket) -> tuple[int, ...]:
    """Its pid, uid and gid."""
    return struct.unpack("3I", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))


def offer(fds: Sequence[int]) -> str:
    """Start a child that gives these away once. Returns the name to `take` them by."""
    parent, (listener, name) = os.getpid(), listen()
    if not os.fork():
        try:
            linux.die_with_parent(parent)
            socket.send_fds(accept(listener), [b"."], fds)
        finally:
            os._exit(0)
    listener.close()
    return name


def take(name: str, count: int) -> list[int]:
    with connect(name) as connection:
        fds = socket.recv_fds(connection, 1, count)[1]
        with suppress(ChildProcessError):  # it is this process's child if the command in between has only exec'd
            os.waitpid(peer(connection)[0] or os.getpid(), 0)
    return fds
