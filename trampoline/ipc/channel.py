"""A socket that carries messages."""

import socket
from collections.abc import Sequence
from contextlib import suppress

from .messages import Message, decode, encode

UNAUTHENTICATED_LIMIT = 1 << 16
_LIMIT = 1 << 28
_MOST_FDS = 16


class Channel:
    def __init__(self, connection: socket.socket, limit: int = _LIMIT) -> None:
        self.socket = connection
        self.fds: list[int] = []  # those that came with messages
        self.unsent = bytearray()  # what a non-blocking socket had no room for; the loop sends it later
        self._limit = limit
        self._received = bytearray()

    def fileno(self) -> int:
        return self.socket.fileno()

    def authenticate(self) -> None:
        self._limit = _LIMIT

    def send(self, message: Message | bytes, fds: Sequence[int] = ()) -> bool:
        """Whether the peer is still there. A dead one shows in `receive`, so most callers need not look."""
        self.unsent += message if isinstance(message, bytes) else encode(message)
        if fds:
            with suppress(OSError):
                del self.unsent[: socket.send_fds(self.socket, [self.unsent[:1]], fds)]
        return self.flush()

    def flush(self) -> bool:
        try:
            while self.unsent:
                del self.unsent[: self.socket.send(self.unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self.unsent.clear()
            return False
        return True

    def receive(self, most: int = 1 << 16) -> list[Message]:
        """Read once. Raises OSError when the peer is gone or does not speak this protocol."""
        try:
            data, fds, _, _ = socket.recv_fds(self.socket, most, _MOST_FDS)
        except BlockingIOError:
            return []
        self.fds += fds
        self._received += data
        if not data or len(self._received) > self._limit:
            raise ConnectionResetError
        if b"\n" not in data:
            return []
        *lines, self._received = self._received.split(b"\n")
        try:
            return [decode(line) for line in lines]
        except ValueError:
            raise ConnectionResetError from None

    def receive_one(self) -> Message:
        """Wait for a message, and leave those after it in the socket."""
        while True:
            ahead = self.socket.recv(1 << 16, socket.MSG_PEEK)
            for message in self.receive(ahead.find(b"\n") + 1 or len(ahead) or 1):
                return message

    def keep_alive(self, seconds: float) -> None:
        """Have the kernel break the connection once the peer's host has been silent that long.

        The peer's kernel answers the probes, so a busy or suspended process is never taken for lost.
        """
        if self.socket.family == socket.AF_UNIX:
            return
        interval = max(1, min(int(seconds / 16), 3600))
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, max(1, int(seconds * 1000)))

    def close(self) -> None:
        self.unsent.clear()
        self.socket.close()
