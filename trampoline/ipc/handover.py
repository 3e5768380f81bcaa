"""Descriptors for boot, past a command in between that may close them, such as `conda run` or a profiler."""

import os
import select
import socket
import struct
from collections.abc import Sequence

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
    """Start a process that gives these away once. Returns the name to `take` them by."""
    owner, (listener, name) = os.getpid(), listen()
    if not (middle := os.fork()):
        try:
            if not os.fork():  # a grandchild, since strace and gdb take every child for their own
                while linux.stat(owner)[:1] not in ([], ["Z"]) and not select.select([listener], [], [], 0.2)[0]:
                    pass
                listener.settimeout(1)
                socket.send_fds(accept(listener), [b"."], fds)
        finally:
            os._exit(0)
    os.waitpid(middle, 0)
    listener.close()
    return name


def take(name: str, count: int) -> list[int]:
    with connect(name) as connection:
        return socket.recv_fds(connection, 1, count)[1]
