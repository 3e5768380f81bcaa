"""Hanging up on gloo's peers when a rank fails, so that a restart comes sooner.

A peer learns of the failure from its broken connection, and would otherwise do so only once torch's destructors have
run, half a second later. Its own peers would learn of it after that again, and so on around the ring.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ...system.processes import open_files
from ..stdlib import socket


class GlooSockets:
    """Remembers the sockets that were opened while a gloo group was made."""

    def __init__(self) -> None:
        self._sockets: dict[int, str] = {}  # each descriptor with its "socket:[inode]"

    @contextmanager
    def noting(self) -> Iterator[None]:
        before = set(open_files().values())
        yield
        now = open_files().items()
        self._sockets.update({fd: name for fd, name in now if name.startswith("socket:") and name not in before})

    def hang_up(self) -> None:
        """Peers still get all that has been sent. Call it once the program's own exit handlers have run."""
        if not self._sockets:
            return
        for fd, name in open_files().items():
            if self._sockets.get(fd) == name:
                connection = socket.socket(fileno=fd)
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_WR)
                connection.detach()
